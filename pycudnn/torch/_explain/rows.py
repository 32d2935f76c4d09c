"""Defines the rows of a report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pycudnn._engine.candidate import Choice
from pycudnn.torch._explain.passes import Pass


class Finding(NamedTuple):
    """A finding holds what is known of one pass. Its times are those of one call."""

    of: Pass
    calls: int
    # None if it is left to torch.
    choice: Choice | None
    torch_us: float | None = None
    pycudnn_us: float | None = None
    floor_us: float | None = None


class Layer(NamedTuple):
    """A layer is one convolution or norm of a module. Its times are for all of its calls, forward and backward."""

    name: str
    # "convolution", "batch norm" or "group norm"
    kind: str
    shape: str
    calls: int
    torch_us: float | None
    pycudnn_us: float | None
    floor_us: float | None
    # "torch" where the pass is left to torch's kernel, and None where there is no such pass.
    algorithm: str | None
    backward_algorithm: str | None


class LayoutChange(NamedTuple):
    """Says that an operator of this module gave its result another layout than an input of this shape had."""

    name: str
    operator: str
    # "forward" or "backward"
    direction: str
    shape: tuple[int, ...]
    # The new one: "contiguous" or "channels_last".
    layout: str
    calls: int = 1
    # What it takes to copy that input into the new layout, in all the calls.
    cost_us: float | None = None


def layers_of(findings: Iterable[Finding]) -> list[Layer]:
    by_layer = defaultdict(list)
    for each in findings:
        by_layer[each.of.module, each.of.kind, each.of.shape].append(each)
    return [_layer(*key, halves) for key, halves in by_layer.items()]


def _layer(name: str, kind: str, shape: str, findings: Sequence[Finding]) -> Layer:
    forward, backward = ([each for each in findings if each.of.is_backward is half] for half in (False, True))

    def total(field: str) -> float | None:
        times = [(each.calls, getattr(each, field)) for each in findings]
        return None if any(us is None for _, us in times) else sum(calls * us for calls, us in times)

    def algorithm(half: Sequence[Finding]) -> str | None:
        return " or ".join(dict.fromkeys(each.choice.name if each.choice else "torch" for each in half)) or None

    calls, times = sum(each.calls for each in forward), (total("torch_us"), total("pycudnn_us"), total("floor_us"))
    return Layer(name, kind, shape, calls, *times, algorithm(forward), algorithm(backward))
