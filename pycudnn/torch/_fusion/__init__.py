"""`fuse`: a copy of a model for inference, in which a convolution and what follows it are one call."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch

from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.torch._fusion import checking, inputs, patterns, tracing
from pycudnn.torch._fusion.layer import shortcut_for
from pycudnn.torch._fusion.patterns import Fusion


def fuse(model: Any, *example_inputs: Any) -> "FusedModel":
    """A new module for inference, with batch normalisation folded and residuals and activations fused.

    `model` must be in eval mode, and is not changed. `example_inputs` are arguments for it. The result takes tensors
    of other sizes too, and its `fusions` lists what was fused.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if training := [f"model.{name}".rstrip(".") for name, module in model.named_modules() if module.training]:
        raise ArgumentError(f"{training[0]} is in training mode, but fuse is for inference; call model.eval() first")
    tensors, template = inputs.split(example_inputs)
    if not tensors:
        raise ArgumentError("fuse needs example inputs, with at least one tensor among them")

    # Tensors that are made in inference mode could not be used outside it.
    with torch.inference_mode(False), torch.no_grad(), checking.same_random_numbers(tensors):
        traced = tracing.trace(model, template)
        forms = checking.checked_forms(traced, model, template, tensors)
        fusions = patterns.rewrite(traced, forms)
    names = list(inspect.signature(model.forward).parameters)[: len(example_inputs)]
    # A new module holds only what the graph still uses.
    return FusedModel(torch.fx.GraphModule(traced, traced.graph), template, names, fusions)


class FusedModel(torch.nn.Module):  # type: ignore[misc]
    """What `fuse` returns."""

    def __init__(self, traced: Any, template: Any, names: Sequence[str], fusions: Sequence[Fusion]) -> None:
        super().__init__()
        self.traced, self.fusions = traced, tuple(fusions)
        self._template, self._names = template, names
        self.requires_grad_(False).eval()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        by_name = [keywords.pop(name) for name in self._names[len(arguments) :] if name in keywords]
        tensors, template = inputs.split((*arguments, *by_name))
        if keywords or template != self._template:
            raise ArgumentError(
                f"this model was fused for the arguments {self._template}, and cannot take {template}"
                + "".join(f" and {name}=" for name in keywords)
            )
        return self.traced(tensors, shortcut_for(tensors))

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise ArgumentError("a fused model cannot be trained; train the original, and fuse it again")
        super().train(False)
        return self

    def __repr__(self) -> str:
        return "\n  ".join([f"FusedModel with {len(self.fusions)} fusions", *map(str, self.fusions)])
