"""This file adds a whole operation: its kernel, its reference and its torch operator. Nothing else knows of it."""

from dataclasses import dataclass
from functools import partial
from struct import pack
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from pycudnn import Options
from pycudnn._core.operands import Access, Operand, Operands
from pycudnn._engine.calls.binding import bind
from pycudnn._engine.calls.dispatch import Function
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.operation import Expectation, Operation, Sample
from pycudnn._gpu import native
from pycudnn._gpu.launch.elementwise import grid_for
from pycudnn._gpu.launch.program import ALPHA, Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import Source
from pycudnn.torch._custom_op import CustomOp
from pycudnn.torch._override import Operator, Outcome
from tests.support.frontend import serving
from tests.support.torch_on_host import on_the_host_device

SOURCE = """
#include <numeric.cuh>

struct Arguments {
    const float* x;
    float *total, *y;
    double decay;
    Offset count;
};

KERNEL(256) running_sum(const Arguments args) {
    wait_for_previous_kernel();
    for (Offset i = thread_in_grid(); i < args.count; i += threads_in_grid()) {
        args.y[i] = args.total[i];
        args.total[i] = float(args.decay) * args.total[i] + args.x[i];
    }
}
"""


@dataclass(frozen=True)
class RunningSum(Operation):
    """y = total, and then total = alpha * total + x."""

    shape: tuple[int, ...]

    @property
    def operands(self):
        accesses = {"x": Access.READ, "total": Access.UPDATE, "y": Access.WRITE}
        return Operands.of(Operand(name, self.shape, "float32", access=each) for name, each in accesses.items())

    def candidates(self, options, device, choose):
        yield Candidate("toy:running_sum", partial(self._build, device))

    def _build(self, device):
        count, kernel = self.operands["x"].size, device.kernel(Source("running_sum", SOURCE))
        return Program.of(KernelCall(kernel, grid_for(count, device), pack("q", count)), "x", "total", "y", ALPHA)

    def results(self, inputs, alpha):
        return {"total": alpha * inputs["total"] + inputs["x"], "y": inputs["total"]}

    def samples(self, inputs, is_brief):
        x = inputs["x"].read_all()
        exact = self.results({"x": x, "total": 2 * x}, 1.0)
        yield Sample(
            [Expectation(name, None, values, 2**-22) for name, values in exact.items()], given={"total": 2 * x}
        )


def _bind(arguments):
    operation = RunningSum(arguments.given["x"].shape)
    return bind(operation, arguments, operation.operands.outputs)


FUNCTION = Function(("x", "total"), ("y",), _bind, keyed=True)


def compute(settings, flags, x, total, decay):
    call = FUNCTION.invoke(arrays := [x, total, None], RunningSum, decay, 0.0, None, Options(verify=True))
    return Outcome(arrays[-1], call)


kernel = mock.Mock(wraps=compute)
running_sum = CustomOp(
    Operator("toy::running_sum", kernel, {"x": "x", "total": "total", "decay": "alpha"}, ("y",)),
    "(Tensor x, Tensor(a!) total, float decay) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)


def check(device, repeats_in_c):
    """The whole numbers and the decays keep every result exact. x has gaps, so the engine copies it."""
    total, expected = (torch.zeros(3, 300, device=device) for _ in range(2))
    kernel.reset_mock()
    for decay in (1.0, 0.5, 0.25, 1.0, 2.0):
        x = torch.randint(-8, 9, (3, 600), device=device, dtype=torch.float32)[:, ::2]
        assert torch.equal(running_sum(x, total, decay), expected)
        assert torch.equal(total, expected := decay * expected + x)
    # An alpha of 1 has a call of its own.
    assert (kernel.call_count, total._version) == (2 if repeats_in_c else 5, 5)
    with pytest.raises(pycudnn.ArgumentError, match=r"total\.shape=\(300,\) must be \(3, 300\)"):
        running_sum(x, total[0], 0.5)
    with pytest.raises(pycudnn.ArgumentError, match="total overlaps x"):
        running_sum(total, total, 0.5)


def _check_on_the_host():
    with on_the_host_device():
        check("cpu", repeats_in_c=True)


def test_c_repeats_its_kernel_on_the_host(sanitized):
    sanitized(_check_on_the_host)


@pytest.mark.quick
def test_it_runs_on_a_device_of_torchs(device):
    check(device, repeats_in_c=device == "cuda" and native.library() is not None)


def test_it_compiles():
    x, total = torch.ones(3, 4), torch.ones(3, 4)
    with serving("cpu"):
        y = torch.compile(lambda: running_sum(x, total, 0.5) + total, backend="aot_eager", fullgraph=True)()
    assert (y.unique().tolist(), total.unique().tolist()) == ([2.5], [1.5])
