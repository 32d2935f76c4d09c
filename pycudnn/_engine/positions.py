"""Picks the positions at which a large output is compared with the reference."""

import itertools
import math

import numpy as np

from pycudnn._core.strides import Shape
from pycudnn._engine.operation import Positions

# For a full and for a brief sample, this has the fewest positions, the most, and the products that they may take.
_EFFORTS = {False: (256, 4096, 2**31), True: (64, 1024, 2**23)}


def sample_positions(shape: Shape, products_each: int, is_brief: bool = False) -> Positions:
    """Returns all positions if they are few, and otherwise the corners, many near borders and others at random.

    `products_each` is how many products the reference takes for one position.
    """
    sizes, (fewest, most, products) = (shape[0], *shape[2:]), _EFFORTS[is_brief]
    count = int(np.clip(products // products_each, fewest, most))
    if math.prod(sizes) <= count:
        return np.indices(sizes).reshape(len(sizes), -1).T
    rng = np.random.default_rng(0)
    drawn = rng.integers(sizes, size=(count, len(sizes)))
    inward = np.minimum(rng.geometric(0.5, drawn.shape) - 1, np.subtract(sizes, 1))
    near_border = np.where(rng.random(drawn.shape) < 0.5, inward, np.subtract(sizes, 1) - inward)
    corners = list(itertools.product(*((0, size - 1) for size in sizes)))
    return np.unique(np.vstack([corners, np.where(rng.random(drawn.shape) < 0.3, near_border, drawn)]), axis=0)
