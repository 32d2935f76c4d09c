"""A `Resample` is a pooling in a graph, or its gradient."""

from collections.abc import Mapping
from ctypes import c_double
from math import prod
from typing import Any

from pycudnn._core import checks
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor, finalized
from pycudnn.cudnn._operations.operation import Operands, Operation, compute_type
from pycudnn.cudnn._tensor import Tensor
from pycudnn.errors import ArgumentError, ArgumentTypeError, NotSupportedError
from pycudnn.problem import Padding, PerAxis, Problem

# mode: (cuDNN's name for it, and what the padding holds)
MODES = {
    "max": ("MAXPOOL", "NEG_INF"),
    "average": ("AVGPOOL_INCLUDE_PADDING", "ZERO"),
    "average_exclude_padding": ("AVGPOOL_EXCLUDE_PADDING", "ZERO"),
}
_OPERANDS = {
    "forward": Operands(("x",), ("y", "index"), optional=("index",)),
    "backward": Operands(("dy", "x", "y", "index"), ("dx",), optional=("x", "y", "index")),
}
_ROLES = {"x": "XDESC", "y": "YDESC", "dx": "DXDESC", "dy": "DYDESC", "index": "IDXDESC"}


class Resample(Operation):
    """Computes a pooling. "forward" takes the tensors x and y, and "backward" takes dy and dx.

    If they are contiguous, "backward" also reads x and y. If they are channels-last, that of "max" also reads the
    int8 `index` that "forward" has written.
    `stride` is the window unless it is given, and `padding` is as for `pycudnn.conv`.
    """

    def __init__(
        self,
        direction: str,
        mode: str,
        *,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        **tensors: Tensor | None,
    ) -> None:
        self._direction = checks.choice("direction", direction, _OPERANDS)
        self._mode = checks.choice("mode", mode, MODES)
        super().__init__(*_OPERANDS[direction].split(f"direction={direction!r}", tensors))
        image = self._named["x" if direction == "forward" else "dx"]
        shape = image.shape
        self._window = checks.per_axis("window", window, len(shape) - 2, low=1)
        # Its geometry is that of a depthwise convolution.
        geometry: dict[str, Any] = {"stride": self._window if stride is None else stride, "padding": padding}
        try:
            self._problem = Problem(shape, (shape[1], 1, *self._window), dtype="float32", groups=shape[1], **geometry)
        except ArgumentError as error:
            raise ArgumentError(f"cannot pool {shape} with window={window!r}: {error}") from None
        if any(max(pair) >= size for pair, size in zip(self._problem.padding, self._window, strict=True)):
            raise ArgumentError(f"padding={padding!r} must be less than window={window!r}")
        self._check_layout(is_channels_last=image.strides[1] == 1 and image.strides[-1] >= shape[1])
        self._require_shape(shape, "x")
        self._require_shape(self._problem.y_shape, "y", "dy", "index")

    def _check_layout(self, is_channels_last: bool) -> None:
        """Refuses what the engines of this layout cannot do. cuDNN would accept it, and then crash or be wrong."""
        has_index = self._mode == "max" and is_channels_last
        if "index" in self._named and not (has_index and self._named["index"].dtype == "int8"):
            raise ArgumentTypeError("only mode='max' on channels-last tensors takes an index, and it must be int8")
        if "index" in self._named and prod(self._window) > 128:
            raise ArgumentError(f"window={self._window} has more than the 128 places that an int8 index can tell apart")
        needed = ("index",) if has_index else () if is_channels_last else ("x", "y")
        if self._direction == "backward" and not self._named.keys() >= {*needed}:
            raise ArgumentTypeError(f"in this layout, the gradient of mode={self._mode!r} needs {' and '.join(needed)}")
        padding = self._problem.padding
        if self._mode == "average" and not is_channels_last and any(before != after for before, after in padding):
            raise NotSupportedError(f"cuDNN averages over the uneven padding={padding} only in channels-last tensors")

    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        name, filling = MODES[self._mode]
        before, after = zip(*self._problem.padding, strict=True)
        sizes = {
            "WINDOW_DIMS": self._window,
            "STRIDES": self._problem.stride,
            "PRE_PADDINGS": before,
            "POST_PADDINGS": after,
        }
        pooling = finalized(
            "RESAMPLE",
            MODE=getattr(raw, f"CUDNN_RESAMPLE_{name}"),
            COMP_TYPE=raw.CUDNN_DATA_FLOAT if self.result.dtype == "int8" else compute_type([self.result]),
            NAN_PROPAGATION=raw.CUDNN_PROPAGATE_NAN,
            PADDING_MODE=getattr(raw, f"CUDNN_{filling}_PAD"),
            SPATIAL_DIMS=len(before),
            **{attribute: tuple(raw.cudnnFraction_t(size, 1) for size in each) for attribute, each in sizes.items()},
        )
        operands = {_ROLES[name]: tensor for name, tensor in tensors.items()}
        kind = "OPERATION_RESAMPLE_FWD" if self._direction == "forward" else "OPERATION_RESAMPLE_BWD"
        return finalized(kind, DESC=pooling, ALPHA=c_double(1), BETA=c_double(0), **operands)

    def __repr__(self) -> str:
        return f"<Resample {self._direction} {self._mode} to {self.result.shape}>"
