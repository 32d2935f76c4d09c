"""`Plan.native`, called as C would call it. On the host, the C code runs under the sanitizers."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import pycudnn
from pycudnn import ArgumentError, Options, Plan, Problem, reference
from pycudnn._conv.task import problem_operands
from pycudnn._gpu import native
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


DEPTHWISE = Problem((4, 16, 20, 20), (16, 1, 3, 3), dtype="float16", layout="channels_last", padding=1, groups=16)
DENSE = replace(DEPTHWISE, w_shape=(32, 16, 3, 3), groups=1, bias=True)
PLANS = {
    "depthwise": (replace(DEPTHWISE, direction="backward"), "depthwise"),
    "graph": (DENSE, "graph"),
    "fixed": (replace(DENSE, direction="backward_data"), "fixed"),
    "matmul": (replace(DENSE, w_shape=(32, 16, 1, 1), padding=0), "matmul"),
}


class Caller:
    """Holds a plan's operands, and what the plan itself makes of them."""

    def __init__(self, torch, name):
        problem, family = PLANS[name]
        self.plan, operands = Plan(problem, Options(algorithm=family)), problem_operands(problem)
        self.tensors = {
            name: torch.empty_strided(each.shape, each.strides, dtype=torch.float16, device="cuda").random_(-1, 2)
            for name, each in operands.items()
        }
        made = self.plan(*(self.tensors[name] for name in operands.inputs))
        self.expected = dict(zip(operands.outputs, made if isinstance(made, tuple) else [made], strict=True))
        self.workspace = torch.empty(self.plan.workspace_bytes, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()

    def __call__(self, stream):
        entry = self.plan.native
        addresses = (ctypes.c_void_p * 6)(*(self.tensors[name].data_ptr() for name in entry.operands))
        entry.check(entry.run(entry.context, addresses, self.workspace.data_ptr(), stream))

    def is_right(self):
        return all(self.tensors[name].equal(expected) for name, expected in self.expected.items())


@pytest.mark.gpu
@pytest.mark.skipif(native.is_turned_off(), reason="needs the C library")
@pytest.mark.quick_when(name="depthwise")
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("on_default_stream", [False, True])
def test_a_thread_without_a_context_gets_the_plans_results(torch, name, on_default_stream):
    caller, stream = Caller(torch, name), torch.cuda.Stream()
    assert caller.plan.native is caller.plan.native
    pycudnn.clear_caches()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(caller, 0 if on_default_stream else stream.cuda_stream).result()
    torch.cuda.synchronize()
    assert caller.is_right()


@pytest.mark.gpu
@pytest.mark.skipif(native.is_turned_off(), reason="needs the C library")
@pytest.mark.parametrize("name", PLANS)
def test_it_can_be_captured(torch, name):
    caller, graph = Caller(torch, name), torch.cuda.CUDAGraph()
    assert caller.plan.native.function
    with torch.cuda.graph(graph):
        caller(torch.cuda.current_stream().cuda_stream)
    assert not caller.is_right()
    graph.replay()
    assert caller.is_right()
