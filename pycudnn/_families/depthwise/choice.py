"""Ranks the tilings of a task by their predicted time.

Predicting them all would take longer than compiling one. So tiles are sifted first, then blocks, then stages.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from pycudnn._cache import Cache
from pycudnn._families.depthwise import cost, space
from pycudnn._families.depthwise.tiling import ThreadTile, Tiling
from pycudnn._families.notes import remembered
from pycudnn._runtime.device import Limits
from pycudnn._task import Task

# (threads per block, tiles per thread)
BLOCKS = ((128, 1), (64, 1), (256, 1), (128, 2), (64, 4), (128, 4))
STAGES = (2, 1, 3)
_TILES_RANKED = 6

_rankings = Cache[tuple[Tiling, ...]](1024, "tilings")


def ranked_tilings(task: Task, limits: Limits) -> tuple[Tiling, ...]:
    """The best block for each of the best few thread tiles; none if the tiled kernel cannot take the task."""
    if not space.can_be_tiled(task):
        return ()
    typical = space.size_class(task)
    key = "tilings", typical, limits
    return _rankings.get_or_build(
        key, lambda: remembered(key, partial(_rank, typical, limits), partial(space.tiling_of, typical))
    )


def all_tilings(task: Task, limits: Limits) -> Iterator[Tiling]:
    """Every one that a ranking could hold."""
    tiles = space.thread_tiles(space.size_class(task)) if space.can_be_tiled(task) else ()
    for tile, block, stages in itertools.product(tiles, BLOCKS, STAGES):
        yield from (tiling for tiling in space.tilings(tile, *block, stages) if space.fits(tiling, limits))


def predicted_cycles(tiling: Tiling, task: Task, limits: Limits) -> float:
    return cost.best_grid(tiling, task, limits, tiling.resident_blocks(limits))[0]


def _rank(task: Task, limits: Limits) -> tuple[Tiling, ...]:
    @cache
    def cycles(tiling: Tiling) -> float:
        return predicted_cycles(tiling, task, limits)

    def best(tilings: Iterable[Tiling], count: int) -> list[Tiling]:
        return sorted(dict.fromkeys(tiling for tiling in tilings if space.fits(tiling, limits)), key=cycles)[:count]

    def sift(tile: ThreadTile) -> list[Tiling]:
        usual = space.tilings(tile, *BLOCKS[0], STAGES[0], every_width=False)
        return best(usual, 1) or best(space.tilings(tile, *BLOCKS[1], stages=1), 1)

    def refine(tile: ThreadTile) -> list[Tiling]:
        blocks = [tiling for block in BLOCKS for tiling in space.tilings(tile, *block, stages=1)]
        promising = best(blocks, 3)
        return best((replace(tiling, stages=stages) for tiling in promising for stages in STAGES), 1)

    sifted = best((tiling for tile in space.thread_tiles(task) for tiling in sift(tile)), _TILES_RANKED)
    return tuple(best((tiling for each in sifted for tiling in refine(each.thread)), _TILES_RANKED))
