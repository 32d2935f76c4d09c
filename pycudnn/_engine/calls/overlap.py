"""Checks on every call that no output shares memory with another operand."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.strides import array_at
from pycudnn._engine.calls.arguments import Arguments
from pycudnn.errors import ArgumentError


class OverlapGuard:
    def __init__(self, arguments: Arguments, outputs: Collection[int]) -> None:
        """`outputs` are the positions in the call of the outputs that the caller gave."""
        self._labels = tuple(arguments.labels.values())
        self._forms = {at: arguments.given[name] for at, name in enumerate(arguments.arrays) if name in arguments.given}
        # Two spans meet if the difference of their addresses lies strictly between these bounds.
        spans = self._spans if outputs else {}
        self._pairs = tuple(
            (out, other, spans[other][0] - spans[out][1], spans[other][1] - spans[out][0])
            for out in spans.keys() & outputs
            for other in spans
            if other not in outputs or other < out
        )

    @cached_property
    def _spans(self) -> dict[int, tuple[int, int]]:
        return {at: form.span for at, form in self._forms.items() if 0 not in form.shape}

    def check(self, addresses: list[int]) -> None:
        for out, other, low, high in self._pairs:
            # Interleaved slices of one array lie in one span and yet share nothing.
            if low < addresses[out] - addresses[other] < high and self._share_memory(addresses, out, other):
                raise ArgumentError(f"{self._labels[out]} overlaps {self._labels[other]}")

    def check_workspace(self, address: int, nbytes: int, addresses: list[int]) -> None:
        for at, (low, high) in self._spans.items():
            if addresses[at] + low < address + nbytes and address < addresses[at] + high:
                raise ArgumentError(f"workspace overlaps {self._labels[at]}")

    def _share_memory(self, addresses: list[int], *pair: int) -> bool:
        forms = ((addresses[at], self._forms[at]) for at in pair)
        first, second = (array_at(at, form.shape, form.strides, f"u{ITEMSIZE[form.dtype]}") for at, form in forms)
        return bool(np.shares_memory(first, second))
