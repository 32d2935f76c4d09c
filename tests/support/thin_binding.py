"""Plays a framework that convolves with our descriptors. Like one in C++, it passes its own stride arrays."""

import pycudnn
from pycudnn import cudnn
from pycudnn._core.strides import is_channels_last
from pycudnn.cudnn import raw


class _OwnStrides(list):
    """Writing to it changes the tensor, as writing through `tensor.strides().data()` does."""

    def __init__(self, tensor):
        super().__init__(tensor.stride())
        self._tensor = tensor

    def __setitem__(self, axis, stride):
        super().__setitem__(axis, stride)
        self._tensor.as_strided_(self._tensor.shape, list(self))


def fixed_descriptor(shape, strides, channels_last):
    return cudnn.TensorDescriptor(shape, strides, "float32", channels_last).strides


def graph_descriptor(shape, strides, channels_last):
    descriptor = cudnn.Tensor(shape, strides, "float32", channels_last, alignment=4)._describe(1)
    return descriptor.get(raw.CUDNN_ATTR_TENSOR_STRIDES)


def conv(describe, x, w, **geometry):
    """Reads torch tensors by the strides that cuDNN was given, and does the sums on the host."""
    channels_last = is_channels_last(x.shape, x.stride())

    def as_described(tensor):
        if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            tensor = tensor.contiguous()
        return tensor.as_strided(tensor.shape, describe(tuple(tensor.shape), _OwnStrides(tensor), channels_last))

    return pycudnn.conv(as_described(x).cpu(), as_described(w).cpu(), **geometry)
