"""Builds the variants of the specialised kernels that read slices in place. Each keeps its tiling, and so its bits."""

from dataclasses import replace
from struct import pack

from pycudnn._conv.families.compiling import without_spills
from pycudnn._conv.families.depthwise import space
from pycudnn._conv.families.depthwise.banding import Banding, Planes
from pycudnn._conv.families.depthwise.launch import SliceKernel
from pycudnn._conv.families.depthwise.tiling import Tiling
from pycudnn._conv.task import Task
from pycudnn._core.slices import Slice
from pycudnn._core.strides import Shape, byte_span
from pycudnn._gpu.device import Device
from pycudnn.errors import NotSupportedError

# The tiled kernel has 32 bits for a stride within an image, and the banded one for an offset within a box.
_MOST_OFFSET = 2**30


def tiled(tiling: Tiling, bias: bool, device: Device, window: Slice | None, given: Slice | None) -> SliceKernel:
    task = tiling.thread.task
    # Shared memory mirrors the tensors' alignment, so threads must make do with narrower accesses where that is less.
    task = replace(task, alignment=min(task.alignment, *(each.alignment for each in (window, given) if each)))
    sliced = space.tiling_of(task, tiling.parameters)
    sliced = replace(sliced, window_strides=_box_strides(window, task), given_strides=_box_strides(given, task))
    # Gaps can take room in shared memory too. Fewer stages change no bits.
    while sliced.stages > 1 and sliced.shared_bytes > device.limits.shared_bytes_per_block:
        sliced = replace(sliced, stages=sliced.stages - 1)
    if sliced.shared_bytes > device.limits.shared_bytes_per_block:
        raise NotSupportedError(f"its boxes would take {sliced.shared_bytes} bytes of shared memory")
    return SliceKernel(without_spills(sliced, bias, device), sliced.shared_bytes, _fields(window) + _fields(given))


def _box_strides(tensor: Slice | None, task: Task) -> Shape:
    """Returns the strides of channel, depth, row and column, as they are compiled in."""
    if tensor is None:
        return ()
    _, channel, *spatial = tensor.strides
    follows_length = len(spatial) == 1 and not task.channels_last
    strides = 0 if follows_length else channel, *[0] * (3 - len(spatial)), *spatial
    _require_near(max(map(abs, strides)))
    return strides


def _fields(tensor: Slice | None) -> bytes:
    """Returns the fields of box.cuh's Slice."""
    fields = (*tensor.strides[:2], *byte_span(tensor.shape, tensor.strides, 1)) if tensor else (0, 0, 0, 0)
    return pack("4q", *fields)


def banded(banding: Banding, bias: bool, device: Device, window: Slice | None, given: Slice | None) -> SliceKernel:
    sliced = replace(
        banding,
        window_strides=_plane_strides(window, banding.window, banding.images),
        given_strides=_plane_strides(given, banding.tile, banding.images),
    )
    return SliceKernel(without_spills(sliced, bias, device), sliced.shared_bytes)


def _plane_strides(tensor: Slice | None, planes: Planes, images: int) -> Shape:
    """Returns the strides of image, channel, depth, row and column."""
    if tensor is None:
        return ()
    # Narrower accesses would need more registers than the banding has.
    if tensor.alignment < (access_bytes := planes.vector * tensor.itemsize):
        raise NotSupportedError(f"it is aligned to {tensor.alignment} bytes, and the kernel reads {access_bytes}")
    lowest, past = byte_span((images, *tensor.shape[1:]), tensor.strides, 1)
    _require_near(past - lowest)
    image, channel, *spatial = tensor.strides
    return image, channel, *[0] * (3 - len(spatial)), *spatial


def _require_near(distance: int) -> None:
    if distance >= _MOST_OFFSET:
        raise NotSupportedError("its elements lie too far apart")
