"""Copies that are large enough to go by tiles or by vectors."""

import numpy as np

from pycudnn._core.operands import Strided
from pycudnn._core.strides import packed_strides
from pycudnn._engine.search import Testbed
from pycudnn._gpu.launch.copying import copy

# A packed array, the order that its axes are to have, and the kernel that it takes.
LARGE_COPIES = [
    ((4, 70, 21, 14), (0, 2, 3, 1), "float16", "transpose"),
    ((4, 21, 14, 70), (0, 3, 1, 2), "float64", "transpose"),
    ((8, 100, 7, 2, 7, 2), (0, 2, 4, 1, 3, 5), "float16", "transpose"),
    # Patches of 2x2x2 and of 3x3 go back into their image.
    ((1, 5, 6, 20, 30, 2, 2, 2), (0, 4, 1, 5, 2, 6, 3, 7), "float32", "transpose"),
    ((3, 10, 11, 24, 3, 3), (0, 3, 1, 4, 2, 5), "float32", "transpose"),
    ((2, 3, 5, 16, 4, 16), (0, 2, 4, 1, 3, 5), "float16", "copy"),
]


def check_large_copy(shape, order, dtype, kernel, device, memory):
    stored = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    expected = stored.transpose(order)
    source = Strided(expected.shape, tuple(stride // stored.itemsize for stride in expected.strides), dtype)
    with device.current():
        program = copy(source, Strided(expected.shape, packed_strides(expected.shape, False), dtype), device, 16)
        given, _owner = memory.upload(stored.reshape(-1).view(np.uint8))
        target, result = memory.upload(np.full(stored.nbytes, 0xFF, np.uint8))
        Testbed(device, 0, None).run(program, source=given, target=target)
    assert program.launches[0].routine.kernel.name == kernel
    np.testing.assert_array_equal(memory.download(result).view(dtype), expected.reshape(-1))
