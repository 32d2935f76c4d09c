"""A `CustomOp` is an operator of pycudnn's own, which compilers can take and which the override serves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pycudnn._core import torch_private as private
from pycudnn.torch import _override
from pycudnn.torch._override import Operator
from pycudnn.torch._routing import are_dispatched, is_wrapper


class Derivative(NamedTuple):
    """Holds the two functions that `torch.library.register_autograd` takes."""

    setup_context: Callable[..., None]
    backward: Callable[..., Any]


class CustomOp:
    """Defines an operator. Calling it with the schema's arguments takes the cheapest way that is right.

    `fake` gives results of the right forms for a compiler. Without a derivative, a backward pass raises an error.
    """

    def __init__(
        self, operator: Operator, schema: str, fake: Callable[..., Any], derivative: Derivative | None = None
    ) -> None:
        parameters = torch.parse_schema(operator.name + schema).arguments
        mutated = [each.name for each in parameters if each.is_write]
        kernel = _override.default_kernel(operator)
        definition = torch.library.custom_op(operator.name, kernel, mutates_args=mutated, schema=schema)
        definition.register_fake(fake)
        self._operator, self._overload = operator, operator.overload
        self._tensors = [at for at, each in enumerate(parameters) if str(each.type) in ("Tensor", "Optional[Tensor]")]
        self._bare, self._recorded = self._overload.op, self._overload
        if derivative:
            definition.register_autograd(derivative.backward, setup_context=derivative.setup_context)
            self._recorded = self._autograd_function(derivative)

    def __call__(self, *arguments: Any) -> Any:
        if are_dispatched():
            return self._overload(*arguments)
        if not torch.is_grad_enabled():
            return self.unrecorded(*arguments)
        needs_gradient = False
        for at in self._tensors:
            if (tensor := arguments[at]) is not None:
                if is_wrapper(tensor):
                    return self._overload(*arguments)
                needs_gradient = needs_gradient or tensor.requires_grad
        return self._recorded(*arguments) if needs_gradient else self.unrecorded(*arguments)

    @private.never_compiled
    def unrecorded(self, *arguments: Any) -> Any:
        """Skips the operator's kernels for autograd, which are in Python and cost several times a launch."""
        _override.register(self._operator)
        with private.below_inplace_or_view():
            return self._bare(*arguments)

    def _autograd_function(self, derivative: Derivative) -> Any:
        @private.never_compiled
        def forward(ctx: Any, *arguments: Any) -> Any:
            derivative.setup_context(ctx, arguments, result := self.unrecorded(*arguments))
            return result

        name = "Pycudnn" + self._operator.short_name.title().replace("_", "")
        methods = {"forward": staticmethod(forward), "backward": staticmethod(derivative.backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        # `Function.apply` only adds care for the wrappers of `torch.func`, which never come this way.
        base: Any = super(torch.autograd.Function, function)
        return base.apply
