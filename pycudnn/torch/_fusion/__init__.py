"""`fuse`: a copy of a model for inference, in which a convolution and what follows it are one call.

Dynamo traces the model (`tracing`) and hands each graph to `backend`, which rewrites it (`rewriting`). The folded
weights are computed when the graph first runs (`folding`), and again whenever the model's have changed (`derived`).
"""

import logging
import warnings
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.torch._fusion.copying import copied, copied_examples, separate_classes
from pycudnn.torch._fusion.model import as_fused
from pycudnn.torch._fusion.ownership import make_weights_exclusive, storages_of
from pycudnn.torch._fusion.report import Report


def fuse(model: Any, /, *example_inputs: Any, **example_keywords: Any) -> Any:
    """A new module for inference, with batch normalisation folded and residuals and activations fused.

    `model` must be in eval mode, and is not changed. The other arguments are an example of a call to it. The result
    takes any arguments that the model takes. Its `fusions` lists what was fused, and its `skipped` what was not.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("fuse cannot look into TorchScript; fuse the model that it was made from")
    if training := [f"model.{name}".rstrip(".") for name, module in model.named_modules() if module.training]:
        raise ArgumentError(f"{training[0]} is in training mode, but fuse is for inference; call model.eval() first")
    if not (example_inputs or example_keywords):
        raise ArgumentError("fuse needs example inputs for the model")

    examples = example_inputs, example_keywords
    tensors = [each for each in private.leaves(examples) if isinstance(each, torch.Tensor)]
    gpus = {each.device.index for each in (*tensors, *model.parameters()) if each.is_cuda}
    # Tensors that are made in inference mode could not be updated outside it.
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(gpus):
        separate_classes(duplicate := copied(model))
        fused = as_fused(duplicate)
        for parameter in fused.parameters():
            parameter.requires_grad_(False)
        fused._fusion.latest = report = _trace(fused, copied_examples(examples, _clone))
        if _is_batch_of_one(tensors):
            _trace_larger_batch(fused, examples)
        make_weights_exclusive(fused, excluding=storages_of(model))
    if not report.fusions:
        warnings.warn(
            f"fuse found nothing to fuse in this {type(model).__name__}. {_first_reason(report)}", stacklevel=2
        )
    return fused


def _trace(fused: Any, examples: Any) -> Report:
    """Has Dynamo trace a call. A copy makes it, since a call may change the model's state."""
    make_weights_exclusive(duplicate := copied(fused), excluding=storages_of(fused))
    duplicate(*examples[0], **examples[1])
    return Report(duplicate.fusions, duplicate.skipped)


def _trace_larger_batch(fused: Any, examples: Any) -> None:
    """A trace holds for any batch above 1, or for 1 alone."""
    try:
        _trace(fused, copied_examples(examples, _doubled))
    except Exception as error:
        logging.getLogger("pycudnn").info("the model does not take its examples twice in a batch: %s", error)


def _is_batch_of_one(tensors: list[Any]) -> bool:
    return bool(tensors) and tensors[0].shape[:1] == (1,)


def _clone(tensor: Any) -> Any:
    return tensor.detach().clone()


def _doubled(tensor: Any) -> Any:
    return torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else _clone(tensor)


def _first_reason(report: Report) -> str:
    if not report.skipped:
        return "It ran no convolution"
    return f"The result's `skipped` says why for each convolution. The first is {report.skipped[0]}"
