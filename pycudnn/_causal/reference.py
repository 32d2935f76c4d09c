"""Computes the causal convolution by its definition, in NumPy and float64. x is (batch, channels, tokens)."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycudnn._core.activations import NEGATIVE_SLOPE, activated, activation_gradient
from pycudnn._engine.operation import Values

# The keys are the names of the functions' arguments. Integers come as floats too.
Arrays = Mapping[str, Values]


class _Sequence(NamedTuple):
    """Describes a row, or one sequence of cu_seqlens, behind its initial state."""

    # These are its index among the states, and the index of its tokens in x.
    number: int
    place: tuple[int, slice, slice]
    # (channels, state and tokens), and an id for each column.
    values: Values
    ids: Values

    def links(self, lag: int, reach: int) -> NDArray[np.bool_]:
        """Returns, for each token, whether the column that lies `lag` before it counts."""
        own = self.ids[reach:]
        return np.asarray((own >= 0) & (self.ids[reach - lag : len(self.ids) - lag] == own))

    def in_final_state(self, reach: int) -> NDArray[np.bool_]:
        last = self.ids[len(self.ids) - reach :]
        return np.asarray((last >= 0) & (last == last[-1:]))


def _sequences(arrays: Arrays, reach: int) -> Iterator[_Sequence]:
    x = arrays["x"]
    if "cu_seqlens" in arrays:
        bounds = np.maximum.accumulate(arrays["cu_seqlens"].clip(0, x.shape[2]).astype(int))
        places = [(0, slice(None), slice(start, end)) for start, end in pairwise(bounds)]
    else:
        places = [(row, slice(None), slice(None)) for row in range(len(x))]
    for index, place in enumerate(places):
        state = arrays["initial_states"][index] if "initial_states" in arrays else np.zeros((x.shape[1], reach))
        values = np.concatenate([state, x[place]], axis=1)
        has_ids = "seq_idx" in arrays and x.shape[2] > 0
        ids = np.pad(arrays["seq_idx"][index], (reach, 0), "edge") if has_ids else np.zeros(values.shape[1])
        if "initial_states" not in arrays:
            ids[:reach] = -1  # Like a convolution's padding, the zeros in the place of a state are no terms.
        yield _Sequence(index, place, values, ids)


def _terms(sequence: _Sequence, width: int, dilation: int) -> Iterator[tuple[slice, NDArray[np.bool_]]]:
    """Gives, for each tap, the columns that it meets, and which of them count."""
    reach = (width - 1) * dilation
    for tap in range(width):
        lag = reach - tap * dilation
        yield slice(reach - lag, len(sequence.ids) - lag), sequence.links(lag, reach)


def _before_activation(sequence: _Sequence, arrays: Arrays, dilation: int) -> Values:
    weight = arrays["weight"]
    z = arrays["bias"][:, None] if "bias" in arrays else np.zeros((len(weight), 1))
    for tap, (columns, counts) in enumerate(_terms(sequence, weight.shape[1], dilation)):
        z = z + np.where(counts, weight[:, tap, None] * sequence.values[:, columns], 0)
    return z


def output(arrays: Arrays, silu: bool, dilation: int) -> Values:
    y, reach = np.zeros(arrays["x"].shape), (arrays["weight"].shape[1] - 1) * dilation
    for sequence in _sequences(arrays, reach):
        values = activated(_before_activation(sequence, arrays, dilation), "silu" if silu else None, NEGATIVE_SLOPE)
        y[sequence.place] = np.where(sequence.links(0, reach), values, 0)
    return y


def final_states(arrays: Arrays, reach: int) -> Values:
    sequences = _sequences(arrays, reach)
    states = [np.where(each.in_final_state(reach), each.values[:, len(each.ids) - reach :], 0) for each in sequences]
    return np.reshape(states, (len(states), arrays["x"].shape[1], reach))


def gradients(arrays: Arrays, silu: bool, dilation: int) -> dict[str, Values]:
    weight = arrays["weight"]
    reach = (weight.shape[1] - 1) * dilation
    dx, dweight, dbias, dstates = np.zeros(arrays["x"].shape), np.zeros(weight.shape), np.zeros(len(weight)), []
    for sequence in _sequences(arrays, reach):
        z, dz = _before_activation(sequence, arrays, dilation), arrays["dy"][sequence.place]
        dz = activation_gradient(z, dz, "silu" if silu else None, NEGATIVE_SLOPE)
        dvalues = np.zeros(sequence.values.shape)
        dbias += np.where(sequence.links(0, reach), dz, 0).sum(1)
        for tap, (columns, counts) in enumerate(_terms(sequence, weight.shape[1], dilation)):
            dweight[:, tap] += np.where(counts, dz * sequence.values[:, columns], 0).sum(1)
            dvalues[:, columns] += np.where(counts, dz * weight[:, tap, None], 0)
        if "dfinal_states" in arrays:
            dfinal = arrays["dfinal_states"][sequence.number]
            dvalues[:, len(sequence.ids) - reach :] += np.where(sequence.in_final_state(reach), dfinal, 0)
        dx[sequence.place] = dvalues[:, reach:]
        dstates.append(dvalues[:, :reach])
    dinitial_states = np.reshape(dstates, (len(dstates), len(weight), reach))
    return {"dx": dx, "dweight": dweight, "dbias": dbias, "dinitial_states": dinitial_states}


def update(arrays: Arrays, silu: bool) -> dict[str, Values]:
    x, states = np.atleast_3d(arrays["x"]), arrays["conv_state"].copy()
    y, columns, reach = np.zeros(x.shape), states.shape[2], arrays["weight"].shape[1] - 1
    filter_ = {name: arrays[name] for name in ("weight", "bias") if name in arrays}
    for row, slot in enumerate(map(int, arrays.get("conv_state_indices", np.arange(len(x))))):
        if not 0 <= slot < len(states):
            continue
        cursor = int(arrays["cache_seqlens"][row]) if "cache_seqlens" in arrays else None
        oldest_first = np.roll(states[slot], -(cursor or 0), axis=1)
        given = {"x": x[None, row], "initial_states": oldest_first[None, :, columns - reach :]}
        y[row] = output(filter_ | given, silu, 1)[0]
        shifted = np.concatenate([oldest_first, x[row]], axis=1)[:, x.shape[2] :]
        states[slot] = shifted if cursor is None else np.roll(shifted, cursor + x.shape[2], axis=1)
    return {"out": y.reshape(arrays["x"].shape), "conv_state": states}
