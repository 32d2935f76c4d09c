"""Checks random causal convolutions with operands of any strides, element by element, on the host or a GPU."""

import random

import numpy as np

import pycudnn
from pycudnn._causal import functions as _causal
from pycudnn._causal.operation import CausalStates
from pycudnn._core.dtypes import FLOATS, ROUNDING, accumulator
from pycudnn._core.strides import array_at
from tests.support.oracle import SMALLEST_FLOAT16, decode, encode, finite_magnitudes, is_within, plant_non_finite


class Placed:
    """Values in device memory, with gaps of NaN around and between them."""

    def __init__(self, memory, values, dtype, rng, innermost=None):
        self._memory, self.dtype = memory, dtype
        stored = values.astype(dtype) if dtype.startswith("int") else encode(values, dtype)
        order = rng.sample(range(values.ndim), values.ndim) if rng.random() < 0.2 else list(range(values.ndim))[::-1]
        if innermost is not None:
            order.sort(key=lambda axis: axis != innermost)
        # Mostly a slice of something wider that keeps the alignment.
        gap, strides = rng.choice((0, 0, 8, 8, 1, 2)), [0] * values.ndim
        extent = 1 if rng.random() < 0.9 else 2
        for axis in order:
            strides[axis], extent = extent, extent * max(values.shape[axis], 1) + gap
        self._form = (gap * stored.itemsize + memory.guard_bytes, values.shape, strides, stored.dtype)
        self._before = np.full(self._form[0] + extent * stored.itemsize + memory.guard_bytes, 0xFF, np.uint8)
        self._within(self._before)[...] = stored
        self.values = stored if dtype.startswith("int") else decode(stored)
        address, self._allocation = memory.upload(self._before)
        self.view = pycudnn.View(address + self._form[0], values.shape, dtype, strides)

    def _within(self, data):
        offset, *form = self._form
        return array_at(data.ctypes.data + offset, *form, owner=data)

    def read(self):
        """Returns its values, and checks that the gaps are as they were."""
        data = self._memory.download(self._allocation).copy()
        values = self._within(data).copy()
        self._within(data)[...] = self._within(self._before)
        assert data.tobytes() == self._before.tobytes(), "a gap was written to"
        return values if self.dtype.startswith("int") else decode(values)


class Case:
    def __init__(self, seed, memory):
        self.rng, self._values, self._memory = random.Random(seed), np.random.default_rng(seed), memory
        self.dtype = (*FLOATS, "bfloat16")[seed % 5]
        self.channels, self.width = self.rng.choice((1, 3, 6, 8, 40, 136)), self.rng.choice((1, 2, 3, 4, 4, 4, 7, 16))
        self.activation, self.innermost = self.rng.choice((None, "silu", "silu")), self.rng.choice((1, 1, 2))
        filter_dtype = self.dtype if self.dtype == "float64" else self.rng.choice((self.dtype, "float32"))
        self.inputs = {"weight": self.random((self.channels, self.width), filter_dtype)}
        if self.rng.random() < 0.7:
            self.inputs["bias"] = self.random((self.channels,), filter_dtype)

    def random(self, shape, dtype=None, innermost=None, is_finite=True):
        values = self._values.standard_normal(shape)
        if not is_finite:
            plant_non_finite(np.atleast_3d(values), self._values)
        return Placed(self._memory, values, dtype or self.dtype, self.rng, innermost)

    def stream(self, shape, is_finite=True):
        """One in five lies in the other layout."""
        return self.random(shape, None, self.innermost if self.rng.random() < 0.8 else 3 - self.innermost, is_finite)

    def integers(self, values):
        return Placed(self._memory, np.array(values), self.rng.choice(("int32", "int32", "int64")), self.rng)

    def views(self):
        return {name: each.view for name, each in self.inputs.items()}

    def values(self, change=lambda values: values):
        return {name: each.values if "int" in each.dtype else change(each.values) for name, each in self.inputs.items()}

    def assert_right(self, name, placed, expected, magnitude, terms):
        """Allows one rounding of the result, and those of a sum whose absolute terms add up to `magnitude`."""
        summing = ROUNDING[accumulator(self.dtype)] * (16 + 2 * terms**0.5) * magnitude
        bound = ROUNDING[placed.dtype] * np.abs(expected) + summing + SMALLEST_FLOAT16 * (placed.dtype == "float16")
        wrong = ~is_within(placed.read(), expected, bound)
        assert not wrong.any(), f"{name} is wrong at {np.argwhere(wrong)[:5].tolist()} for {self.views()}"

    def assert_inputs_are_unchanged(self):
        for name, each in self.inputs.items():
            assert name == "conv_state" or np.array_equal(each.read(), each.values, equal_nan=True), name


