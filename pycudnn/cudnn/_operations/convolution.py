"""A `Convolution` is one pass of a cross-correlation in a graph."""

from collections.abc import Mapping
from ctypes import c_double, c_float
from typing import Any

from pycudnn._core import checks
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor, finalized
from pycudnn.cudnn._operations.operation import Operation, compute_type
from pycudnn.cudnn._tensor import Tensor
from pycudnn.problem import PASSES, Padding, PerAxis, Problem

# The two inputs and the result, with cuDNN's names for them.
_OPERANDS = {
    "forward": {"x": "X", "w": "W", "y": "Y"},
    "backward_data": {"y": "DY", "w": "W", "x": "DX"},
    "backward_filter": {"x": "X", "y": "DY", "w": "DW"},
}


class Convolution(Operation):
    """Computes one pass of a cross-correlation. x, w and y stand for their gradients where the direction has those.

    The result is y for "forward", x for "backward_data" and w for "backward_filter". The groups follow from the
    channels of x and w. `stride`, `padding` and `dilation` are as for `pycudnn.conv`.
    """

    def __init__(
        self,
        direction: str,
        x: Tensor,
        w: Tensor,
        y: Tensor,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
    ) -> None:
        self._direction = checks.choice("direction", direction, PASSES)
        *inputs, result = _OPERANDS[direction]
        named = {"x": x, "w": w, "y": y}
        super().__init__({name: named[name] for name in inputs}, {result: named[result]})
        # cuDNN's own check lets through filters that the groups do not divide.
        geometry: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        self._problem = Problem(x.shape, w.shape, dtype="float32", groups=x.shape[1] // w.shape[1] or 1, **geometry)
        self._require_shape(self._problem.y_shape, "y")

    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        before, after = zip(*self._problem.padding, strict=True)
        compute = compute_type(self.inputs)
        geometry = finalized(
            "CONVOLUTION",
            COMP_TYPE=compute,
            CONV_MODE=raw.CUDNN_CROSS_CORRELATION,
            SPATIAL_DIMS=len(before),
            PRE_PADDINGS=before,
            POST_PADDINGS=after,
            FILTER_STRIDES=self._problem.stride,
            DILATIONS=self._problem.dilation,
        )
        scale = c_double if compute == raw.CUDNN_DATA_DOUBLE else c_float
        operands = {role: tensors[name] for name, role in _OPERANDS[self._direction].items()}
        kind = f"OPERATION_CONVOLUTION_{self._direction.upper()}"
        return finalized(kind, **operands, CONV_DESC=geometry, ALPHA=scale(1), BETA=scale(0))

    def __repr__(self) -> str:
        return f"<Convolution {self._direction} of {self.inputs[0].shape} and {self.inputs[1].shape}>"
