"""`Plan.native` on the host device, with the C code under the sanitizers."""

import ctypes
import gc
from functools import cache

import numpy as np
import pytest

import pycudnn
from pycudnn import ArgumentError, Options, Plan, Problem, reference
from tests.support.host_driver import GREEN_CONTEXT, OTHER_DEVICES_CONTEXT, PLANS_CONTEXT, host_driver

GEOMETRY = {"padding": 1, "groups": 4}
# It takes w, and does not read it.
PROBLEM = Problem(
    (2, 4, 5, 6), (4, 1, 3, 3), dtype="float32", direction="backward", need=(False, True, True), **GEOMETRY
)


@cache
def _native():
    """It outlives its plan and the caches."""
    host_driver()
    native = Plan(PROBLEM, Options(algorithm="depthwise"), device=0).native
    pycudnn.clear_caches()
    gc.collect()
    return native


def _run(stream=None, **changes):
    native, rng = _native(), np.random.default_rng(0)
    x, dy = rng.integers(-3, 4, (2, *PROBLEM.x_shape)).astype(np.float32)
    dw, db, workspace = (np.full(shape, np.nan, np.float32) for shape in (PROBLEM.w_shape, 4, 1 << 16))
    arrays = {"dy": dy, "x": x, "dw": dw, "db": db, "workspace": workspace}
    addresses = {"w": None} | {name: array.ctypes.data for name, array in arrays.items()} | changes
    assert native.operands == ("dy", "x", "w", "dw", "db")
    operands = (ctypes.c_void_p * 5)(*(addresses[name] for name in native.operands))
    status = native.run(native.context, operands, addresses["workspace"], stream)
    assert np.isnan(dw).all() == bool(status)
    native.check(status)
    np.testing.assert_array_equal(dw, reference.conv_backward_filter(x, dy, dw.shape, **GEOMETRY))
    np.testing.assert_array_equal(db, reference.conv_backward_bias(dy))


def _pushes_of_a_run(stack, stream):
    driver = host_driver()
    driver.stack, driver.pushes = list(stack), 0
    _run(stream)
    assert driver.stack == stack
    return driver.pushes


@pytest.mark.parametrize(
    ("stack", "stream", "pushes"),
    [
        ([], 0, 1),
        ([PLANS_CONTEXT], 64, 0),
        ([OTHER_DEVICES_CONTEXT], 0, 1),
        ([GREEN_CONTEXT], 0, 0),
        ([GREEN_CONTEXT], 64, 1),
    ],
)
def test_it_computes_in_the_plans_context_and_restores_the_callers(sanitized, stack, stream, pushes):
    assert sanitized(_pushes_of_a_run, stack, stream) == pushes


def _run_with(name, address):
    _run(**{name: address})


@pytest.mark.parametrize(("name", "address"), [("dy", None), ("x", 4100), ("db", None), ("workspace", None)])
def test_a_null_or_misaligned_address_is_refused_before_anything_runs(sanitized, name, address):
    with pytest.raises(ArgumentError, match=f"the address of {name} is null, or not a multiple of 16"):
        sanitized(_run_with, name, address)
