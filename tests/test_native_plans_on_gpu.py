"""`Plan.native`, called as C would call it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Plan, Problem
from pycudnn._conv.task import problem_operands
from pycudnn._gpu import native

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(native.is_turned_off(), reason="needs the C library")]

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


@pytest.mark.parametrize("name", PLANS)
def test_it_can_be_captured(torch, name):
    caller, graph = Caller(torch, name), torch.cuda.CUDAGraph()
    assert caller.plan.native.function
    with torch.cuda.graph(graph):
        caller(torch.cuda.current_stream().cuda_stream)
    assert not caller.is_right()
    graph.replay()
    assert caller.is_right()
