"""A `Step` is one pass of a model, forward and perhaps backward, that can be repeated and leaves no trace."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from pycudnn._core import torch_private as private
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.torch._override import Tensor


class Step:
    def __init__(self, model: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ArgumentTypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        # These would wait for other ranks, or use other GPUs.
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        weights = [*model.parameters(), *model.buffers()]
        if any(map(torch.nn.parameter.is_lazy, weights)):
            raise ArgumentError("the model has lazy modules with no weights yet; call it once before explain")
        given = (each for each in private.leaves((inputs, keywords)) if isinstance(each, torch.Tensor))
        gpus = {each.device for each in (*weights, *given) if each.is_cuda}
        if len(gpus) > 1:
            raise ArgumentError(f"the model and its inputs must be on one GPU, not {sorted(map(str, gpus))}")
        self.model, self._arguments = model, (inputs, keywords)
        self.device = gpus.pop() if gpus else torch.device("cpu")
        self._is_training = model.training and torch.is_grad_enabled()
        self._restore_random_state = _saved_random_state(self.device)
        self._gradients: dict[Any, Tensor] = {}
        self._is_reentrant: bool | None = None

    @property
    def has_backward(self) -> bool:
        """Returns whether a backward pass has run."""
        return bool(self._gradients)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Gives the model copies of its tensors for a while, which have no gradients and no hooks."""
        with ExitStack() as undo:
            undo.callback(self._restore_random_state)
            undo.callback(torch.clear_autocast_cache)
            copies: dict[int, Any] = {}
            for module in list(self.model.modules()):
                attributes = vars(module)
                # A scripted module keeps its tensors in objects that only look like dicts.
                containers = [attributes, *private.tensor_tables_of(module)]
                containers += (each for each in attributes.values() if isinstance(each, dict | list))
                for container in containers:
                    undo.callback(_refill, container, dict(_items(container)))
                for container in containers:
                    for key, value in list(_items(container)):
                        if isinstance(value, torch.Tensor):
                            container[key] = _copy_of(copies, value)
                            copies[id(container[key])] = container[key], container[key]
            yield

    def prepared(self) -> Callable[[], None]:
        """Returns a function that runs the step once, on copies of the inputs. Each run draws the same numbers."""
        copies: dict[int, Any] = {}
        arguments = private.map_leaves(partial(_copy_of, copies), self._arguments)
        tensors = (*self.model.parameters(), *(each for _, each in copies.values() if isinstance(each, torch.Tensor)))
        leaves = [each for each in tensors if each.requires_grad]
        for leaf in leaves:
            leaf.grad = None
        # An input that needs a gradient is not a leaf, so the model may change it in place.
        with torch.set_grad_enabled(self._is_training):
            inputs, keywords = private.map_tensors(lambda each: each.clone() if each.requires_grad else each, arguments)
        torch.clear_autocast_cache()
        self._restore_random_state()
        return partial(self._run, inputs, keywords, leaves)

    def _run(self, inputs: Any, keywords: Any, leaves: list[Tensor]) -> None:
        with torch.set_grad_enabled(self._is_training):
            result = self.model(*inputs, **keywords)
        if isinstance(result, Mapping) and isinstance(result.get("loss"), torch.Tensor):
            result = result["loss"]
        if not (self._is_training and leaves and (outputs := [each for each in _tensors(result) if each.grad_fn])):
            return
        if self._is_reentrant is None:
            self._is_reentrant = _has_reentrant_checkpoint(outputs)
        with torch.autocast(self.device.type, enabled=False):
            gradients = [self._gradient_for(each) for each in outputs]
            torch.autograd.backward(outputs, gradients, inputs=None if self._is_reentrant else leaves)

    def _gradient_for(self, output: Tensor) -> Tensor:
        if (form := (output.shape, output.stride(), output.dtype, output.device)) not in self._gradients:
            self._gradients[form] = torch.randn_like(output)
        return self._gradients[form]


def _items(container: Any) -> Any:
    return enumerate(container) if isinstance(container, list) else container.items()


def _refill(container: Any, before: dict[Any, Any]) -> None:
    """Gives a list or a dict its earlier contents. It writes only what has changed, since some dicts are frozen."""
    if isinstance(container, list):
        container[:] = before.values()
        return
    now = dict(_items(container))
    for key in now.keys() - before.keys():
        del container[key]
    for key, value in before.items():
        if key not in now or now[key] is not value:
            container[key] = value


def _copy_of(copies: dict[int, Any], value: Any) -> Any:
    """Copies each object once, so that tied weights stay tied. `copies` keeps the original, and so its id, alive."""
    if id(value) not in copies:
        made = value
        if isinstance(value, torch.Tensor):
            made = value.detach().clone()
            is_parameter = isinstance(value, torch.nn.Parameter)
            made = torch.nn.Parameter(made, value.requires_grad) if is_parameter else made
            made.requires_grad_(value.requires_grad)
            vars(made).update(vars(value) | vars(made))
        else:
            # A model may change an object such as a cache of keys and values. Not every object can be copied.
            with suppress(TypeError, RuntimeError, copy.Error):
                made = copy.deepcopy(value)
        copies[id(value)] = value, made
    return copies[id(value)][1]


def _saved_random_state(device: Any) -> Callable[[], None]:
    """Returns a function that puts the generators back where they are now."""
    setters: list[Callable[[], None]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    if device.type == "cuda":
        setters.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device))

    def restore() -> None:
        for setter in setters:
            setter()

    return restore


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for each in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors(each)
    elif hasattr(result, "__dataclass_fields__"):
        yield from _tensors([getattr(result, name) for name in result.__dataclass_fields__])


def _has_reentrant_checkpoint(outputs: list[Tensor]) -> bool:
    """Returns whether the graph has one. It would refuse a backward pass that is limited to some leaves."""
    pending = [each.grad_fn for each in outputs]
    seen = set(pending)
    while pending:
        if (node := pending.pop()).name() == "CheckpointFunctionBackward":
            return True
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        pending += earlier
    return False
