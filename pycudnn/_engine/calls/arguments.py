"""`Arguments` holds and checks what the first call of its kind brings."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pycudnn._arrays.kind import Form, Kind
from pycudnn._core.dtypes import FLOATS, INTEGERS, ITEMSIZE, dtype_name
from pycudnn._core.operands import MAX_ALIGNMENT, Operands, Strided
from pycudnn._core.strides import overlaps_itself
from pycudnn._engine.tiering import Upgrade
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.options import Options


@dataclass(frozen=True)
class Arguments:
    """Holds the arguments of a call that is being bound. Nothing may keep it, since a `Call` outlives the arrays."""

    # The keys are the operands' names, in the order of the call. An optional input or an output may be None.
    arrays: Mapping[str, Any]
    # Errors name the arrays by these.
    labels: Mapping[str, str]
    kind: Kind
    # Whatever else the function takes.
    keywords: Any
    alpha: float
    beta: float
    stream: int | None
    options: Options
    # The names of those that hold integers.
    indices: Collection[str] = ()
    # This is the call's key in the cache: what it has beside the arrays, and then their forms.
    key: tuple[Hashable, tuple[Form | None, ...]] = (None, ())
    # A call of this kind may have run before, so a capture is no reason to refuse it.
    is_warm: bool = False
    # This is the upgrade of the call that the new one is to replace.
    upgrade: Upgrade | None = None

    @cached_property
    def given(self) -> dict[str, Strided]:
        return {name: self._described(name, array) for name, array in self.arrays.items() if array is not None}

    @cached_property
    def device(self) -> int | None:
        (first, device), *others = ((self.labels[name], each.device) for name, each in self.given.items())
        for label, other in others:
            if other != device:
                raise ArgumentError(
                    f"{label} is on device={device_name(other)} but {first} is on device={device_name(device)}"
                )
        return device

    def check(self, operands: Operands) -> None:
        for name, given in self.given.items():
            label, operand = self.labels[name], operands[name]
            if given.dtype != operand.dtype:
                raise ArgumentTypeError(f"{label}.dtype={given.dtype!r} must be {operand.dtype!r}")
            if given.shape != operand.shape:
                raise ArgumentError(f"{label}.shape={given.shape} must be {operand.shape}")
            if operand.is_written and given.read_only:
                raise ArgumentError(f"{label} is read-only")
            if operand.is_written and overlaps_itself(given.shape, given.strides):
                raise ArgumentError(f"{label} overlaps itself: shape={given.shape}, strides={given.strides}")
        for name in operands.outputs:
            if self.beta and name not in self.given:
                raise ArgumentError(f"a nonzero beta needs an out for {name} to add to")

    def _described(self, name: str, array: Any) -> Strided:
        label = self.labels[name]
        strided, address = self.kind.describe(label, array), self.kind.address(array)
        dtype_name(f"{label}.dtype", strided.dtype, INTEGERS if name in self.indices else FLOATS)
        if 0 in strided.shape:
            return strided
        if not address:
            raise ArgumentError(f"{label} has shape={strided.shape} but no memory: its address is 0")
        if address % ITEMSIZE[strided.dtype]:
            raise ArgumentError(f"{label} is at address {address:#x}, which is misaligned for {strided.dtype}")
        return strided._replace(alignment=math.gcd(address, MAX_ALIGNMENT))


def device_name(device: int | None) -> str:
    return "'cpu'" if device is None else f"'cuda:{device}'"
