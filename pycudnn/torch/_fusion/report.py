"""What a fused model says about its convolutions."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_UNSEEN = "it did not run, or could not be traced, as on a tensor subclass or in a loop that branches on a tensor"


class Fusion(NamedTuple):
    # The path of the convolution's weight in the model, without ".weight".
    layer: str
    # Whether a batch norm, or another scale or shift, is folded into the weights.
    batch_norm: bool
    residual: bool
    activation: str | None

    def __str__(self) -> str:
        parts = ["conv", *["batch norm"] * self.batch_norm, *["residual"] * self.residual, self.activation]
        return f"{self.layer}: {' + '.join(filter(None, parts))}"


class Skipped(NamedTuple):
    layer: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.reason}"


class Report(NamedTuple):
    fusions: tuple[Fusion, ...] = ()
    skipped: tuple[Skipped, ...] = ()

    @classmethod
    def of(cls, model: Any, rows: Iterable[tuple[Fusion | Skipped, torch.Tensor | None]]) -> "Report":
        """Each row comes with the convolution's weight, which names it, since one graph may serve many modules."""
        names = {id(tensor): name for name, tensor in reversed(list(named_tensors(model)))}
        named, seen = [], set()
        for row, weight in rows:
            name = re.sub(
                r"(^|\.)(parametrizations\.)?weight(_\w+|\.original\d*)?$", "", names.get(id(weight), row.layer)
            )
            named.append(row._replace(layer=name))
            seen.add(id(weight))
        for name, module in model.named_modules():
            if isinstance(module, _CONVOLUTIONS) and seen.isdisjoint(id(each) for _, each in named_tensors(module)):
                named.append(Skipped(name, _UNSEEN))
        fusions = tuple(row for row in named if isinstance(row, Fusion))
        return cls(fusions, tuple(row for row in named if isinstance(row, Skipped)))

    def __str__(self) -> str:
        counts = {
            "batch norm": sum(each.batch_norm for each in self.fusions),
            "residual": sum(each.residual for each in self.fusions),
            "activation": sum(each.activation is not None for each in self.fusions),
        }
        totals = ", ".join(_counted(count, noun) for noun, count in counts.items())
        lines = [f"FusedModel with {_counted(len(self.fusions), 'fusion')}: {totals}"]
        lines += [f"  {each}" for each in self.fusions]
        if self.skipped:
            lines += [
                f"{_counted(len(self.skipped), 'convolution')} left alone",
                *(f"  {each}" for each in self.skipped),
            ]
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def named_tensors(model: Any) -> Iterable[tuple[str, Any]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
    for path, module in model.named_modules():
        plain = ((name, each) for name, each in vars(module).items() if isinstance(each, torch.Tensor))
        yield from ((f"{path}.{name}".lstrip("."), each) for name, each in plain)
