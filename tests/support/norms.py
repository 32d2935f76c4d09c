"""Makes random norms, and checks their programs against the float64 reference."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from pycudnn import NotSupportedError, Options
from pycudnn._arrays.raw import RawKind
from pycudnn._core.activations import ACTIVATIONS
from pycudnn._core.dtypes import FLOATS, ITEMSIZE, accumulator
from pycudnn._engine.calls.call import new_testbed
from pycudnn._engine.search import choose
from pycudnn._gpu.device import described_h100
from pycudnn._norm import programs, reference, sampling
from pycudnn._norm.operation import Norm
from pycudnn._norm.problem import NEW_RUNNING, RUNNING, STATISTICS, NormProblem
from pycudnn._norm.tiling import resident_tilings, walk_for
from tests.support.harness import check_program
from tests.support.oracle import decode, encode

MOMENTUM = 0.25


def norm_problem(shape, dtype="float32", backward=False, names="weight bias", **traits):
    needed = ("x", "dy", *STATISTICS, "dx", "dweight", "dbias") if backward else ("x", "y", *STATISTICS)
    return NormProblem((*needed, *names.split()), shape, dtype, *[accumulator(dtype)] * 3, **traits)


def random_norm(seed, scale=1):
    """The pass, the layout and the dtype take turns. `scale` multiplies the spatial sizes."""
    rng = random.Random(seed)
    backward, channels_last, dtype = seed % 2, seed // 2 % 2 == 1, FLOATS[seed // 4 % 4]
    groups = rng.choice([None, None, 1, 2, 3, 8])
    channels = (groups or 1) * rng.choice([1, 2, 3, 5, 8, 16, 40] if groups else [1, 3, 6, 8, 24, 58, 272])
    spatial = [rng.choice([1, 2, 3, 4, 7, 8]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
    shape = (
        rng.choice([1, 2, 4, 6] if groups else [2, 4, 11, 32, 34]),
        channels,
        *spatial[:-1],
        *(scale * 3 * n for n in spatial[-1:]),
    )
    training = groups is not None or rng.random() < 0.75
    activation = rng.choice([None, None, "relu", *ACTIVATIONS])
    names = ["x", *(name for name in ("weight", "bias", "residual") if rng.random() < 0.7 - 0.3 * (name == "residual"))]
    if backward:
        names += ["dy", *(RUNNING if not training and rng.random() < 0.5 else STATISTICS)]
        names += [f"d{name}" for name in ("x", "weight", "bias") if name in names and rng.random() < 0.85] or ["dx"]
        if "residual" in names:
            names += ["dresidual", *["second_dy"] * (rng.random() < 0.5)]
            if activation in ("relu", "relu6", "leaky_relu"):
                names[names.index("residual")] = rng.choice(["y", "residual"])
    else:
        names += ["y", *STATISTICS, *RUNNING * (not training or (groups is None and rng.random() < 0.7))]
        names += NEW_RUNNING * (training and "running_mean" in names and rng.random() < 0.5)
    dtypes = (rng.choice([accumulator(dtype)] * 2 + [dtype]) for _ in range(3))
    alignment = max(rng.choice([16, 16, 16, 16, 8, 2]), ITEMSIZE[dtype])
    slope = -0.5 if activation == "leaky_relu" and "residual" in names else 0.01
    return NormProblem(
        tuple(names), shape, dtype, *dtypes, channels_last, groups, training, 1e-3, activation, slope, alignment
    )


class NormOracle:
    """Has what `check_program` needs. Each channel of x has a mean and a spread of its own."""

    alpha, beta = MOMENTUM, 0.0

    def __init__(self, problem, seed, **given):
        rng = np.random.default_rng(seed)
        self.problem, self.tensors, self.inputs = problem, problem.operands, problem.operands.inputs
        drawn = {name: rng.normal(size=each.shape) for name, each in self.tensors.items()}
        per_channel = rng.normal(size=(2, problem.channels, *[1] * (len(problem.shape) - 2)))
        drawn["x"] = drawn["x"] * np.exp(per_channel[0] / 2) + 2 * per_channel[1]
        drawn |= {name: np.exp(drawn[name] / 2) for name in drawn.keys() & {"running_var", "inv_std"}} | given
        self.values = {
            name: decode(encode(drawn[name], each.dtype)) if each.is_read else np.full(each.shape, np.nan)
            for name, each in self.tensors.items()
        }
        read = {name: self.values[name] for name, each in self.tensors.items() if each.is_read}
        with np.errstate(all="ignore"):
            self.expected = reference.results(problem, read, MOMENTUM)
            self.bounds = sampling.bounds(problem, read, self.expected)

    def assert_right(self, output, actual, name, tf32):
        expected, finite = self.expected[output], np.isfinite(self.expected[output])
        assert (np.isfinite(actual) == finite).all(), f"{name}: {output} is not finite elsewhere, for {self.problem!r}"
        shares = np.abs(actual[finite] - expected[finite]) / (self.bounds[output][finite] + 1e-300)
        assert not (shares > 1).any(), f"{name}: {output} is off by {shares.max():.3g} bounds, for {self.problem!r}"


def programs_of(problem, device, seed=0):
    """Yields the split program, and a resident one with a random tiling and less shared memory than it could use."""
    yield "norm:split", programs.split(problem, walk_for(problem, is_resident=False), device)
    rng, walk = random.Random(seed), walk_for(problem, is_resident=True)
    limits = replace(device.limits, shared_bytes_per_block=rng.choice([24 << 10, 64 << 10]))
    if problem.training and (tilings := list(resident_tilings(problem, walk, limits))):
        tiling = rng.choice(tilings)
        yield f"norm:resident {tiling}", programs.resident(problem, walk, tiling, device)


def check_norm(problem, seed, device, memory=None, **given):
    """Both programs are right, and on a GPU repeat bit for bit. The host runs each twice anyway."""
    oracle = NormOracle(problem, seed, **given)
    with device.current():
        for name, program in programs_of(problem, device, seed):
            runs = [
                check_program(program, name, oracle, device, memory)
                for _ in range(1 if memory in (None, device) else 2)
            ]
            assert runs[0] == runs[-1], f"{name} does not repeat for {problem!r}"


def check_non_finite(problem, seed, device, memory=None):
    """A NaN or Inf in x or dy stays in its set."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=problem.shape)
    values[tuple(rng.integers(problem.shape))] = np.nan
    values[0, 1].flat[-1] = np.inf
    check_norm(problem, seed, device, memory, **{"dy" if problem.is_backward else "x": values})