def _packing(case, batch, length):
    """Some sequences are empty or shorter than the filter, and some tokens are in none."""
    rng = case.rng
    if (kind := rng.choice(("none", "seq_idx", "cu_seqlens"))) == "cu_seqlens":
        bounds = sorted(rng.randint(0, length) for _ in range(rng.randint(1, 6)))
        bounds = bounds if rng.random() < 0.3 else [0, *bounds, length]
        case.inputs[kind] = case.integers(bounds)
        return 1, len(bounds) - 1
    if kind == "seq_idx":
        runs = ([rng.randint(-1, 3)] * rng.choice((1, 2, 5, 30)) for _ in range(batch * length))
        case.inputs[kind] = case.integers(np.resize(np.concatenate([[0], *runs])[1:], (batch, length)))
    return batch, batch


def _last_tokens(x, cu_seqlens, length, out=None):
    _causal.run(CausalStates, arrays := [x, cu_seqlens, out], (False, 1, length), None)
    return arrays[-1]


def check_passes(seed, memory, non_finite=()):
    case = Case(seed, memory)
    rng, inputs = case.rng, case.inputs
    length, dilation = rng.choice((0, 1, 2, 5, 16, 37, 64, 136)), rng.choice((1, 1, 1, 2, 5))
    batch, sequences = _packing(case, rng.choice((1, 2, 3)), length)
    shape, state_shape = (batch, case.channels, length), (sequences, case.channels, (case.width - 1) * dilation)
    inputs["x"], with_final = case.stream(shape, "x" not in non_finite), rng.random() < 0.5
    if rng.random() < 0.5:
        inputs["initial_states"] = case.random(state_shape)
    keywords = {"activation": case.activation, "dilation": dilation}

    y, final = case.stream(shape), case.random(state_shape)
    states = {"return_final_states": with_final, "final_states_out": final.view}
    pycudnn.causal_conv1d(**case.views(), **keywords, **states, out=y.view)
    expected, expected_final = pycudnn.causal_conv1d(**case.values(), **keywords, return_final_states=True)
    sums = pycudnn.causal_conv1d(**case.values(finite_magnitudes), dilation=dilation)
    case.assert_right("y", y, expected, sums, case.width)
    np.testing.assert_array_equal(final.read(), expected_final if with_final else final.values)

    inputs |= {"dy": case.stream(shape, "dy" not in non_finite)}
    inputs |= {"dfinal_states": case.random(state_shape)} if with_final else {}
    sources = [inputs.get(name) for name in ("weight", "bias", "initial_states")]
    gradients = [case.stream(shape), *(each and case.random(each.values.shape, each.dtype) for each in sources)]
    pycudnn.causal_conv1d_backward(**case.views(), **keywords, out=[each and each.view for each in gradients])
    expected = pycudnn.causal_conv1d_backward(**case.values(), **keywords)
    # The slope of SiLU is at most 1.1, and is off by at most half of what its argument is.
    absolute = case.values(finite_magnitudes)
    absolute["dy"] *= 1.1 + sums / 2 if case.activation else 1
    magnitudes = pycudnn.causal_conv1d_backward(**absolute, dilation=dilation)
    for name, *each in zip(expected._fields, gradients, expected, magnitudes, strict=True):
        if each[0]:
            case.assert_right(name, *each, batch * length if name in ("dweight", "dbias") else case.width)

    if "cu_seqlens" in inputs:
        given = {name: inputs[name] for name in ("x", "cu_seqlens")}
        last = case.random((sequences, case.channels, columns := rng.randint(0, 9)))
        _last_tokens(*(each.view for each in given.values()), columns, out=last.view)
        expected = _last_tokens(*(each.values for each in given.values()), columns)
        np.testing.assert_array_equal(last.read(), expected)
    case.assert_inputs_are_unchanged()


def _rounded(values, dtype):
    """Rounds to the nearest, with ties to even. A bfloat16 has eight significant bits."""
    if dtype != "bfloat16":
        return values.astype(dtype)
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.round(fractions * 2**8), exponents - 8)


