"""The kernels that read crops and channel slices in place."""

import numpy as np
import pytest

from pycudnn import Options, Problem, View, conv_backward
from pycudnn._conv.families.depthwise import space, tiled
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower
from pycudnn._core.operands import Strided
from pycudnn._core.slices import Slice
from pycudnn._core.strides import packed_strides
from pycudnn._engine.search import choose
from pycudnn._gpu.device import described_h100
from pycudnn._gpu.launch.in_place import reading_in_place
from pycudnn.problem import LAYOUTS
from tests.support.checks import check_random_banding, check_random_tiling
from tests.support.harness import oracle_for
from tests.support.host_device import host_device
from tests.support.slices import check_bias_gradient_in_place, check_in_place


@pytest.mark.parametrize(
    ("shape", "strides", "channels_last", "run", "alignment", "is_dense"),
    [
        ((2, 4, 7, 7), (392, 49, 7, 1), False, 196, 16, True),
        ((2, 4, 7, 7), (256, 64, 8, 1), False, 7, 16, True),
        ((2, 4, 7, 7), (324, 81, 9, 1), False, 7, 2, True),
        ((2, 4, 7, 7), (0, 1, -84, 12), True, 4, 8, True),
        ((1, 4, 1, 8), (3, 16, -7, 1), False, 8, 16, True),
        ((2, 3, 7, 7), (392, 1, 56, 8), True, 3, 16, False),
        ((2, 4, 7, 7), (196, 1, 28, 4), False, 1, 2, False),
    ],
)
def test_a_slice_knows_its_runs(shape, strides, channels_last, run, alignment, is_dense):
    described = Slice.of(Strided(shape, strides, "float16"), channels_last)
    assert (described.run, described.alignment, described.is_dense) == (run, alignment, is_dense)


def _on_slices(check, seed, with_epilogue):
    check(seed, host_device(), with_epilogue=with_epilogue, on_slices=True)


@pytest.mark.seeds(24)
def test_any_tiling_gives_the_same_bits_for_slices(sanitized, seed):
    sanitized(_on_slices, check_random_tiling, seed, False)


@pytest.mark.seeds(6)
def test_any_banding_gives_the_same_bits_for_slices(sanitized, seed):
    sanitized(_on_slices, check_random_banding, seed, False)


@pytest.mark.parametrize("check", [check_random_tiling, check_random_banding])
@pytest.mark.parametrize("seed", [7, 9])
def test_a_residual_may_be_a_slice(sanitized, check, seed):
    sanitized(_on_slices, check, seed, True)


def _bias_gradient(seed):
    check_bias_gradient_in_place(seed, host_device())


@pytest.mark.seeds(8)
def test_the_bias_gradient_gives_the_same_bits_for_a_slice(sanitized, seed):
    sanitized(_bias_gradient, seed)


def _bias_gradient_of_short_rows():
    problem = Problem((2, 3, 4, 6), (3, 3, 1, 1), dtype="float16", direction="backward", need=(False, False, True))
    choice = choose(Convolution(problem), Options(), host_device(), None)
    forms = {"dy": Strided(problem.y_shape, (96, 32, 8, 1), problem.dtype)}
    check_in_place(choice.program, choice.name, oracle_for(problem, 0), forms, host_device(), None)


def test_a_vector_of_the_bias_gradient_may_span_rows(sanitized):
    sanitized(_bias_gradient_of_short_rows)


def _slice_of_a_tiling_that_fills_shared_memory():
    problem = Problem((3, 6, 70, 70), (6, 1, 3, 3), dtype="float16", layout="channels_last", padding=1, groups=6)
    task, device = lower(problem), host_device()
    tiling = space.tiling_of(space.size_class(task), [2, False, 7, 7, (1, 10, 10), 6, 100, 3])
    program = tiled.build(task, tiling, device, partitions=1)
    forms = {"x": Strided(problem.x_shape, packed_strides((3, 12, 70, 70), True), problem.dtype)}
    assert reading_in_place(program, Convolution(problem).slices(forms))[1] == {"x"}
    check_in_place(program, f"depthwise:{tiling.name}", oracle_for(problem, 0), forms, device, None)


def test_a_sliced_kernel_takes_fewer_stages_if_its_gaps_need_the_room(sanitized):
    sanitized(_slice_of_a_tiling_that_fills_shared_memory)


def _images_far_apart(file, taps, sign):
    """In a sparse file, only the pages that are touched take room."""
    host_device()
    shape, stride, rng = (2, 2, 16, 16), 2**32 + 8, np.random.default_rng(0)
    memory = np.memmap(file, np.float16, "w+", shape=stride + 512)
    x = np.lib.stride_tricks.as_strided(memory, shape, (2 * stride, 512, 32, 2))[::sign]
    x[...], w = rng.integers(-1, 2, shape), rng.integers(-1, 2, (2, 1, taps, taps)).astype(np.float16)
    results = [np.empty(each, np.float16) for each in (shape, w.shape, 2)]
    x_view, w_view, *out = (
        View(each.ctypes.data, each.shape, each.dtype, [step // 2 for step in each.strides])
        for each in (x, w, *results)
    )
    geometry = {"padding": taps // 2, "groups": 2}
    conv_backward(x_view, x_view, w_view, (True, True, True), out=out, options=Options(copy="error"), **geometry)
    assert all(map(np.array_equal, results, conv_backward(x, x, w, (True, True, True), **geometry)))


@pytest.mark.parametrize(("taps", "sign"), [(7, 1), (3, -1)])
def test_images_may_lie_more_than_2_to_the_32_elements_apart(sanitized, tmp_path, taps, sign):
    sanitized(_images_far_apart, tmp_path / "images", taps, sign)


def read_in_place(problem, strides):
    """The names of the inputs that are, in NVRTC's build for an H100."""
    operation = Convolution(problem)
    program = choose(operation, Options(algorithm="depthwise"), described_h100(), None).program
    forms = dict.fromkeys(("x", "dy"), Strided(problem.x_shape, strides, problem.dtype))
    return reading_in_place(program, operation.slices(forms))[1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("taps", [3, 7])
def test_sliced_kernels_compile_without_spills_unless_rows_lie_too_far_apart(taps, layout):
    layer = {"dtype": "bfloat16", "layout": layout, "direction": "backward", "padding": "same", "groups": 64}
    problem = Problem((32, 64, 24, 24), (64, 1, taps, taps), **layer)
    image, channel, row, column = packed_strides((32, 128, 26, 32), layout == "channels_last")
    assert read_in_place(problem, (image, channel, row, column)) == {"x", "dy"}
    assert read_in_place(problem, (image, channel, 2**31, column)) == set()
