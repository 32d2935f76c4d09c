"""Ranks the tilings of a task by their predicted time.

Predicting them all would take longer than compiling one. So tiles are sifted first, then blocks, then stages.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from pycudnn._conv.families.depthwise import cost, space
from pycudnn._conv.families.depthwise.tiling import ThreadTile, Tiling
from pycudnn._conv.families.rankings import cached_on_disk
from pycudnn._conv.task import Task
from pycudnn._core.cache import Cache
from pycudnn._gpu.device import Limits

# (threads per block, tiles per thread)
BLOCKS = ((128, 1), (64, 1), (256, 1), (128, 2), (64, 4), (128, 4), (512, 1), (256, 4))
STAGES = (2, 1, 3)
# Tiles are sifted with these blocks, or with the frugal ones if these do not fit.
_USUAL_BLOCKS = ((128, 1), (256, 1))
_FRUGAL_BLOCKS = ((64, 1), (128, 4))
_TILES_RANKED = 6

_rankings = Cache[tuple[Tiling, ...]](1024, "tilings")


def ranked_tilings(task: Task, limits: Limits) -> tuple[Tiling, ...]:
    """Returns the best block for each of the best few thread tiles, if the tiled kernel can take the task."""
    if not space.can_be_tiled(task):
        return ()
    typical = space.size_class(task)
    key = "tilings", typical, limits
    return _rankings.get_or_build(
        key, lambda: cached_on_disk(key, partial(_rank, typical, limits), partial(space.tiling_of, typical))
    )


def all_tilings(task: Task, limits: Limits) -> Iterator[Tiling]:
    """Yields every tiling that a ranking could hold."""
    tiles = space.thread_tiles(space.size_class(task)) if space.can_be_tiled(task) else ()
    for tile, block, stages in itertools.product(tiles, BLOCKS, STAGES):
        yield from (tiling for tiling in space.tilings(tile, *block, stages) if space.fits(tiling, limits))


def predicted_cycles(tiling: Tiling, task: Task, limits: Limits) -> float:
    return cost.best_grid(tiling, task, limits, tiling.resident_blocks(limits))[0]


def _rank(task: Task, limits: Limits) -> tuple[Tiling, ...]:
    ranked_for = space.ranking_task(task)

    @cache
    def cycles(tiling: Tiling) -> float:
        return predicted_cycles(tiling, ranked_for, limits)

    def best(tilings: Iterable[Tiling], count: int) -> list[Tiling]:
        return sorted(dict.fromkeys(tiling for tiling in tilings if space.fits(tiling, limits)), key=cycles)[:count]

    def blocks(tile: ThreadTile, shapes: Iterable[tuple[int, int]], every_width: bool = True) -> Iterator[Tiling]:
        """Yields tilings with two stages where those fit, and else with one."""
        for shape in shapes:
            for tiling in space.tilings(tile, *shape, 2, every_width):
                yield tiling if space.fits(tiling, limits) else replace(tiling, stages=1)

    def sift(tile: ThreadTile) -> list[Tiling]:
        return best(blocks(tile, _USUAL_BLOCKS, every_width=False), 1) or best(blocks(tile, _FRUGAL_BLOCKS), 1)

    def refine(tile: ThreadTile) -> list[Tiling]:
        promising = best(blocks(tile, BLOCKS), 3)
        return best((replace(tiling, stages=stages) for tiling in promising for stages in STAGES), 1)

    tiles = (tile for tile in space.thread_tiles(task) if tile.is_unrolled)
    sifted = best((tiling for tile in tiles for tiling in sift(tile)), _TILES_RANKED)
    return tuple(best((tiling for each in sifted for tiling in refine(each.thread)), _TILES_RANKED))
