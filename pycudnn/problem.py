"""A `Problem` is one pass of one convolution, as a validated value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from pycudnn._core import checks
from pycudnn._core.activations import NEGATIVE_SLOPE, checked_activation
from pycudnn._core.dtypes import ITEMSIZE, dtype_name
from pycudnn._core.strides import Shape, ceil_div
from pycudnn.errors import ArgumentError, ArgumentTypeError

__all__ = ["Problem"]

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

PASSES = ("forward", "backward_data", "backward_filter")
DIRECTIONS = (*PASSES, "backward")
LAYOUTS = ("contiguous", "channels_last")
_EPILOGUE = ("activation", "residual", "bias_dtype")


@dataclass(frozen=True, init=False)
class Problem:
    """Shapes, geometry, dtype and layouts of a convolution, and which pass of it is wanted.

    Every field is normalised, so two ways to write one problem are equal and hash alike.

    Args:
        x_shape: (N, C, *spatial), with one to three spatial axes.
        w_shape: (K, C/groups, *filter), or (C, K/groups, *filter) if transposed.
        layout: of x, y and their gradients: "contiguous" or "channels_last".
        w_layout: of w and its gradient. None follows `layout`.
        direction: "forward", "backward_data", "backward_filter", or "backward" for those of
            (dx, dw, db) that `need` asks for.
        bias: whether the forward pass takes a bias.
        accumulate: whether calls may pass a nonzero `beta`.
        scaled: whether a float16 result must not overflow before `alpha` is applied. cuDNN then works in
            float32. Any call may pass an `alpha` either way.
        alignment: in bytes, a promise about the address of every operand but the bias and its gradient.
        dw_dtype, db_dtype, bias_dtype: None follows `dtype`; a 16-bit problem may ask for float32.
        activation: "relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish", "leaky_relu" or None. Only for "forward".
        negative_slope: what "leaky_relu" multiplies negative values by.
        residual: whether an array like y is added before the activation. Only for "forward".
    """

    x_shape: Shape
    w_shape: Shape
    dtype: str
    layout: str
    # Kept as given, so that `dataclasses.replace(problem, layout=...)` carries a None along.
    w_layout: str | None = field(compare=False)
    direction: str
    need: tuple[bool, bool, bool]
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int
    transposed: bool
    output_padding: Shape
    bias: bool
    accumulate: bool
    scaled: bool
    alignment: int
    dw_dtype: str | None
    db_dtype: str | None
    activation: str | None
    residual: bool
    bias_dtype: str | None
    negative_slope: float
    y_shape: Shape = field(init=False, compare=False, repr=False)
    _w_channels_last: bool = field(init=False, repr=False)

    def __init__(
        self,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        *,
        dtype: Any,
        layout: str = "contiguous",
        w_layout: str | None = None,
        direction: str = "forward",
        need: Sequence[bool] = (True, True, True),
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: PerAxis = 0,
        bias: bool = False,
        accumulate: bool = False,
        scaled: bool = False,
        alignment: int = 16,
        dw_dtype: Any = None,
        db_dtype: Any = None,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
        residual: bool = False,
        bias_dtype: Any = None,
    ) -> None:
        x_shape, w_shape = _checked_shapes(x_shape, w_shape)
        rank = len(x_shape) - 2
        dtype = dtype_name("dtype", dtype)
        activation, negative_slope = checked_activation(activation, negative_slope)
        vars(self).update(
            x_shape=x_shape,
            w_shape=w_shape,
            dtype=dtype,
            layout=checks.choice("layout", layout, LAYOUTS),
            w_layout=None if w_layout is None else checks.choice("w_layout", w_layout, LAYOUTS),
            _w_channels_last=(w_layout or layout) == "channels_last",
            direction=checks.choice("direction", direction, DIRECTIONS),
            need=checks.triple_of_flags("need", need),
            stride=checks.per_axis("stride", stride, rank, low=1),
            dilation=checks.per_axis("dilation", dilation, rank, low=1),
            groups=checks.integer("groups", groups, low=1),
            transposed=checks.flag("transposed", transposed),
            output_padding=checks.per_axis("output_padding", output_padding, rank, low=0),
            bias=checks.flag("bias", bias),
            accumulate=checks.flag("accumulate", accumulate),
            scaled=checks.flag("scaled", scaled),
            alignment=checked_alignment(alignment, ITEMSIZE[dtype]),
            dw_dtype=_checked_wider_dtype("dw_dtype", dw_dtype, dtype),
            db_dtype=_checked_wider_dtype("db_dtype", db_dtype, dtype),
            activation=activation,
            negative_slope=negative_slope,
            residual=checks.flag("residual", residual),
            bias_dtype=_checked_wider_dtype("bias_dtype", bias_dtype, dtype),
        )
        self._check_epilogue()
        if self.direction == "backward" and not any(self.need):
            raise ArgumentError(f"need={self.need} asks for nothing")
        self._check_output_padding()
        vars(self)["padding"] = self._padding_pairs(padding)
        vars(self)["y_shape"] = (x_shape[0], self._output_channels(), *self._output_sizes())
        _check_addressable("the output's shape", self.y_shape)

    @property
    def _reach(self) -> Shape:
        """Returns how many input positions the dilated filter spans, per axis."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.w_shape[2:], self.dilation, strict=True))

    def _check_epilogue(self) -> None:
        """Refuses an epilogue that does not fit. A gradient that ignored the activation would be wrong."""
        for name, value in (("activation", self.activation), ("residual", self.residual)):
            if value and self.direction != "forward":
                raise ArgumentError(f"{name}={value!r} needs direction='forward', not {self.direction!r}")

    def _check_output_padding(self) -> None:
        if any(self.output_padding) and not self.transposed:
            raise ArgumentError(f"output_padding={self.output_padding} needs transposed=True")
        limits = tuple(map(max, self.stride, self.dilation))
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            raise ArgumentError(
                f"output_padding={self.output_padding} must be less than max(stride, dilation)={limits}"
            )

    def _padding_pairs(self, padding: Any) -> tuple[tuple[int, int], ...]:
        rank = len(self.stride)
        if isinstance(padding, str):
            return self._named_padding(checks.choice("padding", padding, ("valid", "same", "causal")))
        if not checks.is_sequence(padding):
            return (_padding_pair("padding", padding),) * rank
        if len(padding) != rank:
            raise ArgumentError(
                f"padding={padding!r} must have one entry for each of the {rank} spatial axes; "
                "an entry is an integer or a (before, after) pair"
            )
        return tuple(_padding_pair(f"padding[{axis}]", entry) for axis, entry in enumerate(padding))

    def _named_padding(self, name: str) -> tuple[tuple[int, int], ...]:
        if name == "valid":
            return ((0, 0),) * len(self.stride)
        if self.transposed:
            raise ArgumentError(f"padding={name!r} is not defined for a transposed convolution")
        if name == "causal":
            if len(self.stride) != 1:
                raise ArgumentError(f"padding='causal' needs one spatial axis, not x_shape={self.x_shape}")
            return ((self._reach[0] - 1, 0),)
        totals = (
            max((ceil_div(size, stride) - 1) * stride + reach - size, 0)
            for size, stride, reach in zip(self.x_shape[2:], self.stride, self._reach, strict=True)
        )
        return tuple((total // 2, total - total // 2) for total in totals)

    def _output_channels(self) -> int:
        channels, (filters, depth) = self.x_shape[1], self.w_shape[:2]
        if channels % self.groups:
            raise ArgumentError(
                f"groups={self.groups} does not divide the {channels} channels of x_shape={self.x_shape}"
            )
        if filters % self.groups:
            raise ArgumentError(f"groups={self.groups} does not divide axis 0 of w_shape={self.w_shape}")
        expected = filters if self.transposed else depth * self.groups
        if channels != expected:
            raise ArgumentError(
                f"w_shape={self.w_shape} with groups={self.groups} takes {expected} input channels, "
                f"but x_shape={self.x_shape} has {channels}"
            )
        return depth * self.groups if self.transposed else filters

    def _output_sizes(self) -> Shape:
        axes = zip(self.x_shape[2:], self._reach, self.stride, self.padding, self.output_padding, strict=True)
        sizes = tuple(
            (size - 1) * stride + reach - sum(pair) + extra
            if self.transposed
            else (size + sum(pair) - reach) // stride + 1
            for size, reach, stride, pair, extra in axes
        )
        if min(sizes) >= 1:
            return sizes
        if self.transposed:
            raise ArgumentError(f"padding={self.padding} leaves the transposed output with sizes {sizes}")
        raise ArgumentError(
            f"the filter of w_shape={self.w_shape} with dilation={self.dilation} is larger than "
            f"the input of x_shape={self.x_shape} with padding={self.padding}"
        )


def arguments_of(problem: Problem) -> dict[str, Any]:
    """Returns what `Problem(**arguments)` makes the same problem from. It names an epilogue only if there is one."""
    arguments = {each.name: getattr(problem, each.name) for each in fields(problem) if each.init}
    if problem.activation != "leaky_relu":
        del arguments["negative_slope"]
    return {name: value for name, value in arguments.items() if value or name not in _EPILOGUE}


def variant_of(problem: Problem, **changes: Any) -> Problem:
    """Works like `dataclasses.replace` without the slow checks. It is for valid values that bear on no shape."""
    variant, values = object.__new__(Problem), vars(problem) | changes
    vars(variant).update(values, _w_channels_last=(values["w_layout"] or values["layout"]) == "channels_last")
    return variant


def _checked_shapes(x_shape: Any, w_shape: Any) -> tuple[Shape, Shape]:
    x, w = checks.integers("x_shape", x_shape), checks.integers("w_shape", w_shape)
    if not 3 <= len(x) <= 5:
        raise ArgumentError(f"x_shape={x} must be N, C and then one to three spatial axes")
    if len(w) != len(x):
        raise ArgumentError(f"w_shape={w} must have as many axes as x_shape={x}")
    if 0 in x[1:]:
        raise ArgumentError(f"x_shape={x} has an empty axis; only the batch may be empty")
    if 0 in w:
        raise ArgumentError(f"w_shape={w} has an empty axis")
    _check_addressable("x_shape", x)
    _check_addressable("w_shape", w)
    return x, w


def _check_addressable(name: str, shape: Shape) -> None:
    if math.prod(filter(None, shape)) * max(ITEMSIZE.values()) > checks.INT64_MAX:
        raise ArgumentError(f"{name}={shape} has more elements than 64-bit offsets can address")


def _padding_pair(name: str, entry: Any) -> tuple[int, int]:
    if checks.is_sequence(entry) and len(entry) != 2:
        raise ArgumentError(f"{name}={entry!r} must be an integer or a (before, after) pair")
    before, after = checks.per_axis(name, entry, 2, low=0)
    return before, after


def checked_alignment(alignment: Any, itemsize: int) -> int:
    checked = checks.integer("alignment", alignment, low=itemsize)
    if checked.bit_count() != 1:
        raise ArgumentError(f"alignment={checked} must be a power of two")
    return checked


def _checked_wider_dtype(name: str, wider: Any, dtype: str) -> str | None:
    if wider is None or (checked := dtype_name(name, wider)) == dtype:
        return None
    if checked != "float32" or ITEMSIZE[dtype] != 2:
        raise ArgumentTypeError(
            f"{name}={checked!r} does not go with dtype={dtype!r}: only 16-bit types may widen, to float32"
        )
    return checked
