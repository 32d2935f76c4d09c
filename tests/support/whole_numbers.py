"""Checks a pass of any size on torch tensors of small whole numbers, at a sample of the result."""

import math

import numpy as np

from pycudnn._conv import sampling
from pycudnn._conv.task import problem_operands
from pycudnn._core.dtypes import ROUNDING
from tests.support.calls import call_function
from tests.support.tensors import as_float64

_MOST_PRODUCTS = 2**25
_SAMPLED_TAPS = 24


class WholeNumbers:
    """No dtype rounds the operands and float32 holds every sum, so only the result's rounding is allowed for."""

    def __init__(self, problem, device, expanded=(), beta=0.0):
        import torch

        def tensor(name, form):
            strides = (0,) * len(form.shape) if name in expanded else form.strides
            memory = torch.empty(1 if name in expanded else form.size, dtype=getattr(torch, form.dtype), device=device)
            memory.fill_(2) if name in expanded else memory.random_(-2, 3)
            return memory.as_strided(form.shape, strides)

        operands = problem_operands(problem)
        ((self._name, form),) = operands.outputs.items()
        self._problem, self._beta, self._rounding = problem, beta, ROUNDING[form.dtype]
        self._tensors = {name: tensor(name, form) for name, form in operands.items()}
        self._index, self._expected = self._sample_filter(form) if self._name == "dw" else self._sample_positions(form)

    def fault(self, options):
        """Makes the call, and says what is wrong with it, if anything is."""
        tensors, out = self._tensors, self._tensors[self._name]
        out.fill_(1 if self._beta else math.nan)
        strides = [each.stride() for each in tensors.values()]
        call_function(self._problem, tensors, beta=self._beta, options=options)
        if strides != [each.stride() for each in tensors.values()]:
            return "an operand's strides changed"
        if math.isnan(out.amax()):
            return f"{self._name} has NaN or was left unwritten"
        actual, expected = _rows(out, self._index), self._expected + self._beta
        if self._name == "dw":
            actual = actual[np.arange(len(actual)), self._filter_channels]
        wrong = ~(np.abs(actual - expected) <= 0.25 + self._rounding * np.abs(expected))
        if not wrong.any():
            return ""
        at = tuple(np.argwhere(wrong)[0])
        return f"{wrong.sum()} of {wrong.size} are wrong; at {self._index[at[0]]}, {actual[at]} is not {expected[at]}"

    def _sample_positions(self, form):
        positions = sampling.sample_positions(form.shape, math.prod(self._problem.w_shape))
        count = min(len(positions), max(_MOST_PRODUCTS // math.prod(self._problem.w_shape), 32))
        positions = positions[np.linspace(0, len(positions) - 1, count).round().astype(int)]
        source = self._tensors["x" if self._name == "y" else "dy"]

        def read(at):
            return np.where(at[:, :1] < 0, 0.0, _rows(source, np.maximum(at, 0)))

        w = as_float64(self._tensors["w"])
        return positions, sampling.sums_at(self._problem, self._name, positions, read, w).sums

    def _sample_filter(self, form):
        """Each sampled element is the sum over all of a channel of dy and a shifted channel of x."""
        drawn = np.random.default_rng(0).integers(form.shape, size=(_SAMPLED_TAPS, len(form.shape)))
        elements = np.vstack([np.zeros_like(form.shape), np.subtract(form.shape, 1), drawn])
        self._filter_channels = elements[:, 1]
        return np.delete(elements, 1, axis=1), np.array([self._tap_gradient(*each) for each in elements.tolist()])

    def _tap_gradient(self, k, c, *tap):
        problem = self._problem
        image, features = (self._tensors[name] for name in (("dy", "x") if problem.transposed else ("x", "dy")))
        group = k // (problem.w_shape[0] // problem.groups)
        image, features = image[:, group * problem.w_shape[1] + c], features[:, k]
        for axis, (index, stride, dilation, (before, _)) in enumerate(
            zip(tap, problem.stride, problem.dilation, problem.padding, strict=True), 1
        ):
            shift = index * dilation - before
            first = max(-(shift // stride), 0)
            count = min((image.shape[axis] - 1 - shift) // stride + 1, features.shape[axis]) - first
            if count <= 0:
                return 0.0
            features = features.narrow(axis, first, count)
            image = image[(slice(None),) * axis + (slice(first * stride + shift, None, stride),)].narrow(axis, 0, count)
        return (image.double() * features.double()).sum().item()


def _rows(tensor, positions):
    """Returns all the channels at each position."""
    import torch

    return as_float64(tensor.movedim(1, -1)[torch.from_numpy(positions).to(tensor.device).unbind(1)])
