"""`Repacking` is the copy that binding adds for an operand in another layout, as an operation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from pycudnn._core.operands import Access, Operand, Operands, Strided
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.operation import MINIATURE_BYTES, Choose, Expectation, Operation, Readable, Sample, Values
from pycudnn._engine.positions import sample_positions
from pycudnn._gpu.device import Device, Limits
from pycudnn._gpu.launch.copying import copy
from pycudnn.options import Options


@dataclass(frozen=True)
class Repacking(Operation):
    source: Strided
    target: Strided

    def __str__(self) -> str:
        return f"a copy of shape={self.source.shape} from strides={self.source.strides} to {self.target.strides}"

    @cached_property
    def operands(self) -> Operands:
        source = Operand("source", self.source.shape, self.source.dtype, aligned=False, in_place=True)
        return Operands.of((source, source._replace(name="target", access=Access.WRITE)))

    def form_of(self, name: str) -> Strided:
        return self.source if name == "source" else self.target

    def candidates(self, options: Options, device: Device, choose: Choose) -> Iterator[Candidate]:
        yield self.candidate(device)

    def candidate(self, device: Device) -> Candidate:
        return Candidate("copy", partial(copy, self.source, self.target, device))

    def results(self, inputs: Mapping[str, Values], alpha: float) -> Mapping[str, Values]:
        return {"target": inputs["source"]}

    def samples(self, inputs: Mapping[str, Readable], is_brief: bool) -> Iterator[Sample]:
        shape, source = self.source.shape, inputs["source"]
        positions = sample_positions(shape, shape[1], is_brief) if len(shape) > 1 and all(shape) else None
        yield Sample(
            [Expectation("target", positions, source.read_all() if positions is None else source.read(positions))]
        )

    def miniature(self, options: Options, limits: Limits) -> Operation:
        """Halves the batch. At least two samples stay, since an axis of size 1 would drop out of the kernel."""
        (batch, *rest), forms = self.source.shape, (self.source, self.target)
        if batch < 4 or sum(form.span[1] - form.span[0] for form in forms) <= MINIATURE_BYTES:
            return self
        return Repacking(*(form._replace(shape=(batch // 2, *rest)) for form in forms)).miniature(options, limits)
