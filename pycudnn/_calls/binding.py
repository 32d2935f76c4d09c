"""`Binding`: the operands of a call, checked against the problem that they pose."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pycudnn._arrays.kind import Kind, Operand
from pycudnn._dtypes import ITEMSIZE
from pycudnn._steps.elementwise import Strided
from pycudnn._strides import array_at, byte_span, is_packed, overlaps_itself
from pycudnn._task import MAX_ALIGNMENT, Tensor, problem_operands, unused_inputs
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import Problem

# Only our own kernels touch these, one element at a time, so their alignment does not matter.
BIASES = ("bias", "db", "ddb")


class Argument(NamedTuple):
    """An array of a call. `label` is what errors call it."""

    label: str
    operand: Operand
    alignment: int

    @classmethod
    def of(cls, label: str, array: Any, kind: Kind) -> "Argument":
        operand, address = kind.describe(label, array), kind.address(array)
        if 0 in operand.shape:
            return cls(label, operand, MAX_ALIGNMENT)
        if not address:
            raise ArgumentError(f"{label} has shape={operand.shape} but no memory: its address is 0")
        if address % ITEMSIZE[operand.dtype]:
            raise ArgumentError(f"{label} is at address {address:#x}, which is misaligned for {operand.dtype}")
        return cls(label, operand, math.gcd(address, MAX_ALIGNMENT))

    def is_packed(self, channels_last: bool) -> bool:
        return is_packed(self.operand.shape, self.operand.strides, channels_last)


@dataclass(frozen=True)
class Binding:
    problem: Problem
    # By the problem's names. An output is missing if the call is to allocate it, an input if it is unused.
    arguments: Mapping[str, Argument]
    # The outputs as the caller gets them, whose layout need not be the one that is computed in.
    results: Mapping[str, Tensor]

    @property
    def operands(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The inputs and the outputs as they are computed, in the order in which they are passed."""
        return problem_operands(self.problem)

    @property
    def unused(self) -> set[str]:
        """The inputs that are never read."""
        return unused_inputs(self.problem)

    def __post_init__(self) -> None:
        inputs, outputs = self.operands
        for name, (label, operand, _) in self.arguments.items():
            expected = (inputs | outputs)[name]
            if operand.dtype != expected.dtype:
                raise ArgumentTypeError(f"{label}.dtype={operand.dtype!r} must be {expected.dtype!r}")
            if operand.shape != expected.shape:
                raise ArgumentError(f"{label}.shape={operand.shape} must be {expected.shape}")
            if name in outputs and operand.read_only:
                raise ArgumentError(f"{label} is read-only")
            if name in outputs and overlaps_itself(operand.shape, operand.strides):
                raise ArgumentError(f"{label} overlaps itself: shape={operand.shape}, strides={operand.strides}")

    def memory_forms(self) -> dict[str, Strided]:
        """How each array lies in memory, those still to be allocated included."""
        given = {name: Strided(*argument.operand[:3]) for name, argument in self.arguments.items()}
        return {name: Strided.of(tensor) for name, tensor in self.results.items()} | given


def common_device(arguments: Mapping[str, Argument]) -> int | None:
    first, *others = arguments.values()
    for other in others:
        if other.operand.device != first.operand.device:
            raise ArgumentError(
                f"{other.label} is on device={device_name(other.operand.device)} but "
                f"{first.label} is on device={device_name(first.operand.device)}"
            )
    return first.operand.device


def device_name(device: int | None) -> str:
    return "'cpu'" if device is None else f"'cuda:{device}'"


class OverlapGuard:
    """Checks on every call that no output shares memory with another operand."""

    def __init__(self, arguments: Mapping[int, Argument], outputs: frozenset[int]) -> None:
        """Both are indexed by the position of an operand's address."""
        self._arguments = arguments
        spans = {
            slot: byte_span(operand.shape, operand.strides, ITEMSIZE[operand.dtype])
            for slot, (_, operand, _) in arguments.items()
            if 0 not in operand.shape
        }
        self._spans = spans
        # Two spans meet if the difference of their addresses lies strictly between these bounds.
        self._pairs = tuple(
            (out, other, spans[other][0] - spans[out][1], spans[other][1] - spans[out][0])
            for out in outputs & spans.keys()
            for other in spans
            if other not in outputs or other < out
        )

    def check(self, addresses: list[int]) -> None:
        for out, other, low, high in self._pairs:
            if low < addresses[out] - addresses[other] < high:
                self._check_exactly({slot: addresses[slot] for slot in (out, other)})

    def check_apart(self, label: str, address: int, nbytes: int, addresses: list[int]) -> None:
        for slot, (low, high) in self._spans.items():
            if addresses[slot] + low < address + nbytes and address < addresses[slot] + high:
                raise ArgumentError(f"{label} overlaps {self._arguments[slot].label}")

    def _check_exactly(self, addresses: dict[int, int]) -> None:
        """Interleaved slices of one array lie in one span and yet share nothing."""
        out, other = (self._arguments[slot] for slot in addresses)
        written, neighbour = (
            array_at(address, operand.shape, operand.strides, f"u{ITEMSIZE[operand.dtype]}")
            for address, (_, operand, _) in zip(addresses.values(), (out, other), strict=True)
        )
        if np.shares_memory(written, neighbour):
            raise ArgumentError(f"{out.label} overlaps {other.label}")
