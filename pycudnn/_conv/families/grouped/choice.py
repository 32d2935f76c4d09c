"""Picks a tiling for a product, whatever its sizes, and then a box for the sizes at hand."""

import math
from dataclasses import replace
from functools import lru_cache, partial

from pycudnn._conv.families.grouped import cost, space
from pycudnn._conv.families.grouped.boxes import Boxing, Sizes
from pycudnn._conv.families.grouped.product import Product
from pycudnn._conv.families.grouped.tiling import Tiling
from pycudnn._conv.families.rankings import cached_on_disk
from pycudnn._core.cache import Cache
from pycudnn._core.strides import ceil_div
from pycudnn._gpu.device import Limits

_RANKED = 4
# A tiling is ranked by its times on a small and a large image, in batches of about so many elements of x and y.
_GROUPED_SIDES, _DENSE_SIDES = (14, 56), (56, 224)
_TYPICAL_ELEMENTS = 2**25
_TYPICAL_DEPTH = 8

_rankings = Cache[tuple[Tiling, ...]](1024, "grouped tilings")


def ranked_tilings(product: Product, limits: Limits) -> tuple[Tiling, ...]:
    """Returns the best few tilings, or none if the kernels cannot take the product."""
    # Layers that share a store's entry must get the same names.
    plain = replace(product, task=product.task.bare.altered(w_channels_last=product.task.channels_last))
    key = "grouped", plain, limits

    def recalled() -> tuple[Tiling, ...]:
        ranked = cached_on_disk(key, partial(_rank, plain, limits), partial(Tiling.of, plain))
        return tuple(replace(tiling, product=product) for tiling in ranked)

    return _rankings.get_or_build((product, limits), recalled)


def best_boxing(tiling: Tiling, sizes: Sizes, registers: int, limits: Limits) -> tuple[float, Boxing | None]:
    """Returns the best boxing after its predicted cycles. It is None if no box fits shared memory."""
    best: tuple[float, Boxing | None] = math.inf, None
    for boxing in space.boxings(tiling, sizes, limits):
        if (cycles := cost.predicted_cycles(boxing, limits, boxing.resident_blocks(registers, limits))) < best[0]:
            best = cycles, boxing
    return best


def likely_boxing(tiling: Tiling, sizes: Sizes, registers: int, limits: Limits) -> Boxing | None:
    """Returns a boxing like the best for a large image, which spares comparing boxes."""
    if model := _best_for_a_large_image(tiling, registers, limits):
        boxing = Boxing(tiling, sizes, space.box_like(model.box, sizes))
        if boxing.shared_bytes <= limits.shared_bytes_per_block:
            return boxing
    return best_boxing(tiling, sizes, registers, limits)[1]


@lru_cache(256)
def _best_for_a_large_image(tiling: Tiling, registers: int, limits: Limits) -> Boxing | None:
    return best_boxing(tiling, _typical_sizes(tiling.product)[-1], registers, limits)[1]


def _rank(product: Product, limits: Limits) -> list[Tiling]:
    typical = _typical_sizes(product)
    times = {
        tiling: math.prod(best_boxing(tiling, sizes, tiling.registers, limits)[0] for sizes in typical)
        for tiling in space.tilings(product, limits)
    }
    return sorted((tiling for tiling, time in times.items() if time < math.inf), key=times.__getitem__)[:_RANKED]


def _typical_sizes(product: Product) -> list[Sizes]:
    return [_sizes_at(product, side) for side in (_GROUPED_SIDES if product.groups > 1 else _DENSE_SIDES)]


def _sizes_at(product: Product, side: int) -> Sizes:
    task = product.task
    sides = (_TYPICAL_DEPTH, side, side)[-len(task.axes) :]
    axes = (axis._replace(x_size=size * axis.stride, y_size=size) for axis, size in zip(task.axes, sides, strict=True))
    sample = replace(task, axes=tuple(axes))
    return Sizes.of(replace(sample, batch=ceil_div(_TYPICAL_ELEMENTS, sample.x.size + sample.y.size)), product)
