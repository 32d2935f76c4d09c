"""Times whole timm models under `pycudnn.torch.enable()` against plain PyTorch, with default options on both sides.

    python tools/training.py                                # five models, both layouts, every workload
    python tools/training.py densenet121 --workload train16 --layout channels_last --profile
    python tools/training.py --penalty                      # a gradient penalty instead

Each model and layout has a process. They warm up side by side, and are then timed one at a time.
"""

import argparse
import copy
import itertools
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

# Measure this checkout, whatever is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pycudnn.torch
from pycudnn.problem import LAYOUTS
from tools import results
from tools.results import Row
from tools.rivals import Rival, in_turns, race


class Workload(NamedTuple):
    batch: int
    trains: bool
    is_compiled: bool = False


MODELS = ("resnet50", "regnety_008", "mobilenetv2_100", "efficientnet_b0", "convnext_tiny")
WORKLOADS = {
    "infer1": Workload(1, False),
    "infer256": Workload(256, False),
    "train16": Workload(16, True),
    "train64": Workload(64, True),
    "train128": Workload(128, True),
    "compiled128": Workload(128, True, True),
}
# x, and the filter's size
PENALTIES = (((32, 384, 14, 14), 7), ((24, 320, 16, 16), 5))
# Of the outputs' norm. Rounding to bfloat16 alone moves those of a deep model in training by a tenth.
MOST_DIFFERENCE = 0.25

report = partial(print, flush=True)


def for_inference(model: Any, images: Any) -> tuple[Any, Any]:
    # With the statistics that a new model has, its activations would fade to zero.
    torch.optim.swa_utils.update_bn([torch.randn_like(images[:1].expand(8, -1, -1, -1))], model)
    return model.half().eval(), images.half()


def inference_step(model: Any, images: Any) -> Callable[[], Any]:
    model, images = for_inference(model, images)
    return partial(torch.inference_mode()(model.forward), images)


def training_step(model: Any, images: Any, is_compiled: bool) -> Callable[[], Any]:
    labels = torch.randint(1000, images.shape[:1], device=images.device)
    # A rate of 0 costs as much as any, and keeps the rivals' outputs comparable.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    forward = torch.compile(model) if is_compiled else model

    def step() -> Any:
        with torch.autocast(images.device.type, torch.bfloat16):
            logits = forward(images)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return logits.detach()

    return step


def difference(actual: Any, expected: Any) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def warmed_up(name: str, layout: str, workloads: list[str]) -> list[tuple[Row, dict[str, Rival]]]:
    import timm

    torch.manual_seed(0)
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    original, ready = timm.create_model(name).to("cuda", memory_format=memory_format), []
    for workload in workloads:
        batch, trains, is_compiled = WORKLOADS[workload]
        model = copy.deepcopy(original)
        images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=memory_format)
        step = training_step(model, images, is_compiled) if trains else inference_step(model, images)
        rivals = {"torch": Rival(step), "pycudnn": Rival(step, pycudnn.torch.enable)}
        rivals["pycudnn"].once()
        pycudnn.wait_for_builds()
        expected, actual = (rival.once() for rival in rivals.values())
        row = {"model": name, "layout": layout, "workload": workload, "difference": difference(actual, expected)}
        ready.append((row, rivals))
        torch.cuda.empty_cache()
    return ready


def measure(ready: list[tuple[Row, dict[str, Rival]]], arguments: argparse.Namespace) -> list[Row]:
    titles = [f"{row['model']:18} {row['layout']:13} {row['workload']:11}" for row, _ in ready]
    for title, (row, rivals) in zip(titles, ready, strict=True):
        left_before = pycudnn.torch.stats()["torch"]
        theirs, ours = race(rivals, arguments.rounds, 0.06).values()
        row |= {"torch_ms": 1000 * theirs.seconds, "ms": 1000 * ours.seconds, "speed_up": ours.speed_up}
        times = f"torch {row['torch_ms']:7.2f} ms  enable() {row['ms']:7.2f} ms  {ours.speed_up:5.3f}x"
        notes = "  some calls were left to torch" * (pycudnn.torch.stats()["torch"] > left_before)
        report(f"{title} {times}  differ by {row['difference']:.0e}{notes}")
        torch.cuda.empty_cache()
    # Last of all, since the profiler slows every launch from then on.
    for title, (row, rivals) in zip(titles, ready, strict=True) if arguments.profile else ():
        row |= {f"{name}_gpu_ms": busy_ms(f"{title}: {name}", rival) for name, rival in rivals.items()}
    return [row for row, _ in ready]


def busy_ms(title: str, rival: Rival) -> float:
    """The GPU's part of a step. Lists the costliest kernels too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rival.once()
        torch.cuda.synchronize()
    kernels = sorted((each.self_device_time_total, each.count, each.key) for each in profile.key_averages())
    total_ms: float = sum(each[0] for each in kernels) / 1000
    report(f"{title} keeps the GPU busy for {total_ms:.2f} ms a step")
    for microseconds, launches, kernel in kernels[:-16:-1]:
        report(f"  {microseconds / 1000:7.3f} ms {launches:4} x {kernel[:90]}")
    return total_ms


def whole_models(arguments: argparse.Namespace) -> list[Row]:
    cases = list(itertools.product(arguments.models, arguments.layout))
    steps = partial(warmed_up, workloads=arguments.workload), partial(measure, arguments=arguments)
    rows = [row for of_case in in_turns(cases, *steps) for row in of_case]
    speed_ups = [row["speed_up"] for row in rows]
    report(f"{len(rows)} runs: mean {statistics.geometric_mean(speed_ups):.3f}x, least {min(speed_ups):.3f}x")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="timm's names")
    parser.add_argument(
        "--workload", nargs="+", choices=WORKLOADS, default=[each for each in WORKLOADS if each != "train64"]
    )
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--penalty", action="store_true", help="time a gradient penalty through a depthwise layer")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels")
    parser.add_argument("--rounds", type=int, choices=range(1, 1000), default=11, metavar="N")
    results.add_flag(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU and a CUDA build of torch")

    report(results.setting())
    if arguments.penalty:
        rows = [gradient_penalty(*layer, arguments.rounds) for layer in PENALTIES]
    else:
        rows = whole_models(arguments)
    for kind in dict.fromkeys(row["workload"] for row in rows) if arguments.record else ():
        results.record(kind, [row for row in rows if row["workload"] == kind])
    if wrong := sum(not row["difference"] <= MOST_DIFFERENCE for row in rows):
        sys.exit(f"{wrong} runs differ from PyTorch")


if __name__ == "__main__":
    main()
