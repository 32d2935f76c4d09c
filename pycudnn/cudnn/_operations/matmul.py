"""A `Matmul` is a batch of matrix products in a graph."""

from collections.abc import Mapping

from pycudnn.cudnn._backend import Descriptor, finalized
from pycudnn.cudnn._operations.operation import Operation, broadcast_to, compute_type
from pycudnn.cudnn._tensor import Tensor
from pycudnn.errors import ArgumentError


class Matmul(Operation):
    """Computes result = a @ b over the last two axes. The others are batches, and those of size 1 are broadcast."""

    def __init__(self, a: Tensor, b: Tensor, result: Tensor) -> None:
        super().__init__({"a": a, "b": b}, {"result": result})
        batches_agree = broadcast_to(result.shape[:-2], [a.shape[:-2], b.shape[:-2]])
        if not batches_agree or a.shape[-1] != b.shape[-2] or result.shape[-2:] != (a.shape[-2], b.shape[-1]):
            raise ArgumentError(f"a.shape={a.shape} and b.shape={b.shape} do not give result.shape={result.shape}")

    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        product = finalized("MATMUL", COMP_TYPE=compute_type(self.inputs))
        a, b, result = tensors.values()
        return finalized("OPERATION_MATMUL", ADESC=a, BDESC=b, CDESC=result, DESC=product)

    def __repr__(self) -> str:
        return f"<Matmul of {self.inputs[0].shape} and {self.inputs[1].shape}>"
