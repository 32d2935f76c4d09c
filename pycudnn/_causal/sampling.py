"""Verifies the causal kernels. They take their sizes at run time, so small operands do, which are compared whole."""

import math
from collections.abc import Mapping

import numpy as np

from pycudnn._core.dtypes import INTEGERS, ROUNDING, accumulator
from pycudnn._core.operands import MAX_ALIGNMENT, Operands, Strided
from pycudnn._core.strides import round_up
from pycudnn._engine.operation import Expectation, Operation, Readable, Sample, Values

_MOST_SEQUENCES, _ENOUGH_CHANNELS, _ENOUGH_TOKENS = 5, 128, 64
_OF_TOKENS = ("x", "out", "dy", "dx", "seq_idx")
_OF_CHANNELS = ("weight", "bias")


def shrunk(name: str, form: Strided, reach: int) -> Strided:
    """Returns a smaller form. Its sizes and strides leave the same remainders, so it is read by the same vectors."""
    shape, strides = list(form.shape), list(form.strides)
    if name in _OF_CHANNELS:
        return form._replace(shape=(_cut(shape[0], _ENOUGH_CHANNELS), *shape[1:]))
    shape[0] = min(shape[0], _MOST_SEQUENCES + (name == "cu_seqlens"))
    if name != "seq_idx" and len(shape) > 1:
        shape[1] = _cut(shape[1], _ENOUGH_CHANNELS)
    if name == "seq_idx" or (name in _OF_TOKENS and len(shape) == 3):
        shape[-1] = _cut(shape[-1], _ENOUGH_TOKENS + 2 * reach)
    # Inner strides may be compiled in. The batch's only has to pass over a sample.
    extent = sum(abs(stride) * size for size, stride in zip(shape[1:], strides[1:], strict=True))
    strides[0] = _cut(strides[0], extent + 2)
    return form._replace(shape=tuple(shape), strides=tuple(strides))


def _cut(number: int, enough: int) -> int:
    return min(number, round_up(enough, MAX_ALIGNMENT) + number % MAX_ALIGNMENT)


def sample(operation: Operation, linear: Operation, inputs: Mapping[str, Readable]) -> Sample:
    """Returns what each output must be. `linear` is the same operation with no activation."""
    operands = operation.operands
    read = (name for name, operand in operands.items() if operand.is_read and operand.dtype not in INTEGERS)
    values, indices = {name: inputs[name].read_all() for name in read}, _indices(operands)
    absolute = {name: np.abs(each) for name, each in values.items()}
    width = operands["weight"].shape[1] if "weight" in operands else 1
    # SiLU's slope is at most 1.1, and is off by at most half of what its argument is.
    slope = 1.0 if operation == linear else 1.1 + (width + 1) / 2
    rounding = ROUNDING[accumulator(operands["x"].dtype)]
    expectations = []
    results, linear_results = operation.results(values | indices, 1.0), linear.results(absolute | indices, 1.0)
    for name, operand in operands.outputs.items():
        expected, magnitudes = results[name], linear_results[name]
        terms = operands["x"].size // operand.shape[0] if name in ("dweight", "dbias") else width
        summing = rounding * (16 + 2 * math.sqrt(terms)) * (slope * magnitudes + 1)
        expectations.append(Expectation(name, None, expected, ROUNDING[operand.dtype] * np.abs(expected) + summing))
    updated = {name: values[name] for name in values if operands[name].is_written}
    return Sample(expectations, given=indices | updated)


def _indices(operands: Operands) -> dict[str, Values]:
    """Returns indices that reach the edge cases: short sequences, tokens in none, and a row without a slot."""
    rng, (batch, *_, length) = np.random.default_rng(0), operands["x"].shape
    indices = {}
    if ids := operands.get("seq_idx"):
        runs = np.cumsum(rng.random(ids.shape) < 0.15, axis=1)
        indices["seq_idx"] = np.where(runs % 5 == 3, -1, runs)
    if bounds := operands.get("cu_seqlens"):
        offsets = [0, length, min(2, length), *rng.integers(length + 1, size=bounds.size)]
        indices["cu_seqlens"] = np.sort(offsets[: bounds.size])
    if "cache_seqlens" in operands:
        indices["cache_seqlens"] = rng.integers(1000, size=batch)
    if "conv_state_indices" in operands:
        slots = rng.permutation(max(operands["conv_state"].shape[0], batch))[:batch]
        indices["conv_state_indices"] = np.where(np.arange(batch) == 2, -1, slots)
    return {name: each.astype(np.float64) for name, each in indices.items()}
