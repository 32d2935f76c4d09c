"""Says which layers are tried, in which storage and in which order."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pycudnn._conv.task import problem_operands
from pycudnn._core import checks
from pycudnn._core.dtypes import dtype_name
from pycudnn._core.strides import Shape
from pycudnn.errors import ArgumentTypeError
from pycudnn.problem import LAYOUTS, PASSES, Problem
from pycudnn.testing._backends import BACKENDS
from pycudnn.testing._running import Case
from pycudnn.testing._storage import Storage, plain, variations


class Layer(NamedTuple):
    x_shape: Shape
    w_shape: Shape
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1


# Axes of size 1 are what makes layouts ambiguous.
LAYERS = {
    "3x3": Layer((2, 8, 6, 5), (4, 8, 3, 3), padding=1),
    "strided groups": Layer((2, 4, 9, 8), (6, 2, 3, 2), stride=2, padding=1, dilation=2, groups=2),
    "depthwise": Layer((3, 8, 6, 8), (8, 1, 3, 3), padding=1, groups=8),
    "1x1 filter": Layer((2, 8, 4, 5), (8, 8, 1, 1)),
    "1x1 image": Layer((3, 8, 1, 1), (4, 8, 1, 1)),
    "one channel": Layer((2, 1, 5, 6), (1, 1, 2, 3)),
    "one row of one image": Layer((1, 4, 1, 7), (3, 4, 1, 3)),
}
_ORDERED_LAYERS = ("3x3", "depthwise")
# What a cache key may fail to tell apart.
_CONFUSABLE = (("aligned", "misaligned"), ("contiguous", "channels_last"), ("padded rows", "every second element"))


def stride_cases(
    direction: str = "forward",
    backend: str = "numpy",
    *,
    out: bool = False,
    dtype: Any = "float32",
    residual: bool = False,
) -> list[Case]:
    """Returns the suite's cases, for `pytest.mark.parametrize`.

    With `out`, those that pass a strided `out=` too. With `residual`, each passes a `residual=` to be added to y.
    """
    checks.choice("direction", direction, PASSES)
    checks.choice("backend", backend, BACKENDS)
    out, dtype = checks.flag("out", out), dtype_name("dtype", dtype)
    if dtype == "bfloat16" and backend != "torch":
        raise ArgumentTypeError(f"dtype='bfloat16' needs backend='torch', not {backend!r}")
    usual = {name: plain_case(name, layer, direction, backend, dtype, residual) for name, layer in LAYERS.items()}
    ordered = (case for name in _ORDERED_LAYERS for case in _order_cases(usual[name], LAYERS[name]))
    return [*ordered, *(case for each in usual.values() for case in storage_cases(each, out))]


def plain_case(name: str, layer: Layer, direction: str, backend: str, dtype: str, residual: bool = False) -> Case:
    geometry: dict[str, Any] = {key: value for key, value in layer._asdict().items() if not key.endswith("_shape")}
    wanted = problem_operands(Problem(*layer[:2], dtype=dtype, direction=direction, residual=residual, **geometry))
    (result,) = wanted.outputs.values()
    operands = {operand: plain(tensor.shape, False) for operand, tensor in wanted.inputs.items()}
    return Case(name, direction, backend, operands, result.shape, geometry, dtype)


def storage_cases(usual: Case, out: bool) -> list[Case]:
    shapes = {name: storage.shape for name, storage in usual.operands.items()}
    distinct: dict[tuple[Storage, ...], Case] = {}
    for name, operands in storage_mixes(shapes, {"out": usual.result_shape} if out else {}):
        # torch has no negative strides.
        if usual.backend != "torch" or all(min(storage.strides) >= 0 for storage in operands.values()):
            distinct.setdefault(tuple(operands.values()), replace(usual, name=f"{usual}, {name}", operands=operands))
    return list(distinct.values())


def storage_mixes(inputs: Mapping[str, Shape], out: Mapping[str, Shape]) -> Iterator[tuple[str, dict[str, Storage]]]:
    """Gives every mix of the two layouts. Then, in each layout, it puts each operand in odd storage, and then all."""
    everything = {**inputs, **out}
    for shapes in (inputs, everything):
        for mix in itertools.product((False, True), repeat=len(shapes)):
            name = ", ".join(f"{operand} {LAYOUTS[last]}" for operand, last in zip(shapes, mix, strict=True))
            yield name, dict(zip(shapes, map(plain, shapes.values(), mix), strict=True))
    for last in (False, True):
        usual = {operand: plain(shape, last) for operand, shape in inputs.items()}
        odd = {operand: dict(variations(shape, last, operand in out)) for operand, shape in everything.items()}
        for operand, storages in odd.items():
            for name, storage in storages.items():
                yield f"{LAYOUTS[last]}, {operand}: {name}", usual | {operand: storage}
        for name in ("misaligned", "channel slice", "stride 7 on every axis of size 1"):
            yield f"{LAYOUTS[last]}, all: {name}", {operand: storages[name] for operand, storages in odd.items()}


def _order_cases(usual: Case, layer: Layer) -> list[Case]:
    """Gives each of two kinds of storage as the first call of its shapes, and then each after the other.

    A cache that is not ours cannot be emptied, so every order has a batch size that no other case has.
    """
    orders = [order for pair in _CONFUSABLE for order in (pair, pair[::-1])]
    firsts, seconds = [], []
    for batch, (earlier, later) in enumerate(orders, 1 + max(each.x_shape[0] for each in LAYERS.values())):
        resized = layer._replace(x_shape=(batch, *layer.x_shape[1:]))
        kind = usual.direction, usual.backend, usual.dtype, "residual" in usual.operands
        unseen = plain_case(f"call order of {usual}", resized, *kind)
        firsts.append(_all_in(earlier, unseen, f"before {later}"))
        seconds.append(replace(_all_in(later, unseen, f"after {earlier}"), after=firsts[-1]))
    return firsts + seconds


def _all_in(kind: str, case: Case, when: str) -> Case:
    operands = {
        name: dict(variations(shape, False, True)).get(kind) or plain(shape, kind == "channels_last")
        for name, (shape, _, _) in case.operands.items()
    }
    return replace(case, name=f"{case}, {kind} {when}", operands=operands)


def name_as_first_call(case: Case) -> str:
    """Takes a case that comes after another, and names the case in which the same kind of storage comes first."""
    return case.name.replace(" after ", " before ")


def layer_of(case: Case) -> str:
    return case.name.partition(",")[0]
