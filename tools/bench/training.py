"""Times whole models under pycudnn against plain PyTorch, with default options on both sides.

    python -m tools.bench.training                                  # five models, both layouts, four workloads
    python -m tools.bench.training --suite six --contender enable backend inductor --gpu-time
    python -m tools.bench.training densenet121 --workload train16 --layout channels_last --profile enable
    python -m tools.bench.training --penalty                        # a gradient penalty instead

Each model and layout has a process. They warm up side by side, and are then timed one at a time.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

# Measure this checkout, whatever is installed.
import pycudnn.torch
from pycudnn.problem import LAYOUTS
from tools.bench.rivals import Rival, race
from tools.bench.steps import CONTENDERS, WORKLOADS, contender, for_inference, in_layout
from tools.bench.turns import in_turns
from tools.data import results
from tools.data.nets import model_named
from tools.data.results import Row

MODELS = ("resnet50", "regnety_008", "mobilenetv2_100", "efficientnet_b0", "convnext_tiny")
# Models of different kinds, each with the layout and the workload that it usually has.
SUITES = {
    "six": (
        *((name, "channels_last", ["gradients128"]) for name in ("efficientnet_b0", "mobilenetv2_100", "resnet50")),
        ("resnet34", "contiguous", ["gradients128"]),
        ("decoder", "contiguous", ["decode1"]),
        ("unet3d", "contiguous", ["gradients2"]),
    ),
    "others": (
        ("densenet121", "contiguous", ["gradients128"]),
        ("resnet50_gn", "contiguous", ["gradients128"]),
        ("mobilenetv3_large_100", "contiguous", ["gradients128"]),
        ("attention_decoder", "contiguous", ["decode1"]),
        ("video_decoder", "contiguous", ["decode1"]),
    ),
}
# x, and the filter's size
PENALTIES = (((32, 384, 14, 14), 7), ((24, 320, 16, 16), 5))
# Of the outputs' norm. Rounding to bfloat16 alone moves those of a deep model in training by a tenth.
MOST_DIFFERENCE = 0.25

Ready = list[tuple[Row, dict[str, Rival]]]

report = partial(print, flush=True)


def difference(actual: Any, expected: Any) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def warmed_up(name: str, layout: str, workloads: Sequence[str], contenders: Sequence[str]) -> Ready:
    torch.manual_seed(0)
    ready = []
    for workload in workloads:
        (model, sample), how = model_named(name), WORKLOADS[workload]
        model, images = model.cuda(), torch.randn(how.batch, *sample, device="cuda")
        if how.inference_dtype:
            model, images = (in_layout(each, images.dim(), layout) for each in (model, images))
            model, images = for_inference(model, images, how.inference_dtype)
        rivals = {each: contender(each, model, images, how, layout) for each in ("torch", *contenders)}
        row: Row = {"model": name, "layout": layout, "workload": workload}
        for each, rival in rivals.items():
            start = time.perf_counter()
            rival.once()
            torch.cuda.synchronize()
            row[f"{each}_first_s"] = time.perf_counter() - start
            pycudnn.wait_for_builds()
            torch.cuda.empty_cache()
        expected, *others = (rival.once() for rival in rivals.values())
        row["difference"] = max(difference(each, expected) for each in others)
        ready.append((row, rivals))
        torch.cuda.empty_cache()
    return ready


def measure(ready: Ready, arguments: argparse.Namespace) -> list[Row]:
    titles = [f"{row['model']:21} {row['layout']:13} {row['workload']:12}" for row, _ in ready]
    for title, (row, rivals) in zip(titles, ready, strict=True):
        left_before = pycudnn.torch.stats()["torch"]
        for name, timing in race(rivals, arguments.rounds, 0.06).items():
            row |= {f"{name}_ms": 1000 * timing.seconds, f"{name}_speed_up": timing.speed_up}
        notes = "  some calls were left to torch" * (pycudnn.torch.stats()["torch"] > left_before)
        report(f"{title} wall {_times(row, rivals, '')}  differ by {row['difference']:.0e}{notes}")
        if arguments.gpu_time:
            row |= {f"{name}_peak_mib": rival.peak_bytes() / 2**20 for name, rival in rivals.items()}
            for name, timing in race({name: rival.captured() for name, rival in rivals.items()}, 3, 0.03).items():
                row |= {f"{name}_gpu_ms": 1000 * timing.seconds, f"{name}_gpu_speed_up": timing.speed_up}
            others = (f"{name} {row[f'{name}_first_s']:.1f} s, {row[f'{name}_peak_mib']:.0f} MiB" for name in rivals)
            report(f"{title} GPU  {_times(row, rivals, '_gpu')}\n{title} first step and peak: {'; '.join(others)}")
        torch.cuda.empty_cache()
    # Last of all, since the profiler slows every launch from then on.
    for title, (_, rivals) in zip(titles, ready, strict=True):
        for name in rivals.keys() & arguments.profile:
            list_kernels(f"{title} {name}", rivals[name])
    torch.cuda.empty_cache()
    return [row for row, _ in ready]


def _times(row: Row, rivals: dict[str, Rival], kind: str) -> str:
    return "  ".join(
        f"{name} {row[f'{name}{kind}_ms']:6.2f} ms {row[f'{name}{kind}_speed_up']:.2f}x" for name in rivals
    )


def list_kernels(title: str, rival: Rival) -> None:
    """Prints the costliest kernels of a step. One that starts early counts the time for which it waits."""
    rival.once()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rival.once()
        torch.cuda.synchronize()
    kernels = sorted((each.self_device_time_total, each.count, each.key) for each in profile.key_averages())
    report(f"{title}: its kernels take {sum(each[0] for each in kernels) / 1000:.2f} ms a step")
    for microseconds, launches, kernel in kernels[:-31:-1]:
        report(f"  {microseconds / 1000:7.3f} ms {launches:4} x {kernel.replace('at::native::', '')[:160]}")


def whole_models(arguments: argparse.Namespace) -> list[Row]:
    cases = SUITES.get(arguments.suite) or [
        *itertools.product(arguments.models, arguments.layout, [arguments.workload])
    ]
    steps = partial(warmed_up, contenders=arguments.contender), partial(measure, arguments=arguments)
    rows = [row for of_case in in_turns(cases, *steps) for row in of_case]
    for name, kind in itertools.product(arguments.contender, ("", "_gpu") if arguments.gpu_time else ("",)):
        speed_ups = [row[f"{name}{kind}_speed_up"] for row in rows]
        summary = f"mean {statistics.geometric_mean(speed_ups):.3f}x, least {min(speed_ups):.3f}x"
        report(f"{name}, {'GPU' if kind else 'wall'} time of {len(rows)} runs: {summary}")
    return rows


def gradient_penalty(x_shape: tuple[int, ...], taps: int, rounds: int) -> Row:
    w_shape = (x_shape[1], 1, taps, taps)
    x, w = (torch.randn(shape, device="cuda", requires_grad=True) for shape in (x_shape, w_shape))

    def step(conv2d: Any) -> Any:
        y = conv2d(x, w, padding=taps // 2, groups=len(w))
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    plain = partial(step, torch.nn.functional.conv2d)
    rivals = {
        "torch": Rival(plain),
        "enable": Rival(plain, pycudnn.torch.enable),
        "conv2d": Rival(partial(step, pycudnn.torch.conv2d)),
    }
    expected, *others = (rival.once() for rival in rivals.values())
    row: Row = {"workload": "penalty", "x_shape": x_shape, "taps": taps}
    row["difference"] = max(difference(each, expected) for each in others)
    for name, timing in race(rivals, rounds, 0.06).items():
        row |= {f"{name}_ms": 1000 * timing.seconds, f"{name}_speed_up": timing.speed_up}
        report(f"{x_shape} {taps}x{taps} {name:6} {1000 * timing.seconds:6.2f} ms {timing.speed_up:5.1f}x")
    return row


def parsed(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="timm's names, or those of tools/data/nets.py")
    parser.add_argument("--suite", choices=SUITES, help="these models, layouts and workloads instead")
    parser.add_argument(
        "--workload", nargs="+", choices=WORKLOADS, default=["infer1", "infer256", "train16", "train128"]
    )
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS[1:], default=["enable"], help="beside torch")
    parser.add_argument("--gpu-time", action="store_true", help="also replay a CUDA graph, and report the peak memory")
    parser.add_argument("--profile", nargs="+", choices=CONTENDERS, default=[], help="list their costliest kernels")
    parser.add_argument("--penalty", action="store_true", help="time a gradient penalty through a depthwise layer")
    parser.add_argument("--rounds", type=int, choices=range(1, 1000), default=11, metavar="N")
    results.add_flag(parser)
    arguments = parser.parse_args(words)
    if not torch.cuda.is_available():
        parser.error("it needs a GPU and a CUDA build of torch")
    return arguments


def main() -> None:
    arguments = parsed()
    report(results.setting())
    if arguments.penalty:
        rows = [gradient_penalty(*layer, arguments.rounds) for layer in PENALTIES]
    else:
        rows = whole_models(arguments)
    for kind in dict.fromkeys(arguments.suite or row["workload"] for row in rows) if arguments.record else ():
        results.record(kind, [row for row in rows if (arguments.suite or row["workload"]) == kind])
    if wrong := sum(not row["difference"] <= MOST_DIFFERENCE for row in rows):
        sys.exit(f"{wrong} runs differ from PyTorch")


if __name__ == "__main__":
    main()
