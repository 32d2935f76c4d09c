"""Runs the steps that `explain` needs, and makes the report from them."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch

from pycudnn._conv.operation import Convolution
from pycudnn._display.progress import progress
from pycudnn._engine.builder import run_on_all_cores
from pycudnn._engine.candidate import Choice
from pycudnn._engine.jobs import Job
from pycudnn._engine.operation import Operation
from pycudnn._engine.search import choose
from pycudnn._engine.tiering import wait_for_builds
from pycudnn._gpu import native
from pycudnn._gpu.device import described_h100
from pycudnn._gpu.launch.program import Program
from pycudnn._norm.operation import Norm
from pycudnn.errors import NotSupportedError
from pycudnn.options import Options
from pycudnn.torch._conv.kernels import CONVOLUTION, CONVOLUTION_BACKWARD
from pycudnn.torch._enable import disabled, enable
from pycudnn.torch._explain.clock import Clock, Reading, clock_for
from pycudnn.torch._explain.layouts import changed_inputs, converted
from pycudnn.torch._explain.passes import Pass, pass_of
from pycudnn.torch._explain.report import Report
from pycudnn.torch._explain.rows import Finding, LayoutChange
from pycudnn.torch._explain.step import Step
from pycudnn.torch._explain.watching import Event, watch
from pycudnn.torch._norm import aten_operators
from pycudnn.torch._state import STATE, Flags

_SECONDS_BETWEEN_LINES = 2.0
_WATCHED_STEPS = 3
# Whole steps are timed for about so long each way, within these counts.
_WHOLE_STEPS_US, _FEWEST_STEPS, _MOST_STEPS = 300_000, 3, 15

Announce = Callable[[int, str], None]


def report_on(model: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
    step = Step(model, inputs, keywords)
    on_device = torch.cuda.device(step.device) if step.device.type == "cuda" else nullcontext()
    with on_device, torch.compiler.set_stance("force_eager"), disabled(), step.isolated():
        clock = clock_for(step.device)
        with progress(5 if clock else 2, _SECONDS_BETWEEN_LINES) as announce:
            announce(0, "running the model")
            return _measured(step, clock, announce) if clock else _planned(step, announce)


class _Survey:
    """Lists the passes of a step and its changes of layout. With a clock, pycudnn must be enabled."""

    def __init__(self, step: Step, clock: Clock | None) -> None:
        self.calls: Counter[Pass] = Counter()
        self.choices: dict[Pass, Choice | None] = {}
        self._copies: defaultdict[LayoutChange, list[Reading | None]] = defaultdict(list)
        self._clock = clock
        watch(step, self._record)

    def layout_changes(self) -> list[LayoutChange]:
        return [
            change._replace(
                calls=len(readings), cost_us=sum(each() for each in readings if each) if self._clock else None
            )
            for change, readings in self._copies.items()
        ]

    def _record(self, event: Event) -> Any:
        result = event.run()
        if found := pass_of(event):
            self.calls[found] += 1
            if self._clock and found not in self.choices:
                self.choices[found] = _choice_for(event)
        for image, layout in changed_inputs(event, result):
            direction, shape = "backward" if event.is_backward else "forward", tuple(image.shape)
            change = LayoutChange(event.module, event.name.removeprefix("aten::"), direction, shape, layout)
            copy = partial(converted, image, layout)
            self._copies[change].append(_copy_time(self._clock, copy) if self._clock else None)
        return result


def _copy_time(clock: Clock, copy: Callable[[], Any]) -> Reading:
    copy()  # The first one may have to load its kernel, or to allocate.
    return clock.on_device(copy)[1]


def _choice_for(event: Event) -> Choice | None:
    """Gives the call to pycudnn's kernel once more, to learn what that runs. None means torch's own."""
    operator = next(each for each in (CONVOLUTION, CONVOLUTION_BACKWARD, *aten_operators()) if each.name == event.name)
    call = operator.kernel(STATE.settings, Flags.now(), *event.named.values()).call
    return call.choice if call else None


def _measured(step: Step, clock: Clock, announce: Announce) -> Report:
    def step_us() -> float:
        return clock.wall_us(step.prepared())

    step_us()
    count = min(max(int(_WHOLE_STEPS_US / step_us()), _FEWEST_STEPS), _MOST_STEPS)
    first_us = statistics.median(step_us() for _ in range(count))
    announce(1, "timing torch's layers")
    torch_us = _pass_times(step, clock)
    with enable():
        announce(2, "compiling kernels")
        # A layer that comes in many sizes gets its kernels only in the second round.
        for _ in range(2):
            step_us()
            wait_for_builds()
        announce(3, "timing pycudnn's layers")
        survey, pycudnn_us = _Survey(step, clock), _pass_times(step, clock)
    announce(4, "timing whole steps")
    eager, enabled = [], []
    for _ in range(count):
        eager.append(step_us())
        with enable():
            enabled.append(step_us())

    floor_us = _floors(survey.calls, clock)
    findings = [
        Finding(each, calls, survey.choices[each], torch_us.get(each), pycudnn_us.get(each), floor_us.get(each))
        for each, calls in survey.calls.items()
    ]
    # Steps that took turns met the same load. But without C, torch's kernels now pass through Python.
    eager_us = statistics.median(eager) if native.library() else first_us
    times = eager_us, statistics.median(enabled), first_us
    return Report(clock.name, step.has_backward, Flags.now().options(), findings, survey.layout_changes(), *times)


def _pass_times(step: Step, clock: Clock) -> dict[Pass, float]:
    """Times each pass where it stands in the step, so that it finds in the cache what it would find there."""
    readings: defaultdict[Pass, list[Reading]] = defaultdict(list)

    def timed(event: Event) -> Any:
        if (found := pass_of(event)) is None:
            return event.run()
        result, reading = clock.on_device(event.run)
        readings[found].append(reading)
        return result

    for _ in range(_WATCHED_STEPS):
        watch(step, timed)
    # Another process on the GPU can only add to a time.
    return {each: min(reading() for reading in taken) for each, taken in readings.items()}


def _floors(passes: Iterable[Pass], clock: Clock) -> dict[Pass, float]:
    bytes_per_us, rate_of = clock.bytes_per_us(), cache(clock.flops_per_us)

    def arithmetic_us(each: Pass) -> float:
        # Tensor cores multiply in TF32 at half their rate for 16 bits.
        is_tf32 = each.dtype == torch.float32 and Flags.now().options().allow_tf32
        return each.flops / (rate_of(torch.float16) / 2 if is_tf32 else rate_of(each.dtype)) if each.flops else 0.0

    return {each: max(each.nbytes / bytes_per_us, arithmetic_us(each)) for each in passes if each.operation}


def _planned(step: Step, announce: Announce) -> Report:
    survey, device, options = _Survey(step, None), described_h100(), Flags.now().options()
    announce(1, "compiling kernels")
    convolutions = dict.fromkeys(each.operation for each in survey.calls if isinstance(each.operation, Convolution))
    run_on_all_cores(Job(each, options, device.limits) for each in convolutions)

    def chosen(operation: Operation, options: Options) -> Choice:
        # A norm's first candidate always applies, so there is no need to compile it.
        if isinstance(operation, Norm):
            return Choice(next(operation.candidates(options, device, chosen)).name, Program())
        return choose(operation, options, device, None)

    findings = []
    for each, calls in survey.calls.items():
        announce(1, f"choosing for {each.module}")
        choice = None
        with suppress(NotSupportedError):
            choice = chosen(each.operation, options) if each.operation else None
        findings.append(Finding(each, calls, choice))
    return Report(device.limits.name, step.has_backward, options, findings, survey.layout_changes())
