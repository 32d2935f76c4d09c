"""A compiler that our tests have not run on, and that miscompiles some kernels. For the host and a GPU."""

import hashlib
import uuid
from contextlib import contextmanager
from copy import copy
from functools import cache
from unittest import mock

import numpy as np
import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn._engine.search import new_kernels
from pycudnn._gpu.source import Source
from tests.support import causal
from tests.support.oracle import decode, encode

LAYER = Problem((2, 8, 6, 8), (8, 1, 3, 3), dtype="bfloat16", padding=1, groups=8)
SPECIALISED = Options(algorithm="depthwise", specialize="now")
# Each fault has the text that marks its victims, and a macro that it changes.
RELU = "ACTIVATION identity", "ACTIVATION relu"
IN_ANY_SIZE, IN_TWINS = ("ANY_SIZE 1", *RELU), ("SLICES 1", *RELU)
IN_COPIES, IN_CAUSAL = ("copy.cu", "FROM BFloat16", "FROM Half"), ("causal_", "SILU 1", "SILU 0")


@cache
def _loaded(device, source):
    return type(device)._load(device, source)


@contextmanager
def new_compiler(device, fault=None, needs_verdicts=True):
    """Yields a list that gets the names of the kernels in each program that is verified."""
    release, verified, fault_in = uuid.uuid4(), [], new_kernels._fault_in

    def load(source):
        if fault and fault[0] in source.text:
            source = Source(source.name, source.text.replace(*fault[1:]))
        kernel = copy(_loaded(device, source))
        kernel.verdict_key = hashlib.sha256(f"{release}{source}".encode()).hexdigest() if needs_verdicts else None
        return kernel

    def listing(program, *arguments):
        verified.append(sorted(each.name for each in program.kernels))
        return fault_in(program, *arguments)

    pycudnn.clear_caches()
    with mock.patch.object(device, "_load", load), mock.patch.object(new_kernels, "_fault_in", listing):
        try:
            yield verified
        finally:
            pycudnn.clear_caches()


def assert_convolves_rightly(memory, options=None, width=8, step=1):
    """x takes every `step`th element from rows of this width."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (2, 8, 6, width)), rng.integers(-2, 3, LAYER.w_shape)
    uploads = [memory.upload(encode(each, "bfloat16").view(np.uint8)) for each in (x, w, np.zeros(LAYER.y_shape))]
    forms = (LAYER.x_shape, (48 * width, 6 * width, width, step)), (LAYER.w_shape, None), (LAYER.y_shape, None)
    views = [
        pycudnn.View(at, shape, "bfloat16", strides) for (at, _), (shape, strides) in zip(uploads, forms, strict=True)
    ]
    pycudnn.conv(*views[:2], out=views[2], padding=1, groups=8, options=options)
    y = decode(memory.download(uploads[2][1]).view(encode(w, "bfloat16").dtype)).reshape(LAYER.y_shape)
    assert (y == pycudnn.reference.conv(x[..., : 8 * step : step], w, padding=1, groups=8)).all()


def check_a_binary_is_verified_once(device, memory):
    with new_compiler(device) as verified:
        for _ in range(2):
            assert_convolves_rightly(memory, SPECIALISED)
            pycudnn.clear_caches()  # Only the disk is left, as for a new process.
    assert verified == [["depthwise_tiled"]]


def check_a_binary_that_failed_is_never_used(device, memory):
    with new_compiler(device, IN_ANY_SIZE) as verified:
        for _ in range(2):
            assert_convolves_rightly(memory, Options(algorithm="depthwise", specialize="never"))
            pycudnn.clear_caches()
        assert len(verified) == 2
        pinned = Options(algorithm="depthwise:any_size")
        assert [each.status for each in pycudnn.search(LAYER, pinned, device=0)] == ["wrong"]
        with pytest.raises(pycudnn.NotSupportedError, match="checked elements of y are wrong"):
            Plan(LAYER, pinned, device=0)
        assert len(verified) == 2


def check_a_search_has_no_winner_that_fails(device, memory):
    with new_compiler(device, IN_ANY_SIZE):
        results = pycudnn.search(LAYER, Options(algorithm="depthwise", specialize="never"), device=0)
    assert [(each.name, each.status) for each in results] == [
        ("depthwise:general", "ok"),
        ("depthwise:any_size", "wrong"),
    ]


def check_a_slice_is_read_in_place_only_by_a_kernel_that_passed(device, memory):
    strict = Options(algorithm="depthwise", copy="error")
    with new_compiler(device) as verified:
        assert_convolves_rightly(memory, strict, width=16)
    assert verified == [["depthwise_tiled"], ["copy"], ["depthwise_tiled"]]
    with new_compiler(device, IN_TWINS):
        assert_convolves_rightly(memory, SPECIALISED, width=16)
        with pytest.raises(pycudnn.ArgumentError, match="a copy is needed"):
            assert_convolves_rightly(memory, strict, width=16)


def check_a_wrong_copy_is_an_error(device, memory):
    with new_compiler(device, IN_COPIES), pytest.raises(pycudnn.NotSupportedError, match="x needs a copy of shape"):
        assert_convolves_rightly(memory, SPECIALISED, width=16, step=2)


def check_a_large_batch_is_verified_on_a_small_one(device, memory):
    requests = []

    def allocator(nbytes, index, stream):
        requests.append(nbytes)
        with device.current():
            blocks.append(device.memory.allocate(nbytes, stream))
        return blocks[-1].ptr

    problem, blocks = Problem((4096, 8, 6, 8), LAYER.w_shape, dtype="bfloat16", padding=1, groups=8), []
    with new_compiler(device) as verified, mock.patch("pycudnn._conv.operation.MINIATURE_BYTES", 1 << 18):
        Plan(problem, Options(algorithm="depthwise:any_size", allocator=allocator), device=0)
    assert verified == [["depthwise_tiled"]]
    assert 0 < max(requests) <= 1 << 18


def _causal_call(memory, **keywords):
    case = causal.Case(1, memory)
    x, weight, y = (case.random(shape) for shape in ((2, 8, 20), (8, 4), (2, 8, 20)))
    pycudnn.causal_conv1d(x.view, weight.view, activation="silu", out=y.view, **keywords)


def check_a_wrong_causal_kernel_is_an_error(device, memory):
    with new_compiler(device, IN_CAUSAL), pytest.raises(pycudnn.NotSupportedError, match="elements of out are wrong"):
        _causal_call(memory)


def check_verify_reaches_the_causal_kernels(device, memory):
    with new_compiler(device, IN_CAUSAL, needs_verdicts=False) as verified:
        _causal_call(memory)
        assert verified == []
        with pytest.raises(pycudnn.NotSupportedError, match="elements of out are wrong"):
            _causal_call(memory, options=Options(verify=True))


CHECKS = (
    check_a_binary_is_verified_once,
    check_a_binary_that_failed_is_never_used,
    check_a_search_has_no_winner_that_fails,
    check_a_slice_is_read_in_place_only_by_a_kernel_that_passed,
    check_a_wrong_copy_is_an_error,
    check_a_large_batch_is_verified_on_a_small_one,
    check_a_wrong_causal_kernel_is_an_error,
    check_verify_reaches_the_causal_kernels,
)
