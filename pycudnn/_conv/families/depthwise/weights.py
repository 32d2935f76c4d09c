"""Holds the weights of cost.py and banded_cost.py, as tools/tune/kernels.py fitted them on an H200.

Each has a value for contiguous tensors and one for channels-last: with one for both, the picks are slower.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

Weights = TypeVar("Weights")

TILED = {
    "product": (1.02, 1.01),
    "long_code": (0.0137, 0.0301),
    "deep": (0.14, 0.0925),
    "conversion": (1.02, 1.56),
    "access": (0.643, 1.66),
    "check": (2.2, 1.06),
    "sweep": (47.8, 15.1),
    "chunk": (16.9, 7.86),
    "awkward_chunk": (41.3, 47.7),
    "item": (30.1, 107.0),
    "weight_load": (3.35, 1.7),
    "few_warps": (2.0, 1.67),
    "few_blocks": (0.153, 0.000739),
    "warp_skew": (0.645, 0.737),
    "block_skew": (0.0223, 0.068),
    "imbalance": (0.892, 0.957),
    "shared": (1.01, 0.895),
    "read_byte": (0.0451, 0.0453),
    "written_byte": (0.0575, 0.0611),
    "halo_byte": (0.0121, 7.79e-05),
    "torn_sector": (8.49, 0.986),
    "torn_line": (0.423, 0.817),
    "staged_mib": (1.01, 0.823),
    "drift": (0.0641, 0.0452),
    "own_read_byte": (0.0292, 0.00687),
    "own_written_byte": (0.0458, 0.0358),
    "round_trip": (1020.0, 2340.0),
    "overlap": (4.5, 3.0),
    "last_wave_gap": (0.0508, 0.0493),
    "ramp": (0.918, 0.37),
    "unbuffered": (0.473, 0.432),
    "refill": (0.00756, 0.0196),
    "reduced_value": (0.0587, 0.0303),
    "partial_sum": (0.486, 0.506),
    "serial_sum": (2.97, 29.8),
    "fold": (4260.0, 1880.0),
    "fold_step": (415.0, 604.0),
    "conflict": (0.225, 0.0178),
    "wave": (149.0, 231.0),
    "lone_wave": (2220.0, 891.0),
    "second_wave": (478.0, 1270.0),
    "code": (118.0, 1110.0),
    "launch": (2890.0, 2860.0),
}

BANDED = {
    "product": (1.06, 0.95),
    "row_load": (2.06, 2.92),
    "replay": (1.55, 1.59),
    "band_load": (0.721, 0.583),
    "output_octet": (0.139, 1.94),
    "diagonal_sum": (1.75, 3.92),
    "access": (1.7, 1.23),
    "turn": (4.51, 5.69),
    "lone_step": (1.83, 2.36),
    "few_warps": (2.77, 2.26),
    "run": (1.9, 1.13),
    "narrow_byte": (0.00376, 0.0146),
    "byte": (0.048, 0.0536),
    "overlap": (1.87, 1.88),
    "few_blocks": (0.0654, 0.00772),
    "ramp": (1.39, 1.47),
    "band_word": (0.0761, 0.106),
    "partial_sum": (0.494, 1.02),
    "wave": (1810.0, 2800.0),
    "barrier": (70.1, 71.8),
    "lone_barrier": (412.0, 917.0),
    "fold": (4030.0, 3110.0),
    "launch": (1380.0, 78.0),
}


def by_layout(kind: Callable[..., Weights], table: Mapping[str, tuple[float, float]]) -> dict[bool, Weights]:
    """Returns the weights by whether a task is channels-last."""
    return {last: kind(**{name: values[last] for name, values in table.items()}) for last in (False, True)}
