"""This module infers a problem from the shapes, strides and types of its three tensors."""

from typing import Any, NamedTuple

from pycudnn._core.operands import MAX_ALIGNMENT
from pycudnn._core.strides import Shape, is_channels_last, is_packed, layouts_coincide
from pycudnn._workloads.fields import layouts, problem_from_fields
from pycudnn.errors import ArgumentError
from pycudnn.problem import Problem

FUSED = "a convolution fused with other operations is counted on its own, without its algorithm"
FLIPPED = "a call flips its filter, but is counted as the cross-correlation of the same shapes"
HALF_SUMS = "a call sums in float16, but is counted as one that sums in float32"
MIXED_LAYOUTS = "the input and output differ in layout; the input's is taken for both"


class Tensor(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: str | None  # None for a virtual tensor, which is never stored.
    alignment: int = MAX_ALIGNMENT


def problem_of(x: Tensor, w: Tensor, y: Tensor, direction: str, **geometry: Any) -> tuple[Problem, tuple[str, ...]]:
    """Returns the problem, and a warning for each way in which it differs from the tensors."""
    for name, (shape, strides, *_) in (("input", x), ("filter", w), ("output", y)):
        if len(shape) < 3 or len(strides) != len(shape):
            raise ArgumentError(f"its {name} has dimensions {shape} and strides {strides}")
    is_last = any(is_channels_last(each.shape, each.strides) for each in (x, y))
    if layouts_coincide(x.shape) and layouts_coincide(y.shape):
        is_last = is_channels_last(w.shape, w.strides)
    w_is_last = is_last if layouts_coincide(w.shape) else is_channels_last(w.shape, w.strides)
    problem = problem_from_fields(
        {
            "x_shape": x.shape,
            "w_shape": w.shape,
            "direction": direction,
            "groups": x.shape[1] // max(w.shape[1], 1),
            "alignment": min(x.alignment, w.alignment, y.alignment, MAX_ALIGNMENT),
            **_dtypes(x, w, y, direction),
            **layouts(is_last, w_is_last),
            **geometry,
        }
    )
    if problem.y_shape != y.shape:
        raise ArgumentError(f"its output is {y.shape}, but its other arguments make {problem.y_shape}")
    warnings = []
    if not all(is_packed(each.shape, each.strides, is_last) for each in (x, y)):
        warnings.append(f"a call's input and output are not both packed as {problem.layout}, but it is counted so")
    if not is_packed(w.shape, w.strides, w_is_last):
        warnings.append(f"a call's filter is not packed as {problem.w_layout or problem.layout}, but it is counted so")
    return problem, tuple(warnings)


def _dtypes(x: Tensor, w: Tensor, y: Tensor, direction: str) -> dict[str, str | None]:
    alike = (x, y) if direction == "backward_filter" and (x.dtype or y.dtype) else (x, w, y)
    dtypes = {each.dtype for each in alike if each.dtype}
    if len(dtypes) != 1:
        raise ArgumentError(f"tensors of mixed types are not supported: {', '.join(sorted(dtypes))}")
    return {"dtype": dtypes.pop(), "dw_dtype": w.dtype}