def check_update(seed, memory, non_finite=()):
    case = Case(seed, memory)
    rng, inputs = case.rng, case.inputs
    batch = slots = rng.choice((1, 3, 9))
    shape = (batch, case.channels, *rng.choice(((), (), (1,), (2,), (5,), (23,))))
    if rng.random() < 0.5:
        slots += 3
        inputs["conv_state_indices"] = case.integers(rng.sample([*range(-2, slots + 2), 2**31 - 1], batch))
    if rng.random() < 0.4:
        inputs["cache_seqlens"] = case.integers([rng.choice((0, 1, 7, 1000, -3, 2**31 - 1)) for _ in range(batch)])
    columns = case.width - 1 + rng.choice((0, 0, 1, 1, 2, 20))
    state_dtype = case.dtype if case.dtype == "float64" else rng.choice(("float16", "bfloat16", "float32", case.dtype))
    inputs |= {
        "x": case.random(shape, is_finite="x" not in non_finite),
        "conv_state": case.random((slots, case.channels, columns), state_dtype, rng.choice((1, 2, 2))),
    }

    y, values = case.random(shape), case.values(np.copy)
    pycudnn.causal_conv1d_update(**case.views(), activation=case.activation, out=y.view)
    expected = pycudnn.causal_conv1d_update(**values, activation=case.activation)
    case.assert_right("y", y, expected, pycudnn.causal_conv1d_update(**case.values(finite_magnitudes)), case.width)
    np.testing.assert_array_equal(inputs["conv_state"].read(), _rounded(values["conv_state"], state_dtype))
    case.assert_inputs_are_unchanged()


def check_offsets_out_of_range(memory):
    """Offsets that are out of range or out of order count as their running maximum, within the length."""
    case, shape = Case(1, memory), (1, 8, 21)
    x, weight, dy = map(case.random, (shape, (8, 4), shape))

    def zeros_like(placed):
        """Gives the same strides each time, since they decide the order of a sum."""
        return Placed(memory, np.zeros(placed.values.shape), case.dtype, random.Random(0))

    def results(offsets, states):
        given = {"x": x.view, "weight": weight.view, "initial_states": states.view}
        bounds, out = case.integers(offsets), list(map(zeros_like, (x, states, x, states, weight)))
        y, final, dx, dinitial, dweight = (each.view for each in out)
        pycudnn.causal_conv1d(**given, cu_seqlens=bounds.view, return_final_states=True, final_states_out=final, out=y)
        pycudnn.causal_conv1d_backward(
            dy.view, **given, cu_seqlens=bounds.view, dfinal_states=final, out=(dx, dweight, None, dinitial)
        )
        _, expected = pycudnn.causal_conv1d(
            x.values, weight.values, None, None, states.values, True, cu_seqlens=bounds.values
        )
        assert (out[1].read() == expected).all()
        return [each.read() for each in out]

    scattered = [case.rng.randint(-3, i // 14) for i in range(300)]
    for offsets in ([0, 5, 9, 0, 0, 0, 0], [-(2**31), 7, 5, -1, 12, 2**31 - 1, 20], scattered):
        states, in_order = case.random((len(offsets) - 1, 8, 3)), np.maximum.accumulate(np.clip(offsets, 0, 21))
        for found, expected in zip(results(offsets, states), results(in_order, states), strict=True):
            assert (found == expected).all()


def check_a_nan_stays_in_its_sequence(memory):
    case, shape = Case(1, memory), (1, 8, 40)
    values = np.ones(shape)
    values[..., 17:20] = np.nan
    x, weight, y, dx, dweight = (
        Placed(memory, values, case.dtype, case.rng, 1),
        *map(case.random, [(8, 4), shape, shape, (8, 4)]),
    )
    for middle in (1, -1):
        ids = case.integers([[0] * 17 + [middle] * 3 + [2] * 20])
        given = {"x": x.view, "weight": weight.view, "seq_idx": ids.view, "activation": "silu"}
        pycudnn.causal_conv1d(**given, out=y.view)
        pycudnn.causal_conv1d_backward(x.view, **given, out=(dx.view, dweight.view, None, None))
        for result in (y, dx):
            assert (np.isnan(result.read()) == (np.isnan(values) & (middle > 0))).all()
        assert np.isnan(dweight.read()).any() == (middle > 0)
