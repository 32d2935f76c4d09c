"""pycudnn.jax with its kernels. lax on the CPU gives the expected values."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import pycudnn.jax
from pycudnn._gpu import native
from tests.support import jax_calls as calls
from tests.support.jax_calls import layer

pytestmark = pytest.mark.gpu

DEPTHWISE = layer((4, 12, 12, 16), (3, 3, 1, 16))
LAYERS = {
    "depthwise": DEPTHWISE,
    "strided": layer((4, 12, 11, 16), (3, 3, 1, 16), stride=2, dtype="bfloat16"),
    "large filter": layer((2, 14, 14, 32), (7, 7, 1, 32), dtype="float16"),
    "dilated": layer((4, 12, 12, 8), (3, 3, 1, 16), rhs_dilation=(2, 2)),
    "transposed": layer((4, 6, 6, 16), (4, 4, 1, 16), padding=((2, 2), (2, 2)), lhs_dilation=(2, 2)),
    "narrow groups": layer((4, 12, 12, 48), (3, 3, 24, 48), dtype="bfloat16"),
    "strided groups": layer((4, 12, 12, 48), (3, 3, 24, 48), stride=2, dtype="bfloat16"),
}


@pytest.fixture(autouse=True)
def _needs_jax_for_cuda(gpu):
    if jax.default_backend() != "gpu" or native.is_turned_off():
        pytest.skip("needs JAX for CUDA, and the C library")


@pytest.mark.quick_when(name=("strided", "narrow groups"))
@pytest.mark.parametrize("name", LAYERS)
def test_our_kernels_run_all_three_passes(name):
    """One call makes both gradients of a depthwise layer that is not transposed."""
    assert calls.check_case(LAYERS[name]) == (3 if "groups" in name or name == "transposed" else 2)


@pytest.mark.parametrize("kept", [1, 2])
@pytest.mark.parametrize("name", ["depthwise", "strided"])
def test_our_kernels_make_one_gradient_alone(name, kept):
    def gradient(convolve, *operands):
        return calls.three_passes(LAYERS[name].of(convolve), *operands)[kept]

    assert calls.assert_like_lax(gradient, *LAYERS[name].operands()) == 1


@pytest.mark.seeds(16)
def test_random_calls_equal_lax_in_values_and_gradients(seed):
    calls.check_case(calls.random_case(seed, ("float32", "bfloat16", "float16")))


@pytest.mark.parametrize("name", ["depthwise", "transposed"])
def test_second_derivatives_and_tangents(name):
    assert calls.check_case(LAYERS[name], calls.two_orders) >= 6


def test_a_dense_layer_is_left_to_xla():
    assert calls.check_case(layer((2, 12, 12, 128), (3, 3, 128, 128), dtype="bfloat16")) == 0


@pytest.mark.quick_when(dtype="bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_pointwise_layer_calls_no_convolution(dtype):
    case = layer((2, 8, 8, 96), (1, 1, 96, 64), dtype=dtype)
    calls.check_case(case)
    passes = jax.jit(partial(calls.three_passes, case.of(pycudnn.jax.conv_general_dilated)))
    assert "__cudnn$conv" not in passes.lower(*case.operands()).compile().as_text()


def test_float32_is_never_rounded_to_tf32():
    x, w, *_ = DEPTHWISE.operands()
    x = x * np.float32(1 + 2**-14)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = DEPTHWISE.of(jax.lax.conv_general_dilated)(x, w)
    np.testing.assert_array_equal(DEPTHWISE.of(pycudnn.jax.conv_general_dilated)(x, w, precision="highest"), expected)


def test_per_sample_gradients():
    def gradients(convolve, x, w, dy, *_):
        return jax.vmap(partial(calls.three_passes, DEPTHWISE.of(convolve)), (0, None, 0))(x[:, None], w, dy[:, None])

    assert calls.assert_like_lax(gradients, *DEPTHWISE.operands()) >= 2


def test_shard_map():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ["batch"]), jax.P("batch")
    conv = jax.shard_map(
        DEPTHWISE.of(pycudnn.jax.conv_general_dilated), mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows
    )
    passes, operands = jax.jit(partial(calls.three_passes, conv)), DEPTHWISE.operands()
    assert passes.lower(*operands).as_text().count("@pycudnn_conv(") == 2
    calls.assert_same(passes(*operands), calls.three_passes(DEPTHWISE.of(jax.lax.conv_general_dilated), *operands))


def _chain(convolve, x, w):
    for _ in range(8):
        x = jax.numpy.clip(DEPTHWISE.of(convolve)(x, w), -1, 1)
    return x


@pytest.mark.quick
def test_calls_run_inside_a_command_buffer_at_changing_addresses(tmp_path):
    x, w, *_ = DEPTHWISE.operands()
    lowered = jax.jit(partial(_chain, pycudnn.jax.conv_general_dilated)).lower(x, w)
    ours = lowered.compile({"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1})
    theirs = jax.jit(partial(_chain, jax.lax.conv_general_dilated))
    inputs = [jax.numpy.asarray(np.roll(x, shift)) for shift in range(20)]
    with ThreadPoolExecutor(4) as pool:
        calls.assert_same(list(pool.map(lambda x: ours(x, w), inputs * 2)), [theirs(x, w) for x in inputs * 2])
    thunks = [path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt")]
    assert any("CommandBuffer" in each for each in thunks), thunks


def test_calls_run_inside_a_loop_and_outlive_the_caches():
    def loop(convolve, x, w):
        return jax.lax.scan(lambda x, _: (_chain(convolve, x, w), None), x, length=3)[0]

    x, w, *_ = DEPTHWISE.operands()
    ours = jax.jit(partial(loop, pycudnn.jax.conv_general_dilated)).lower(x, w).compile()
    pycudnn.clear_caches()
    calls.assert_same(ours(x, w), loop(jax.lax.conv_general_dilated, x, w))


def test_an_executable_from_the_persistent_cache_runs_in_another_process(tmp_path):
    script = "from tests.jax.test_kernels import *; assert calls.check_case(DEPTHWISE) == 2"
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    listings = []
    for _ in range(2):
        subprocess.run(
            [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=os.environ | cache, check=True
        )
        listings.append(sorted(tmp_path.glob("*-cache")))
    assert listings[0] == listings[1] != []
