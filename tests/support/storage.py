"""Puts the same values in odd storage, and checks the public functions on it through `pycudnn.View`."""

import random

import numpy as np

import pycudnn
from pycudnn._core.strides import fastest_first
from tests.support.calls import call_function
from tests.support.harness import oracle_for
from tests.support.oracle import chosen_algorithms, decode, encode


class Stored:
    """Values with axes in any order, flipped or with gaps, and any strides where the size is 1, among NaNs."""

    def __init__(self, values, dtype, rng):
        shape = values.shape
        order = fastest_first(len(shape), rng.random() < 0.5)
        irregular = rng.random() < 0.6
        if irregular and rng.random() < 0.3:
            rng.shuffle(order)
        strides, extent = [0] * len(shape), 1
        for axis in order:
            step = rng.choice((1, 1, 1, 2, -1)) if irregular else 1
            strides[axis] = extent * step if shape[axis] > 1 else rng.choice((0, 1, -7, 12345))
            extent = extent * abs(step) * shape[axis] + (irregular and rng.random() < 0.3)
        self.shape, self.strides, self.dtype = shape, tuple(strides), dtype
        self._first = rng.choice((0, 0, 1, 2, 8)) + sum(
            -s * (n - 1) for n, s in zip(shape, strides, strict=True) if s < 0
        )
        self.buffer = encode(np.full(self._first + extent + 8, np.nan), dtype)
        self.within(self.buffer)[...] = encode(values, dtype)

    def within(self, buffer):
        byte_strides = [stride * buffer.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(buffer[self._first :], self.shape, byte_strides)

    def view_at(self, address):
        return pycudnn.View(address + self._first * self.buffer.itemsize, self.shape, self.dtype, self.strides)


def check_any_strides(problem, seed, memory, options=None):
    """The function is right on such operands, and changes no byte but the outputs' own."""
    rng, oracle = random.Random(seed), oracle_for(problem, seed)
    stored = {name: Stored(oracle.values[name], tensor.dtype, rng) for name, tensor in oracle.tensors.items()}
    uploads = {name: memory.upload(each.buffer.view(np.uint8)) for name, each in stored.items()}
    views = {name: each.view_at(uploads[name][0]) for name, each in stored.items()}
    with chosen_algorithms() as chosen:
        results = call_function(problem, views, alpha=oracle.alpha, beta=oracle.beta, options=options)
    for name, each in stored.items():
        after = memory.download(uploads[name][1]).view(each.buffer.dtype)
        if name in oracle.outputs:
            assert results[name] is views[name]
            oracle.assert_right(name, decode(each.within(after)), "+".join(chosen))
            each.within(after)[...] = each.within(each.buffer)
        assert after.tobytes() == each.buffer.tobytes(), f"{name} or the memory around it changed"
