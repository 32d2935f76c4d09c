"""Times training through `pycudnn.torch` against torch in benchmark mode, in one process.

python tools/training.py                          # everything
python tools/training.py resnet50 --profile       # one case, with its costliest kernels
python tools/training.py resnet50 --warm-up       # only compile and search; several may run at once
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

import pycudnn
import pycudnn.torch

# case: (timm's name, whether it is channels-last)
MODELS = {
    "convnext": ("convnext_tiny", True),
    "mobilenetv2": ("mobilenetv2_100", False),
    "resnet50": ("resnet50", True),
    "resnet50-contiguous": ("resnet50", False),
}
DEFAULT_CASES = ("penalty", "convnext", "mobilenetv2", "resnet50")
LOSS_STEPS = 20

# Takes a number of steps, and returns each one's result.
Runner = Callable[[int], list[Any]]
# By rival: its step, and what makes the context that it runs in.
Steps = Mapping[str, tuple[Callable[[], Any], Callable[[], Any]]]

report = partial(print, flush=True)


def runner(step: Callable[[], Any], context: Callable[[], Any] = nullcontext) -> Runner:
    def run(count: int) -> list[Any]:
        with context():
            results = [step() for _ in range(count)]
        torch.cuda.synchronize()
        return results

    return run


def seconds(run: Runner, count: int) -> float:
    start = time.perf_counter()
    run(count)
    return time.perf_counter() - start


def report_times(case: str, runners: Mapping[str, Runner], rounds: int, count: int) -> None:
    """Median wall time per step. The rivals take turns, so drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            run(1)
            samples[name].append(1000 * seconds(run, count) / count)
    for name, times in samples.items():
        speed_up = statistics.median(samples["torch"]) / statistics.median(times)
        spread = f"({min(times):.2f} to {max(times):.2f})"
        report(f"{case}: {name:20} {statistics.median(times):7.2f} ms {spread:18} {speed_up:6.3f}x")


def report_host_times(case: str, steps: Steps) -> None:
    """How long the host takes to enqueue a step. Where that exceeds the GPU's time, it decides the figures."""
    for name, (step, context) in steps.items():
        times = []
        with context():
            for _ in range(9):
                torch.cuda.synchronize()
                start = time.perf_counter()
                step()
                times.append(1000 * (time.perf_counter() - start))
        report(f"{case}: {name:20} takes the host {statistics.median(times):.2f} ms")


def report_kernels(case: str, runners: Mapping[str, Runner], count: int = 3) -> None:
    for name, run in runners.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run(count)
        kernels = sorted((each.self_device_time_total, each.count, each.key) for each in profile.key_averages())
        report(f"{case}: {name} keeps the GPU busy for {sum(each[0] for each in kernels) / count / 1000:.2f} ms a step")
        for microseconds, launches, kernel in kernels[:-16:-1]:
            report(f"  {microseconds / count / 1000:7.3f} ms {launches // count:4} x {kernel[:90]}")


def gradient_penalty(enable: Callable[[], Any], arguments: argparse.Namespace) -> None:
    x, w = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((32, 384, 14, 14), (384, 1, 7, 7)))

    def step(conv2d: Any) -> Any:
        y = conv2d(x, w, padding=3, groups=384)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    plain = partial(step, torch.nn.functional.conv2d)
    runners = {"enable()": runner(plain, enable), "pycudnn.torch.conv2d": runner(partial(step, pycudnn.torch.conv2d))}
    results = {name: run(1)[0] for name, run in runners.items()}
    if arguments.warm_up:
        return
    runners = {"torch": runner(plain)} | runners
    (expected,) = runners["torch"](1)
    for name, dw in results.items():
        difference = ((dw - expected).abs().max() / expected.abs().max()).item()
        report(f"penalty: {name} differs from torch by {difference:.1e} of the largest element")
    # A step of ours is so short that ten would mostly measure the host's threads waking up.
    report_times("penalty", runners, arguments.rounds, 50)


def training_step(model: Any, images: Any, labels: Any, autocast: bool = True) -> Callable[[], Any]:
    """Trains a copy of the model on one batch, again and again."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step() -> Any:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def training(case: str, enable: Callable[[], Any], arguments: argparse.Namespace) -> Mapping[str, Runner]:
    import timm

    name, channels_last = MODELS[case]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = timm.create_model(name).to("cuda", memory_format=layout)
    images = torch.randn(arguments.batch, 3, 224, 224, device="cuda").to(memory_format=layout)
    labels = torch.randint(1000, (arguments.batch,), device="cuda")
    new_step = partial(training_step, model, images, labels)

    report(f"{case}: the first step under enable() takes {seconds(runner(new_step(), enable), 1):.1f} s")
    if arguments.warm_up:
        return {}
    report(f"{case}: torch's first step takes {seconds(runner(new_step()), 1):.1f} s")

    steps: Steps = {"torch": (new_step(), nullcontext), "enable()": (new_step(), enable)}
    runners = {name: runner(*step) for name, step in steps.items()}
    before = pycudnn.torch.stats()
    losses = {name: torch.stack(run(LOSS_STEPS)) for name, run in runners.items()}
    counts = {name: (count - before[name]) / LOSS_STEPS for name, count in pycudnn.torch.stats().items()}
    report(f"{case}: calls per step under enable(): {counts}")
    report_times(case, runners, arguments.rounds, 10)
    report_host_times(case, steps)

    # How far rounding alone moves the losses: torch against itself, without autocast.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        losses["torch, no autocast"] = torch.stack(runner(new_step(autocast=False))(LOSS_STEPS))
    for name, values in losses.items():
        gap = (values - losses["torch"]).abs().max().item()
        report(f"{case}: {name:20} is within {gap:.4f} of torch's losses:", *(f"{each:.3f}" for each in values))
    return runners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of penalty, {', '.join(MODELS)}")
    parser.add_argument("--heuristic", action="store_true", help="untimed choices for pycudnn; torch still searches")
    parser.add_argument("--warm-up", action="store_true", help="only fill the kernel cache and $PYCUDNN_STORE")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7, help="of 10 training steps or 50 penalties each")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {"penalty", *MODELS}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    torch.backends.cudnn.benchmark = True
    enable = partial(pycudnn.torch.enable, pycudnn.Options(allow_tf32=True) if arguments.heuristic else None)
    report(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    trained = {}
    for case in arguments.cases or DEFAULT_CASES:
        torch.manual_seed(0)
        if case == "penalty":
            gradient_penalty(enable, arguments)
        else:
            trained[case] = training(case, enable, arguments)
    # Last of all, since the profiler slows every launch from then on.
    for case, runners in trained.items() if arguments.profile else ():
        report_kernels(case, runners)


if __name__ == "__main__":
    main()
