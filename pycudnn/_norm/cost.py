"""Estimates how long a norm's kernels take, in microseconds, to choose between them."""

from pycudnn._gpu.device import Limits
from pycudnn._norm.problem import NormProblem
from pycudnn._norm.tiling import Tiling, Walk


def split_us(problem: NormProblem, limits: Limits) -> float:
    return 6 + problem.nbytes * (5 if problem.is_backward else 3) / (21_000 * limits.multiprocessors)


def resident_us(problem: NormProblem, walk: Walk, tiling: Tiling, limits: Limits) -> float:
    blocks = tiling.launch_shape.blocks
    passes = (3 + 2 * tiling.first_kept / tiling.turns) if problem.is_backward else 2 + tiling.first_kept / tiling.turns
    narrow = max(4 / tiling.across, 1) if walk.across_columns and tiling.slabs > 1 else 1
    return (
        3
        + 0.1 * tiling.turns
        + problem.nbytes * passes * narrow / min(21_000 * limits.multiprocessors, 45_000 * blocks)
    )
