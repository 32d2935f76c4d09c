"""Rewritten tasks, and running out of memory, on the host."""

import logging
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import pycudnn
from pycudnn import Options, Problem, View
from pycudnn._conv import families
from pycudnn._conv.families import depthwise, grouped
from pycudnn._conv.families.cudnn import fixed
from pycudnn._conv.rewrites import large, patches, reshaped
from pycudnn._conv.task import TRANSPOSED_NAMES, lower
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.family import FAMILIES
from pycudnn._gpu.launch.program import Program
from pycudnn.problem import LAYOUTS, PASSES
from tests.support.grouped import without_grouped_kernels
from tests.support.harness import check_program, oracle_for
from tests.support.host_device import host_device
from tests.support.problems import patchify_problem, random_problem


def _check(rewrite, propose, problem, seed, non_finite=()):
    with mock.patch.multiple(reshaped, _CUDNN_LIMIT_BYTES=0, _SLICE_BYTES=1):
        candidate = next(rewrite(propose, lower(problem), host_device()))
    program = candidate.build().bound(**TRANSPOSED_NAMES if problem.transposed else {})
    check_program(program, candidate.name, oracle_for(problem, seed, non_finite), host_device())
    return candidate.name


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("direction", PASSES)
def test_batch_slices(sanitized, direction, accumulate):
    problem = Problem(
        (3, 3, 7, 5), (3, 1, 3, 2), dtype="float16", direction=direction, groups=3, bias=True, accumulate=accumulate
    )
    assert sanitized(_check, reshaped.in_batch_slices, depthwise.propose_general, problem, 1).endswith(",batch=1")


@pytest.mark.parametrize("direction", PASSES)
def test_batch_slices_of_the_grouped_kernels(sanitized, direction):
    problem = Problem((3, 3, 7, 5), (9, 3, 3, 2), dtype="float16", direction=direction, bias=True, accumulate=True)
    assert sanitized(_check, reshaped.in_batch_slices, grouped.propose, problem, 1).endswith(",batch=1")


