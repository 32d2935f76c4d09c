"""Checks of the kernels that read slices in place, which run alike on the host and on a GPU."""

import random

from pycudnn import Options
from pycudnn._conv.operation import Convolution
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import Strided
from pycudnn._core.strides import fastest_first, round_up
from pycudnn._engine.search import choose
from pycudnn._gpu.launch.in_place import reading_in_place
from tests.support.harness import check_program, oracle_for
from tests.support.problems import random_problem


def with_gaps(operand, alignment, rng):
    """Its outer axes are cut out of longer ones, and some are flipped or change places."""
    first, *outer = fastest_first(len(operand.shape), operand.channels_last)
    if rng.random() < 0.15:
        rng.shuffle(outer)
    unit = alignment // ITEMSIZE[operand.dtype]
    strides, extent = [1] * len(operand.shape), operand.shape[first]
    for axis in outer:
        if rng.random() < 0.45:
            extent = round_up(extent + rng.choice((1, 2, 5, extent)), unit) * rng.choice((1, 1, 1, -1))
        strides[axis], extent = extent, abs(extent) * operand.shape[axis]
    return Strided(operand.shape, tuple(strides), operand.dtype, alignment=alignment)


def random_slices(problem, seed, least_alignment=1):
    """Returns the forms of one or all of its batched inputs, or none if those are too small to be slices."""
    rng, operation = random.Random(seed), Convolution(problem)
    batched = [each for each in operation.operands.inputs.values() if each.batch_axis is not None and each.access]
    alignment = max(rng.choice((16, 16, 8, 4, 2)), least_alignment, ITEMSIZE[problem.dtype])
    for _ in range(50):
        chosen = rng.sample(batched, rng.randint(1, len(batched)))
        forms = {each.name: with_gaps(each, alignment, rng) for each in chosen}
        has_gaps = not any(forms[each.name].is_packed(each.channels_last) for each in chosen)
        if has_gaps and operation.slices(forms).keys() == forms.keys():
            return forms
    return {}


def check_in_place(program, name, oracle, forms, device, memory):
    """With inputs of these forms, a program gives the bits that it gives for packed ones."""
    packed = check_program(program, name, oracle, device, memory)
    sliced, in_place = reading_in_place(program, Convolution(oracle.problem).slices(forms))
    # Gaps take room in shared memory, which a few random tilings have nearly filled.
    if not in_place and 2 * program.launches[0].routine.shape.shared_bytes > device.limits.shared_bytes_per_block:
        return
    assert in_place == forms.keys(), f"{name} does not read {forms} in place"
    assert check_program(sliced, f"{name} on {forms}", oracle, device, memory, forms=forms) == packed


def check_bias_gradient_in_place(seed, device, memory=None):
    problem = random_problem(seed, depthwise=seed % 3 == 0, directions=("backward",), need=(False, False, True))
    choice = choose(Convolution(problem), Options(), device, None)
    check_in_place(choice.program, choice.name, oracle_for(problem, seed), random_slices(problem, seed), device, memory)
