"""A `CausalTask` has the operands of one causal convolution as its kernels see them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from struct import pack

from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._core.operands import Strided
from pycudnn._gpu.launch.program import Argument, Slot
from pycudnn._gpu.source import C_TYPES, Constant

BATCH, CHANNEL, TOKEN = range(3)


@dataclass(frozen=True)
class CausalTask:
    # By name, each with the three axes (batch, channel, token). One that the array lacks has size 1.
    forms: Mapping[str, Strided]
    silu: bool = False
    dilation: int = 1

    @property
    def x(self) -> Strided:
        return self.forms["x"]

    @property
    def width(self) -> int:
        return self.forms["weight"].shape[TOKEN] if "weight" in self.forms else 1

    @property
    def sequences(self) -> int:
        return self.forms["cu_seqlens"].shape[TOKEN] - 1 if "cu_seqlens" in self.forms else self.x.shape[BATCH]

    @property
    def sums_per_channel(self) -> int:
        return self.width + ("bias" in self.forms)

    def c_type(self, name: str, default: str = "int32") -> str:
        return C_TYPES[self.forms[name].dtype if name in self.forms else default]

    def macros(self) -> dict[str, Constant]:
        """Returns the macros of causal.cuh."""
        types = {"T": "x", "WEIGHT_T": "weight", "BIAS_T": "bias"}
        return {
            **{macro: self.c_type(name, self.x.dtype) for macro, name in types.items()},
            "WIDTH": self.width,
            "DILATION": self.dilation,
            "SILU": self.silu,
            "BIAS": "bias" in self.forms,
        }

    def slots(self, *names: str) -> list[Argument]:
        """Returns each operand's slot, or a null pointer for one that is absent."""
        return [Slot(name) if name in self.forms else 0 for name in names]

    def strides(self, *names: str) -> bytes:
        return b"".join(pack("3q", *(self.forms[name].strides if name in self.forms else (0, 0, 0))) for name in names)

    def run(self, name: str, axis: int, most: int) -> int:
        """Returns how many neighbours along an axis one aligned access can take, anywhere in the operand."""
        form = self.forms[name]
        if form.strides[axis] != 1:
            return 1
        others = (stride for other, stride in enumerate(form.strides) if other != axis)
        return math.gcd(most, form.alignment // ITEMSIZE[form.dtype], form.shape[axis], *others)
