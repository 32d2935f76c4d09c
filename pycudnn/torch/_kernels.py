"""`aten::convolution` and `aten::convolution_backward`, computed by pycudnn. None leaves a call to torch.

They run below autograd and autocast, on arguments that nobody has checked yet. Whatever pycudnn finds invalid is
left to torch too, so that the error is the one that the program expects.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from pycudnn._calls.binding import common_device
from pycudnn._calls.call import Call
from pycudnn._calls.dispatch import Signature, Site, invoke, signature
from pycudnn._calls.posing import Request, ResultLayouts, checked_problem, pose
from pycudnn._calls.preparing import CALLS, prepare
from pycudnn._dtypes import ITEMSIZE
from pycudnn.errors import ArgumentError, ArgumentTypeError, CaptureError, NotSupportedError, OutOfMemoryError
from pycudnn.problem import Problem
from pycudnn.torch._state import STATE, is_cudnn_enabled, options_from_flags

Tensor = Any

_log = logging.getLogger("pycudnn")
_DTYPES = frozenset(getattr(torch, name) for name in ITEMSIZE)


def convolution(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor | None:
    """`geometry` is stride, padding, dilation, transposed, output_padding and groups."""
    results = _run(_FORWARD, [x, w, bias, None], *geometry) if _takes(x, w, bias) else None
    STATE.counts["pycudnn" if results else "torch"] += 1
    return results[3] if results else None


def convolution_backward(dy: Tensor, x: Tensor, w: Tensor, _bias_sizes: Any, *rest: Any) -> tuple[Tensor, ...] | None:
    """`rest` is the geometry, and then which of (dx, dw, db) are needed."""
    results = _run(_BACKWARD, [dy, x, w, None, None, None], *rest) if _takes(x, w, dy) else None
    STATE.counts["pycudnn" if results else "torch"] += 1
    return tuple(results[3:]) if results else None


def _takes(x: Tensor, w: Tensor, third: Tensor | None) -> bool:
    dtype, whole = x.dtype, w._base
    return bool(
        dtype in _DTYPES
        and w.dtype is dtype
        and (third is None or third.dtype is dtype)
        # torch turns a complex convolution into real ones, on views of the parts.
        and (whole is None or not whole.is_complex())
        and is_cudnn_enabled()
    )


def _run(
    function: Signature,
    arrays: list[Any],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    need: Sequence[bool] = (),
) -> list[Any] | None:
    """torch's kernel would ignore options given to `enable`, so with those it stands in for no failure."""
    given = STATE.options
    key = given is None, (*stride,), (*padding,), (*dilation,), (*output_padding,), transposed, groups, (*need,)
    try:
        return invoke(function, key, arrays, 1.0, 0.0, None, given or options_from_flags())
    except _LeftToTorch:
        return None
    except (CaptureError, OutOfMemoryError) as error:
        if given is not None:
            raise
        _log.warning("torch computes this call, since %s", error)
        return None


class _LeftToTorch(Exception):
    pass


class _Refusal(Call):
    """Cached like any call, so that the reason is worked out once."""

    def __init__(self, reason: object) -> None:
        _log.info("torch computes calls like this one, since %s", reason)

    def run(self, *_: Any, **__: Any) -> None:
        raise _LeftToTorch


def _bind(key: Any, site: Site) -> Call:
    follows_flags, *per_axis, transposed, groups, need = key
    x, w = (site.arrays[site.names.index(name)] for name in ("x", "w"))
    if not x.numel():
        return _Refusal("the input is empty")
    # For torch, a list of one entry stands for every axis.
    stride, padding, dilation, output_padding = (each * (x.dim() - 2) if len(each) == 1 else each for each in per_axis)
    request = Request(
        "backward" if need else "forward", stride, padding, dilation, groups, transposed, output_padding, need
    )
    try:
        common_device(site.arguments)
        channels_last = _torch_gives_channels_last(x, w, checked_problem(request, site))
        binding = pose(request, site, ResultLayouts(channels_last, channels_last))
    except (ArgumentError, ArgumentTypeError) as error:
        return _Refusal(error)
    try:
        return prepare(binding, site)
    except NotSupportedError as error:
        if not follows_flags:
            raise
        return _Refusal(error)


def _torch_gives_channels_last(x: Tensor, w: Tensor, problem: Problem) -> bool:
    """The layout of y, dx and dw depends on the backend that torch would pick, and compiled code relies on it.

    So torch is asked, through the two functions that its fake tensors use.
    """
    padding = [before for before, _ in problem.padding]
    geometry = (problem.stride, padding, problem.dilation, problem.transposed, problem.output_padding, problem.groups)
    try:
        backend = torch._C._select_conv_backend(x, w, None, *geometry)
    except RuntimeError as error:
        raise ArgumentError(f"torch refuses it: {error}") from None
    if x.dim() == 3:
        # It computes a 1-D convolution as a 2-D one, of a contiguous input.
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    return bool(torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format)


_FORWARD = signature(("x", "w", "bias"), ("y",), _bind, CALLS, keyed=True)
_BACKWARD = signature(("dy", "x", "w"), ("dx", "dw", "db"), _bind, CALLS, keyed=True)