def _check_slabs(seed):
    problem = random_problem(seed, depthwise=False, dtype=("float32", "bfloat16")[seed // 6 % 2])
    rows = 12 * problem.w_shape[2] * max(problem.dilation[0], problem.stride[0]) + 60 + seed % 7
    problem = replace(problem, x_shape=(1, problem.x_shape[1], rows, *problem.x_shape[3:]))
    task = lower(problem)
    share = 1.2 if task.direction == "backward_filter" and task.dtype == "bfloat16" else 0.4
    with mock.patch.object(reshaped, "LARGE_BYTES", int(share * (task.x.nbytes + task.y.nbytes))):
        return _check(large.in_slabs, fixed.propose_loop, problem, seed)


@pytest.mark.seeds(12)
def test_slabs(sanitized, seed):
    assert re.search(r",slabs=\d+$", sanitized(_check_slabs, seed))


@pytest.mark.parametrize(("layout", "other"), [("contiguous", "channels_last"), ("channels_last", "contiguous")])
@pytest.mark.parametrize("direction", PASSES)
def test_the_other_layout(sanitized, direction, layout, other):
    problem = Problem((2, 3, 7, 5), (4, 3, 3, 2), dtype="float32", direction=direction, layout=layout, accumulate=True)
    assert sanitized(_check, reshaped.in_other_layout, fixed.propose_fixed, problem, 0).endswith(other)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "padding"),
    [
        ((2, 3, 12, 8), (5, 3, 6, 6), 2, 2),
        ((1, 3, 8, 12), (4, 3, 4, 4), 4, 0),
        ((2, 1, 3, 6, 6), (2, 1, 3, 4, 3), (1, 2, 3), (1, (0, 1), 3)),
        ((2, 4, 30), (3, 4, 10), 5, 5),
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_space_to_depth(sanitized, x_shape, w_shape, stride, padding, layout):
    problem = Problem(x_shape, w_shape, dtype="bfloat16", layout=layout, stride=stride, padding=padding, bias=True)
    assert sanitized(_check, reshaped.space_to_depth, fixed.propose_fixed, problem, 1).endswith(",space_to_depth")


@pytest.mark.seeds(18)
def test_patches(sanitized, seed):
    """cuBLASLt does not run on the host, so cuDNN's stand-in multiplies."""
    name = sanitized(_check, patches.as_pointwise, fixed.propose_fixed, patchify_problem(seed), seed // 6)
    assert name.endswith(",patches")


@pytest.mark.seeds(6)
def test_patches_keep_nan_and_inf_in_place(sanitized, seed):
    sanitized(_check, patches.as_pointwise, fixed.propose_fixed, patchify_problem(seed), 0, ("x", "dy"))


def test_space_to_depth_keeps_nan_and_inf_in_place(sanitized):
    problem = Problem((2, 3, 24, 16), (5, 3, 6, 6), dtype="bfloat16", stride=2, padding=2)
    sanitized(_check, reshaped.space_to_depth, fixed.propose_fixed, problem, 1, ("x",))


def _as_it_is(propose, task, device):
    return propose(task, device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "geometry",
    [
        {"padding": ((2, 0), (3, 1))},
        {"padding": ((0, 2), (4, 0)), "stride": 2},
        {"padding": ((0, 0), (1, 0)), "dilation": 3, "output_padding": 2, "transposed": True},
    ],
)
def test_asymmetric_padding_keeps_nan_and_inf_from_taps_that_never_meet_them(sanitized, geometry, layout):
    problem = Problem(
        (2, 12, 7, 6), (12, 12, 3, 3), dtype="float32", layout=layout, direction="backward_filter", **geometry
    )
    sanitized(_check, _as_it_is, fixed.propose_fixed, problem, 0, ("dy" if problem.transposed else "x",))


@without_grouped_kernels()
def test_huge_batches_are_sliced_and_stems_folded_unasked():
    def first(*shapes, **keywords):
        problem = Problem(*shapes, dtype="bfloat16", layout="channels_last", **keywords)
        return pycudnn.search(problem, device="described-h100")[0].name

    assert re.search(r",batch=\d+$", first((4096, 64, 128, 128), (64, 64, 3, 3)))
    assert first((32, 3, 200, 200), (48, 3, 6, 6), stride=2, padding=2).endswith(",space_to_depth")
    # The filter would need zeros, which spread a NaN.
    assert "space_to_depth" not in first((32, 3, 200, 200), (48, 3, 7, 7), stride=2, padding=3)
    # Too little is spared in a small batch.
    assert "space_to_depth" not in first((1, 3, 200, 200), (48, 3, 6, 6), stride=2, padding=2)


def _check_shortage():
    granted, arrays = [], [np.zeros((1, 1, 4), np.float32) for _ in range(3)]
    x, w, out = (
        View(array.ctypes.data, shape, "float32")
        for array, shape in zip(arrays, [(1, 1, 4), (1, 1, 1), (1, 1, 4)], strict=True)
    )

    def propose(task, device):
        return [Candidate(f"graph:{n}", lambda n=n: Program((), n)) for n in (4000, 1500, 200)]

    def call(available, **options):
        def allocator(nbytes, device, stream):
            if nbytes > available:
                raise MemoryError("the test's budget")
            granted.append(nbytes)
            return host_device().allocate(nbytes, stream)

        pycudnn.conv(x, w, out=out, options=Options(allocator=allocator, **options))

    host_device()
    with (
        mock.patch.object(families, "ORDER", [FAMILIES["graph"].offering(propose)]),
        mock.patch.object(logging.getLogger("pycudnn"), "warning") as warning,
    ):
        for available in (500, 2000, 5000):
            call(available)
        assert granted == [200, 1500, 4000]
        assert "less memory" in warning.call_args.args[0]
        warning.reset_mock()
        for available, options in ((100, {}), (2000, {"deterministic": True}), (2000, {"algorithm": "graph:4000"})):
            with pytest.raises(pycudnn.OutOfMemoryError, match="the test's budget"):
                call(available, **options)
        warning.assert_not_called()
    pycudnn.clear_caches()


def test_out_of_memory_is_reported_as_that_after_trying_algorithms_that_need_less(sanitized):
    sanitized(_check_shortage)
