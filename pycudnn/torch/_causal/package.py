"""`install_causal_conv1d` puts pycudnn in the place of the causal-conv1d package."""

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

from pycudnn.torch._causal import interface
from pycudnn.torch._causal.functions import causal_conv1d_varlen_states
from pycudnn.torch._causal.models import adapt_models

_PACKAGE, _EXTENSION, _ORIGIN = "causal_conv1d", "causal_conv1d_cuda", "pycudnn"
# The release of the package whose interface this follows.
_VERSION = "1.7.0"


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
    functions = _by_name(
        interface.causal_conv1d_fn,
        interface.causal_conv1d_update,
        interface.causal_conv1d_ref,
        interface.causal_conv1d_update_ref,
    )
    raw = _by_name(
        interface.causal_conv1d_fwd_function,
        interface.causal_conv1d_bwd_function,
        interface.causal_conv1d_update_function,
    )
    parts = {
        "causal_conv1d_interface": functions,
        "causal_conv1d_varlen": dict.fromkeys(
            ("causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"), causal_conv1d_varlen_states
        ),
        "cpp_functions": raw,
    }
    modules = {name: _add_module(f"{_PACKAGE}.{name}", members) for name, members in parts.items()}
    _add_module(_PACKAGE, {"__version__": _VERSION, **functions, **modules})
    # Older releases of mamba_ssm take the package's presence to mean that its extension is there too.
    extension = _add_module(_EXTENSION, {name.removesuffix("_function"): function for name, function in raw.items()})
    adapt_models({_EXTENSION: extension, **functions, **raw, **parts["causal_conv1d_varlen"]})
    return True


def _by_name(*functions: Callable[..., Any]) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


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
