"""Convolutions with the faults that the stride suite exists to catch, one each."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pycudnn import cudnn, reference


def fixes_strides_in_place(x, w, **geometry):
    """Rewrites the strides of the caller's torch tensors, as PyTorch once did."""
    w.as_strided_(w.shape, cudnn.fix_size_one_dim_stride(w.shape, w.stride(), channels_last=True))
    return x.new_tensor(reference.conv(x.cpu().numpy(), w.cpu().numpy(), **geometry))


def ignores_strides(x, w, **geometry):
    if min(x.strides) > 0:  # Otherwise it would read outside the buffer.
        x = as_strided(x, strides=np.empty(x.shape, x.dtype).strides)
    return reference.conv(x, w, **geometry)


def drops_the_offset(x, w, **geometry):
    past_alignment = x.ctypes.data % 16 // x.itemsize
    aligned = as_strided(x, (past_alignment + 1,), (-x.itemsize,))[-1:]
    return reference.conv(as_strided(aligned, x.shape, x.strides), w, **geometry)


def writes_past_the_end(x, w, out=None, **geometry):
    y = reference.conv(x, w, **geometry)
    if out is not None:
        out[...] = y
        as_strided(out[-1:, -1:, -1:, -1:], (2,), (out.itemsize,))[1] = 0
    return y


def uses_its_input_as_scratch(x, w, **geometry):
    y = reference.conv(x, w, **geometry)
    x[0, 0, 0, 0] += 1
    return y


_layouts = {}


def caches_by_shape_alone(x, w, **geometry):
    if not x.flags.c_contiguous and not x.transpose(0, 2, 3, 1).flags.c_contiguous:
        x = np.ascontiguousarray(x)
    return reference.conv(as_strided(x, strides=_layouts.setdefault(x.shape, x.strides)), w, **geometry)


def takes_only_contiguous_arrays(x, w, **geometry):
    if not x.flags.c_contiguous:
        raise ValueError("x must be contiguous")
    return reference.conv(x, w, **geometry)


_alignments = {}


def remembers_alignment_by_shape(x, w, *, refuse, **geometry):
    """Its plan for an aligned x is no good for a misaligned one."""
    aligned = x.ctypes.data % 16 == 0
    if _alignments.setdefault((x.shape, refuse), aligned) and not aligned:
        if refuse:
            raise ValueError("the plan needs an aligned x")
        return drops_the_offset(x, w, **geometry)
    return reference.conv(x, w, **geometry)


reuses_an_aligned_plan = partial(remembers_alignment_by_shape, refuse=False)
refuses_after_an_aligned_call = partial(remembers_alignment_by_shape, refuse=True)

_gapped_strides = {}


def confuses_arrays_with_gaps(x, w, **geometry):
    """Its key says whether x has gaps, but not where. It takes the smaller strides, to stay inside the buffer."""
    if min(x.strides) > 0 and not x.flags.c_contiguous and not x.transpose(0, 2, 3, 1).flags.c_contiguous:
        x = as_strided(x, strides=np.minimum(_gapped_strides.setdefault(x.shape, x.strides), x.strides))
    return reference.conv(x, w, **geometry)


def writes_out_and_then_raises(x, w, out=None, **geometry):
    if out is not None:
        out[...] = 0
        raise ValueError("out is not supported")
    return reference.conv(x, w, **geometry)


def takes_the_residual_for_contiguous(x, w, residual, **geometry):
    return reference.conv(x, w, residual=residual.ravel("K").reshape(residual.shape), **geometry)
