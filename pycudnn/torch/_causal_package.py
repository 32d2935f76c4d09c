"""`install_causal_conv1d`: pycudnn in the place of the causal-conv1d package."""

import inspect
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch

from pycudnn import _causal
from pycudnn.torch._causal import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from pycudnn.torch._kernels import Tensor

_PACKAGE, _ORIGIN = "causal_conv1d", "pycudnn"


def install_causal_conv1d(*, force: bool = False) -> bool:
    """Makes `import causal_conv1d` give pycudnn's functions, and hands them to transformers' models that are imported.

    If the real package is installed, that is only done with `force`. Returns whether it was done.
    """
    if _is_real_package_there() and not force:
        message = f"the {_PACKAGE} package is installed and stays in use; pass force=True to replace it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    both: dict[str, Any] = {"causal_conv1d_fn": causal_conv1d_fn, "causal_conv1d_update": causal_conv1d_update}
    raw = causal_conv1d_fwd_function, causal_conv1d_bwd_function, causal_conv1d_update_function
    parts: dict[str, dict[str, Any]] = {
        "causal_conv1d_interface": both,
        "causal_conv1d_varlen": {"causal_conv1d_varlen_states": causal_conv1d_varlen_states},
        "cpp_functions": {function.__name__: function for function in raw},
    }
    _add_module(_PACKAGE, both | {name: _add_module(f"{_PACKAGE}.{name}", members) for name, members in parts.items()})
    # Each has looked for the package once, when it was imported.
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and ".modeling_" in name:
            members = vars(module)
            members.update({each: _ignoring_other_keywords(both[each]) for each in both.keys() & members.keys()})
    return True


def _is_real_package_there() -> bool:
    if _PACKAGE not in sys.modules:
        # A folder of that name without any code in it has a spec, but no origin.
        return getattr(find_spec(_PACKAGE), "origin", None) is not None
    module = sys.modules[_PACKAGE]
    return module is not None and getattr(getattr(module, "__spec__", None), "origin", None) != _ORIGIN


def _add_module(name: str, members: dict[str, Any]) -> Any:
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=name == _PACKAGE))
    vars(module).update(members)
    return module


def _ignoring_other_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """A model passes all of its own keywords along."""
    known = tuple(inspect.signature(function).parameters)

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{name: value for name, value in keywords.items() if name in known})

    return call


# The package's functions without autograd, which mamba_ssm's fused layers call.


def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    with_states, activation = final_states_out is not None, "silu" if silu_activation else None
    # mamba_ssm relies on the order of x's axes in memory, whatever that is.
    out = torch.empty_like(x)
    _causal.causal_conv1d(x, weight, bias, seq_idx, initial_states, with_states, final_states_out, activation, out=out)
    return out


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor | None, ...]:
    activation, out = "silu" if silu_activation else None, (torch.empty_like(x) if dx is None else dx, None, None, None)
    gradients = _causal.causal_conv1d_backward(
        dout, x, weight, bias, seq_idx, initial_states, dfinal_states, activation, out=out
    )
    return *gradients[:3], gradients.dinitial_states if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
