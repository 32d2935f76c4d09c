"""Runs a program between guard bands, with outputs and workspace full of NaN, and checks every byte."""

from unittest import mock

import numpy as np

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import byte_span, fastest_first
from pycudnn._gpu import native
from pycudnn._gpu.launch.replay import Replay, is_plain
from tests.support.oracle import Oracle, decode, encode

NAN_BYTE = 0xFF


def oracle_for(problem, seed, non_finite=()):
    """Every other problem gets an alpha, and those that accumulate a beta."""
    return Oracle(problem, seed, -0.75 if seed % 2 else 1.0, 1.5 if problem.accumulate else 0.0, non_finite)


def check_program(program, name, oracle, device, memory=None, tf32=False, forms=None):
    """`memory` moves bytes to and from a GPU: upload, download and guard_bytes. Returns the outputs' bytes.

    The host, which is its own memory, runs the program through both replays. They must give the same bits.
    `forms` has the inputs that are not packed, each as a `Strided`.
    """
    if memory not in (None, device):
        return _check(program, name, oracle, device, memory, tf32, forms)
    device.check_fields(program)
    in_c = _check(program, name, oracle, device, device, tf32, forms)
    with mock.patch.object(native, "library", return_value=None):
        assert _check(program, name, oracle, device, device, tf32, forms) == in_c, f"the replays of {name} differ"
    return in_c


def _check(program, name, oracle, device, memory, tf32, forms):
    misalignment = oracle.problem.alignment % 16
    buffers = {
        operand: _Guarded(
            memory,
            _in_memory_order(encode(oracle.values[operand], tensor.dtype), tensor),
            misalignment and max(misalignment, ITEMSIZE[tensor.dtype]),
        )
        for operand, tensor in oracle.tensors.items()
    }
    for operand, form in (forms or {}).items():
        buffers[operand] = _among_nans(memory, encode(oracle.values[operand], form.dtype), form)
    workspace = _Guarded(memory, np.full(program.workspace_bytes, NAN_BYTE, np.uint8), 0)
    addresses = {operand: each.address for operand, each in buffers.items()}
    replay = Replay(program, tuple(addresses), device, is_plain(oracle.tensors, addresses, oracle.alpha, oracle.beta))
    with device.current():
        replay(tuple(addresses.values()), workspace.address, 0, oracle.alpha, oracle.beta, False)

    workspace.read(f"{name}: the workspace")
    outputs = []
    for operand, buffer in buffers.items():
        after = buffer.read(f"{name}: {operand}")
        if operand in oracle.inputs:
            assert after.tobytes() == buffer.before.tobytes(), f"{name} changed its input {operand}"
        else:
            order = _memory_order(oracle.tensors[operand])
            oracle.assert_right(operand, decode(after).transpose(np.argsort(order)), name, tf32)
            outputs.append(after.tobytes())
    return outputs


def _among_nans(memory, values, form):
    lowest, past = byte_span(form.shape, form.strides, 1)
    flat = encode(np.full(past - lowest, np.nan), form.dtype)
    byte_strides = [stride * flat.itemsize for stride in form.strides]
    np.lib.stride_tricks.as_strided(flat[-lowest:], form.shape, byte_strides)[...] = values
    buffer = _Guarded(memory, flat, (form.alignment + lowest * flat.itemsize) % 16)
    buffer.address -= lowest * flat.itemsize
    return buffer


def _memory_order(tensor):
    return fastest_first(len(tensor.shape), tensor.channels_last)[::-1]


def _in_memory_order(array, tensor):
    return np.ascontiguousarray(array.transpose(_memory_order(tensor)))


class _Guarded:
    def __init__(self, memory, contents, misalignment):
        self.before = contents
        self._memory = memory
        self._start = memory.guard_bytes + misalignment
        self._end = self._start + contents.nbytes
        data = np.full(self._end + memory.guard_bytes, NAN_BYTE, np.uint8)
        data[self._start : self._end] = contents.reshape(-1).view(np.uint8)
        base, self._allocation = memory.upload(data)
        self.address = base + self._start

    def read(self, label):
        data = self._memory.download(self._allocation)
        guards = np.concatenate([data[: self._start], data[self._end :]])
        assert (guards == NAN_BYTE).all(), f"{label}: bytes beside it were overwritten"
        return data[self._start : self._end].copy().view(self.before.dtype).reshape(self.before.shape)
