import math

import numpy as np
import pytest

import pycudnn
from pycudnn._conv import sampling
from pycudnn.problem import DIRECTIONS
from tests.support.faults import check_faults_are_caught
from tests.support.host_device import host_device
from tests.support.oracle import evaluate
from tests.support.problems import random_problem


def _check_faults():
    host_device()
    check_faults_are_caught("heuristic")


def test_wrong_stray_and_unrepeatable_candidates_are_never_chosen(sanitized):
    sanitized(_check_faults)


def _verified_and_plain_choice(problem):
    host_device()
    return [pycudnn.Plan(problem, pycudnn.Options(verify=verify), device=0).algorithm for verify in (True, False)]


@pytest.mark.seeds(16)
def test_right_candidates_pass(sanitized, seed):
    problem = random_problem(seed, seed < 8, DIRECTIONS, dtype=("float32", "bfloat16")[seed % 3 == 0])
    verified, plain = sanitized(_verified_and_plain_choice, problem)
    assert verified == plain


def reader(array):
    by_position = np.moveaxis(array, 1, -1)
    return lambda positions: by_position[tuple(positions.T)] * (positions[:, :1] >= 0)


@pytest.mark.seeds(40)
def test_sampled_expectations_agree_with_the_reference(seed):
    problem, rng = random_problem(seed, seed % 2), np.random.default_rng(seed)
    shapes = {"x": problem.x_shape, "w": problem.w_shape, "dy": problem.y_shape}
    values = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    for output, source, shape in (("y", "x", problem.y_shape), ("dx", "dy", problem.x_shape)):
        positions = sampling.sample_positions(shape, math.prod(problem.w_shape))
        expected = sampling.sums_at(problem, output, positions, reader(values[source]), values["w"]).sums
        np.testing.assert_allclose(expected, reader(evaluate(problem, output, values))(positions), rtol=0, atol=1e-11)
    positions = sampling.sample_positions(problem.y_shape, math.prod(problem.w_shape))[::3]
    rows, sparse = reader(values["dy"])(positions), np.zeros(problem.y_shape)
    np.moveaxis(sparse, 1, -1)[tuple(positions.T)] = rows
    expected = sampling.filter_gradient(problem, positions, rows, reader(values["x"])).sums
    np.testing.assert_allclose(expected, evaluate(problem, "dw", values | {"dy": sparse}), rtol=0, atol=1e-10)


def test_a_large_tensor_is_sampled_at_its_corners_and_borders():
    problem = pycudnn.Problem((100, 2, 5000, 7000), (2, 2, 1, 1), dtype="float32")
    positions = sampling.sample_positions(problem.y_shape, math.prod(problem.w_shape))
    assert len(positions) < 5000
    assert {(0, 0, 0), (99, 0, 6999), (99, 4999, 6999)} <= set(map(tuple, positions.tolist()))
    assert min((positions[:, axis] == edge).sum() for axis, edge in ((0, 99), (1, 0), (1, 4998), (2, 6999))) > 50