def check_large_mean(problem, device, memory=None):
    """The first value is an outlier too, which would spoil sums that are all shifted by it."""
    x = 3000 + np.random.default_rng(0).normal(size=problem.shape)
    x[0].reshape(problem.channels, -1)[:, 0] = 3030
    check_norm(problem, 0, device, memory, x=x)


def check_small_mean(problem, host):
    """A GPU's threads sum few values each. Their means are far larger than the set's, and must leave no rounding."""
    oracle = NormOracle(problem, 0, x=np.random.default_rng(0).normal(size=problem.shape))
    oracle.bounds["mean"] = np.full_like(oracle.bounds["mean"], 0.1 * np.finfo(np.float32).eps)
    with mock.patch.object(host, "limits", described_h100().limits):
        program = programs.split(problem, walk_for(problem, is_resident=False), host)
        check_program(program, "norm:split", oracle, host, host)


def check_verification(problem, device):
    """The kernels pass `verify`, and a reference that is off by one percent makes them fail."""
    options = Options(verify=True)
    testbed = new_testbed(RawKind(), options, device, 0)
    assert choose(Norm(problem), options, device, testbed).name.startswith("norm:")
    results = reference.results
    spoiled = mock.patch.object(reference, "results", lambda *given: {k: 1.01 * v for k, v in results(*given).items()})
    with spoiled, pytest.raises(NotSupportedError, match="wrong"):
        choose(Norm(replace(problem, eps=0.1)), options, device, testbed)
