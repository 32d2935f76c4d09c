"""The kernels of the causal convolution: their values on operands of any strides, and how they compile."""

import pytest

from pycudnn import Options
from pycudnn._causal.operation import CausalBackward, CausalForward, CausalUpdate
from pycudnn._core.operands import Operand
from pycudnn._engine.search import choose
from pycudnn._gpu.device import DescribedDevice, described_h100
from tests.support import causal


@pytest.mark.quick_when(seed=1)
@pytest.mark.seeds(20, gpu=40)
def test_the_passes_are_right(target, seed):
    causal.check_passes(seed, target.memory)


@pytest.mark.quick_when(seed=1)
@pytest.mark.seeds(20, gpu=30)
def test_the_decode_step_is_right(target, seed):
    causal.check_update(seed, target.memory)


def test_offsets_are_put_in_range_and_in_order(target):
    causal.check_offsets_out_of_range(target.memory)


def test_a_nan_stays_in_its_sequence(target):
    causal.check_a_nan_stays_in_its_sequence(target.memory)


def kernels(operation_of, dtype="bfloat16", last=True, device=None, **shapes):
    dtypes = {"cu_seqlens": "int32"}
    forms = (
        (name, Operand(name, shape, dtypes.get(name, dtype), last and name in ("x", "dy")).strided)
        for name, shape in shapes.items()
    )
    program = choose(operation_of(tuple(forms), silu=True), Options(), device or described_h100(), None).program
    return [launch.routine.kernel for launch in program.launches]


@pytest.mark.parametrize("last", [False, True])
def test_few_kernels_serve_every_batch_and_length(last):
    found = set()
    for batch, length in ((1, 5), (2, 8), (3, 100), (4, 4096), (1, 2**27 + 1)):
        shape = (batch, 256, length)
        found |= set(kernels(CausalForward, last=last, x=shape, weight=(256, 4)))
    assert len(found) == (1 if last else 3)


@pytest.mark.parametrize(("dtype", "width", "arch"), [("bfloat16", 4, 90), ("float16", 16, 75), ("float64", 3, 120)])
def test_they_compile_and_keep_their_tiles_in_registers(dtype, width, arch):
    device = DescribedDevice(described_h100()._description.replace('"deviceVer": 900', f'"deviceVer": {arch}0'))
    assert device.limits.arch == arch
    shapes = {"x": (1, 256, 512), "weight": (256, width), "bias": (256,), "device": device}
    packed = shapes | {"cu_seqlens": (3,), "initial_states": (2, 256, width - 1)}
    found = kernels(CausalForward, dtype, **packed) + kernels(CausalBackward, dtype, **packed, dy=shapes["x"])
    found += kernels(CausalForward, dtype, last=False, **shapes)
    found += kernels(CausalUpdate, dtype, **shapes, conv_state=(1, 256, width))
    # A few registers may spill for the tiles at the ends of sequences. A tile itself has hundreds of bytes.
    assert {kernel.name: kernel.local_bytes for kernel in found if kernel.local_bytes > 96} == {}
