"""`Reduction` and `Statistics` combine a tensor's elements along some of its axes."""

from collections.abc import Mapping

from pycudnn._core import checks
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor, finalized
from pycudnn.cudnn._operations.operation import Operation, broadcast_to, compute_type, per_channel
from pycudnn.cudnn._tensor import Tensor
from pycudnn.errors import ArgumentError

# The graph API refuses the other members of cudnnReduceTensorOp_t.
MODES = ("add", "mul", "min", "max", "amax")


class Reduction(Operation):
    """Combines x along the axes on which the result has size 1. "amax" is the largest magnitude."""

    def __init__(self, mode: str, x: Tensor, result: Tensor) -> None:
        self._mode = checks.choice("mode", mode, MODES)
        super().__init__({"x": x}, {"result": result})
        if not broadcast_to(x.shape, [x.shape, result.shape]):
            raise ArgumentError(f"result.shape={result.shape} must be x.shape={x.shape}, with 1 on the reduced axes")

    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        operator = getattr(raw, f"CUDNN_REDUCE_TENSOR_{self._mode.upper()}")
        reduction = finalized("REDUCTION", OPERATOR=operator, COMP_TYPE=compute_type(self._named.values()))
        return finalized("OPERATION_REDUCTION", DESC=reduction, XDESC=tensors["x"], YDESC=tensors["result"])

    def __repr__(self) -> str:
        return f"<Reduction {self._mode} to {self.result.shape}>"


class Statistics(Operation):
    """Sums x and its squares for each channel, from which a batch norm's statistics follow."""

    def __init__(self, x: Tensor, sum: Tensor, square_sum: Tensor) -> None:
        super().__init__({"x": x}, {"sum": sum, "square_sum": square_sum})
        self._require_shape(per_channel(x.shape), "sum", "square_sum")

    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        return finalized(
            "OPERATION_GEN_STATS",
            MODE=raw.CUDNN_GENSTATS_SUM_SQSUM,
            MATH_PREC=compute_type(self._named.values()),
            XDESC=tensors["x"],
            SUMDESC=tensors["sum"],
            SQSUMDESC=tensors["square_sum"],
        )

    def __repr__(self) -> str:
        return f"<Statistics of {self.inputs[0].shape}>"
