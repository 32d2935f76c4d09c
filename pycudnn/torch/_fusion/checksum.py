"""Tells whether tensors have changed, from their bytes alone."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.strides import byte_span
from pycudnn._gpu.gpu import gpu
from pycudnn._gpu.launch.checksum import checksum, pieces_of
from pycudnn._gpu.launch.replay import Replay
from pycudnn.torch._override import Tensor


class Checksum:
    """It holds the tensors' addresses, and does not keep them alive. Making or comparing one waits for their GPUs."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        ranges, self._elsewhere = defaultdict(list), []
        for at, tensor in enumerate(tensors):
            if tensor.numel() and tensor.is_cuda:
                ranges[tensor.device].append(_addresses(tensor))
            elif tensor.numel() and not tensor.is_meta:
                self._elsewhere.append(at)
        self._pieces = [torch.tensor(pieces_of(each), device=device) for device, each in ranges.items()]
        self._hashes = self._hashes_of(tensors)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        """Takes tensors that lie where the first ones did."""
        return self._hashes_of(tensors) == self._hashes

    def _hashes_of(self, tensors: Sequence[Tensor]) -> list[bytes]:
        return [*map(_hashes_on_gpu, self._pieces), *(_hash_on_host(tensors[at]) for at in self._elsewhere)]


def _hashes_on_gpu(pieces: Tensor) -> bytes:
    hashes, stream = pieces.new_empty(len(pieces)), private.current_stream(pieces.get_device())
    device = gpu(pieces.get_device(), stream)
    with device.current():
        replay = Replay(checksum(len(pieces), device), ("pieces", "hashes"), device, plain=True)
        replay((pieces.data_ptr(), hashes.data_ptr()), 0, stream, alpha=1.0, beta=0.0, capturing=False)
        return device.read(hashes.data_ptr(), hashes.nbytes, stream).tobytes()


def _addresses(tensor: Tensor) -> range:
    start = private.storage_address(tensor) + tensor.storage_offset() * tensor.itemsize
    _, nbytes = byte_span(tensor.shape, tensor.stride(), tensor.itemsize)
    return range(start, start + nbytes)


def _hash_on_host(tensor: Tensor) -> bytes:
    """Hashes a copy, since `numpy()` counts as a write."""
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    packed.view(tensor.shape).copy_(tensor.detach())
    return hashlib.sha256(packed.view(torch.uint8).numpy()).digest()
