"""Shows each operator of a step to a function, with the name of the module that it belongs to."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch._explain.step import Step

ROOT = "(model)"


class Event(NamedTuple):
    """An event is one call of an operator, which has not run yet."""

    module: str
    is_backward: bool
    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        """Returns a name such as "aten::convolution"."""
        return str(private.schema_of(self.operator).name)

    @property
    def named(self) -> dict[str, Any]:
        names = (each.name for each in private.schema_of(self.operator).arguments)
        return dict(zip(names, self.arguments, strict=False)) | self.keywords

    def run(self) -> Any:
        return self.operator(*self.arguments, **self.keywords)


def watch(step: Step, handle: Callable[[Event], Any]) -> None:
    """Runs the step once. `handle` must run each event, and return its result."""
    run, watcher = step.prepared(), _Watcher(handle)
    with ExitStack() as stack:
        for name, module in step.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(watcher.enter, name), prepend=True))
                stack.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        # Each thread numbers its nodes on its own.
        with torch.autograd.set_multithreading_enabled(False), watcher:
            run()


class _Watcher(private.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Event], Any]) -> None:
        super().__init__()
        self._handle = handle
        self._running: list[str] = []
        # The module that made each of autograd's nodes, by the node's number.
        self._makers: dict[int, str] = {}

    def enter(self, name: str, *_: Any) -> None:
        self._running.append(name or ROOT)

    def leave(self, *_: Any) -> None:
        del self._running[-1:]

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if isinstance(operator, private.HigherOrderOperator):
            return operator(*arguments, **keywords)
        # In inference mode, an operator such as conv2d comes whole.
        if parts := private.composite_kernel(operator):
            with self:
                return parts(*arguments, **keywords)
        node = private.running_node_number()
        module = self._running[-1] if self._running else ROOT if node is None else self._makers.get(node, ROOT)
        self._makers.setdefault(private.next_node_number() - 1, module)
        return self._handle(Event(module, node is not None and not self._running, operator, arguments, keywords))
