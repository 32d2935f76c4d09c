"""Runs a model under Dynamo, with the settings that make its guards complete and its sizes dynamic."""

import itertools
import logging
import types
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from pycudnn._core import torch_private as private
from pycudnn._core.torch_private import compiler
from pycudnn.torch._fusion.backend import backend
from pycudnn.torch._fusion.guarding import refine_guards
from pycudnn.torch._fusion.report import named_tensors

# How often one function is traced for one model. Dynamo's own limits count every model and backend together.
MOST_TRACES = 128
# From this trace of a function on, floats and the modules' integers become inputs of the graph if they keep changing.
_TRACES_WITH_FIXED_NUMBERS = 3
# How many times the formula of a size may name the inputs' sizes.
_MOST_SYMBOLS = 4

_log = logging.getLogger("pycudnn")
_numbers = itertools.count()
_have_filters = WeakIdKeyDictionary()


def _call(model: Any, args: Any, kwargs: Any) -> Any:
    return model._unfused_forward(*args, **kwargs)


class Tracer:
    """It serves one fused model and the copies of it."""

    def __init__(self) -> None:
        self._traces = Counter[types.CodeType]()
        # The functions that Dynamo gave up on, with its error if it raised one. Those that they call are traced.
        self._in_python: dict[types.CodeType, str | None] = {}
        # Dynamo keeps traces with a function's code, and what it learnt of the sizes under the function's name.
        code = _call.__code__.replace(co_name=f"fused_model_{next(_numbers)}")
        self._run = compiler.under_dynamo(types.FunctionType(code, globals()), backend, self._convert)
        compiler.resume_tracing(compiler.recompiled_functions())

    def __deepcopy__(self, _memo: Any) -> "Tracer":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracer, ()

    def run(self, model: Any, args: Any, kwargs: Any) -> Any:
        # The user's own torch.compile turns tracing off for a function when it reaches its limit.
        compiler.resume_tracing(list(self._traces))
        before = self._in_python
        try:
            with private.dispatching_as_under_no_grad() if torch.is_inference_mode_enabled() else nullcontext():
                result = self._run(model, args, kwargs)
        except Exception:
            self._in_python = before  # It was the arguments that Dynamo failed on, since the model does too.
            raise
        for code, error in () if self._in_python is before else self._in_python.items():
            if error and code not in before:
                _log.warning(
                    "%s runs in Python, so less may be fused. Dynamo failed on it: %s", code.co_qualname, error
                )
        return result

    def _convert(self, frame: Any, convert: Callable[[], Any]) -> Any:
        """Dynamo calls this, under its lock, for a frame that none of its traces serves."""
        code = frame.f_code
        if code in self._in_python:
            return compiler.left_to_python(trace_callees=True)
        if self._traces[code] >= MOST_TRACES:
            warnings.warn(
                f"{code.co_qualname} in {code.co_filename} has been traced {MOST_TRACES} times, so calls that need yet "
                "another trace run unfused. TORCH_LOGS=recompiles shows what keeps changing",
                RuntimeWarning,
                stacklevel=1,
            )
            return compiler.left_to_python(trace_callees=False)
        try:
            return self._trace(code, dict(frame.f_locals), convert)
        except Exception as error:
            self._in_python = self._in_python | {code: f"{type(error).__name__}: {error}".partition("\n\n")[0]}
            return compiler.left_to_python(trace_callees=True)

    def _trace(self, code: types.CodeType, variables: dict[str, Any], convert: Callable[[], Any]) -> Any:
        values = private.leaves(variables)
        # A detector's last steps depend on what it found, and would be traced again for every image.
        if not any(map(_leads_to_filters, values)):
            return compiler.left_to_python(trace_callees=False)
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        # Dynamo does not always do what a subclass's `__torch_function__` says.
        if not all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors):
            return compiler.left_to_python(trace_callees=True)
        with (
            compiler.complete_guards(fixes_numbers=self._traces[code] < _TRACES_WITH_FIXED_NUMBERS),
            compiler.with_missing_guards(),
            compiler.dynamic_sizes(tensors),
            # It gives zeros at padded positions, except while it is traced.
            compiler.untraced(torch.nn.TransformerEncoder.forward),
            compiler.without_needless_guards(_keep_sizes_simple),
        ):
            result = convert()
        if compiler.keep_out_of_limit(result, backend):
            self._traces[code] += 1
            refine_guards(result, variables)
        else:
            self._in_python = self._in_python | {code: None}
        return result


def _leads_to_filters(value: Any) -> bool:
    """Returns whether a function may reach a convolution's weights through one of its variables."""
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) and value.dim() >= 3
    if isinstance(value, torch.nn.Module):
        if (known := _have_filters.get(value)) is None:
            known = _have_filters[value] = any(each.dim() >= 3 for _, each in named_tensors(value))
        return bool(known)
    held = getattr(value, "__dict__", {}).values()
    return callable(value) or any(isinstance(each, torch.nn.Module) and _leads_to_filters(each) for each in held)


def _keep_sizes_simple(x: Any) -> None:
    """A detector resizes its images by a long formula, and carrying that through its layers takes Dynamo minutes.

    After a graph break, each size is a plain symbol again.
    """
    for formula in (size.node.expr for size in x.shape if isinstance(size, torch.SymInt)):
        if sum(map(formula.count, formula.free_symbols)) > _MOST_SYMBOLS:
            compiler.break_graph("The formula of a convolution's input size has grown too long.")


def unroll(sequential: Any, name: str) -> Callable[..., Any]:
    """Returns a forward method for it, of this name, that has no loop.

    Dynamo gives up on a whole loop for one graph break in it, and does not start a trace in torch's own modules.
    """
    unique = f"sequential_{next(_numbers)}"
    lines = [
        f"def {unique}(self, input):",
        "    modules = [*self]",
        f"    if len(modules) != {len(sequential)}:",
        "        return Sequential.forward(self, input)",
        *(f"    input = modules[{at}](input)" for at in range(len(sequential))),
        "    return input",
    ]
    names: dict[str, Any] = {"__name__": __name__, "Sequential": torch.nn.Sequential}
    exec(compile("\n".join(lines), f"{__file__}:{unique}", "exec"), names)
    names[unique].__name__ = name
    return types.MethodType(names[unique], sequential)
