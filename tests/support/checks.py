"""Checks that run alike on the host and on a GPU."""

import math
import random
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pycudnn import NotSupportedError
from pycudnn._arrays.raw import RawKind
from pycudnn._conv.families.depthwise import banded, tiled
from pycudnn._conv.families.depthwise.banded_space import bandings, can_be_banded
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import TRANSPOSED_NAMES, lower
from pycudnn._engine.calls.call import new_testbed
from pycudnn._engine.search import choose
from pycudnn._engine.search.result import attempt
from pycudnn._engine.search.verification import Verifier
from pycudnn.options import Options
from pycudnn.problem import DIRECTIONS
from tests.support.harness import check_program, oracle_for
from tests.support.problems import large_filter_problem, random_problem, random_tiling, with_random_epilogue
from tests.support.slices import check_in_place, random_slices


def check_family(problem, seed, family, device, memory=None, most=None, non_finite=(), **more_options):
    """Checks that each usable candidate of a family is right, and repeats if it says so. Returns their names."""
    options = Options(algorithm=family, allow_tf32=True, **more_options)
    oracle, operation = oracle_for(problem, seed, non_finite), Convolution(problem)
    names, failures, refusals = [], [], []
    with device.current():
        for candidate in operation.candidates(options, device, partial(choose, device=device, testbed=None)):
            # An engine comes with dozens of tile shapes; a few of each will do.
            if candidate.family == "graph" and sum(_engine(name) == _engine(candidate.name) for name in names) >= 3:
                continue
            trial = attempt(candidate, options, device)
            if trial.program and candidate.suspect:
                trial = Verifier(operation, new_testbed(RawKind(), options, device, 0)).verified(trial)
            result, program, is_coarse = trial.result, trial.program, trial.is_coarse
            assert result.status != "failed", result
            if program is None:
                refusals.append(f"{result.name}: {result.reason}")
                continue
            try:
                runs = (
                    check_program(program, result.name, oracle, device, memory, is_coarse)
                    for _ in range(1 + result.deterministic)
                )
                assert len(set(map(tuple, runs))) == 1, f"{result.name} does not repeat for {problem}"
            except AssertionError as failure:
                failures.append(str(failure))
            names.append(result.name)
            if len(names) == most:
                break
    assert not failures, "\n".join(failures)
    assert names, f"nothing applies to {problem}: {refusals}"
    return names


def _engine(name):
    return re.sub(r",k\d+=-?\d+", "", name)


def check_random_tiling(
    seed, device, memory=None, with_epilogue=False, for_any_size=False, on_slices=False, non_finite=()
):
    """Checks one tiling, drawn from the whole space, of one random depthwise problem."""
    for attempt_seed in range(seed, seed + 100 * 3200, 3200):  # Keeps the direction, layout and dtype.
        problem = random_problem(attempt_seed, depthwise=True, directions=DIRECTIONS)
        if with_epilogue:
            problem = with_random_epilogue(random_problem(attempt_seed, True, ("forward",)), seed)
        elif problem.direction in ("backward_filter", "backward"):
            problem = random_problem(attempt_seed, True, DIRECTIONS, transposed=False, output_padding=0)
        task = lower(problem)
        with suppress(NotSupportedError):  # It spills registers.
            if tiling := random_tiling(task, device.limits, seed, for_any_size):
                program = tiled.build(task, tiling, device)
                break
    program = program.bound(**TRANSPOSED_NAMES) if problem.transposed else program
    scales = seed // (3 if with_epilogue else 32)
    name, oracle = f"depthwise:{tiling.name}", oracle_for(problem, scales, non_finite)
    if on_slices:
        check_in_place(program, name, oracle, random_slices(problem, seed), device, memory)
    else:
        check_program(program, name, oracle, device, memory)


def first_that_builds(bandings, task, device, partitions=None):
    for banding in bandings:
        with suppress(NotSupportedError):  # It spills registers.
            return banding, banded.build(task, banding, device, partitions)
    raise AssertionError("every banding spills registers")


def check_random_banding(seed, device, memory=None, with_epilogue=False, on_slices=False, non_finite=()):
    """Checks one banding, drawn from the whole space, of one random problem with a large filter."""
    problem = large_filter_problem(seed)
    if memory in (None, device) and math.prod(problem.w_shape) > 20_000:
        # The host takes over ten seconds a sample for these.
        problem = replace(problem, x_shape=(1, *problem.x_shape[1:]))
    if with_epilogue:
        problem = with_random_epilogue(problem, seed)
        problem = replace(problem, accumulate=problem.accumulate and not problem.residual)
    task = lower(problem)
    assert can_be_banded(task, device.limits)
    drawn = list(bandings(replace(task, batch=(1, 6, 32, 128)[seed % 7 % 4]), device.limits))
    banding, program = first_that_builds(random.Random(seed).sample(drawn, len(drawn)), task, device)
    program = program.bound(**TRANSPOSED_NAMES) if problem.transposed else program
    name, oracle = f"depthwise:{banding.name}", oracle_for(problem, seed // 12, non_finite)
    if on_slices:
        access_bytes = 2 * max(banding.window.vector, banding.tile.vector)
        check_in_place(program, name, oracle, random_slices(problem, seed, access_bytes), device, memory)
    else:
        check_program(program, name, oracle, device, memory)
