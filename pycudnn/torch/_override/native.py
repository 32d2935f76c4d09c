"""Makes override.c an operator's kernel: writes its row in the table, and the way back to Python for a new call."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import PYFUNCTYPE, Structure, c_char_p, c_int64, c_long, c_void_p, py_object
from functools import cache
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.torch_private import symbols
from pycudnn._gpu import native
from pycudnn.errors import UnavailableError
from pycudnn.torch._override import entries
from pycudnn.torch._override.operator import Operator
from pycudnn.torch._state import STATE, Flags, Settings


# torch.h describes this struct and the constants, and has the functions below in the same order.
class _Row(Structure):
    _fields_ = (
        *(("settings", c_long), ("arguments", c_char_p), ("results", c_int64), ("x", c_int64), ("dy", c_int64)),
        *(("in_python", c_char_p), ("convention", c_int64), ("torchs_kernel", c_void_p)),
    )


_MOST_OPERATORS, _OFF = 32, -1
_NO_FUNCTION, _SCALARS, _CONVENTIONS = 0, 1, {"convolution": 2, "convolution_backward": 3}
_LETTERS = {"Tensor": "T", "Tensor?": "t", "int[]": "L", "int[]?": "l", "bool[]": "M", "bool": "B", "int": "I"}
_LETTERS |= {"float": "D"}
_STABLE_FUNCTIONS = (
    *("aoti_torch_library_init_impl", "torch_library_impl", "torch_call_dispatcher", "aoti_torch_is_defined"),
    *(f"aoti_torch_get_{name}" for name in ("dim", "sizes", "strides", "dtype", "device_index")),
    *("torch_get_const_data_ptr", "torch_get_mutable_data_ptr"),
    *("aoti_torch_new_uninitialized_tensor", "aoti_torch_delete_tensor_object"),
    *("torch_list_size", "torch_list_get_item", "torch_delete_list", "aoti_torch_check"),
)

# An operator keeps its row for good, since the keys of its entries name that.
_rows: dict[Operator, _Row] = {}


def register(operator: Operator, fallback: Callable[..., Any], undo: ExitStack) -> None:
    """Raises UnavailableError, with nothing registered, if C cannot serve."""
    loaded, addresses = native.require(), _torch_addresses(STATE.device_type)
    (c_void_p * len(addresses)).in_dll(loaded, "pycudnn_torch")[:] = addresses
    delete_library = symbols.c_function("aoti_torch_delete_library_object")

    schema, helper = private.schema_of(operator.overload), f"_first_{operator.space}_{operator.short_name}"
    types, results = {each.name: _type_name(each.type) for each in schema.arguments}, len(schema.returns)
    if operator not in _rows:
        _rows[operator] = (_Row * _MOST_OPERATORS).in_dll(loaded, "pycudnn_operators")[len(_rows)]
    _describe(operator, _rows[operator], types, results, f"pycudnn::{helper}")

    helpers = torch.library.Library("pycudnn", "FRAGMENT")
    undo.callback(private.destroy_library, helpers)
    parameters = "".join(f"{kind} {name}, " for name, kind in types.items())
    helpers.define(f"{helper}({parameters}int miss) -> ({', '.join(['Tensor'] * results)})")
    helpers.impl(helper, torch.library.fallthrough_kernel, "Autograd")
    kernel = _kernel_for_misses(operator, fallback, results)
    helpers.impl(helper, kernel, "CompositeExplicitAutograd")
    if operator.space == "aten":
        # torch warns of one override in a process. Here Python can filter that; from C it would go to stderr.
        helpers.impl(helper, kernel, "CompositeExplicitAutograd", allow_override=True)

    library = c_void_p()
    undo.callback(delete_library, library)
    names = (each.encode() for each in (operator.space, operator.short_name, STATE.device_type.upper()))
    if loaded.pycudnn_register_kernel(list(_rows).index(operator), *names, ctypes.byref(library)):
        raise RuntimeError(f"torch refused pycudnn's kernel for {operator.name}")


def announce(settings: Settings) -> None:
    for operator, row in _rows.items():
        row.settings = settings.number if operator.is_on(settings) else _OFF


def _type_name(kind: Any) -> str:
    """Returns an argument's type as a schema writes it, with plain integers for symbolic ones."""
    if isinstance(kind, (torch.OptionalType, torch.ListType)):
        return _type_name(kind.getElementType()) + ("?" if isinstance(kind, torch.OptionalType) else "[]")
    return str(kind)


def _describe(operator: Operator, row: _Row, types: dict[str, str], results: int, in_python: str) -> None:
    assert len(types) <= entries.MOST_ARGUMENTS, operator
    assert results <= entries.MOST_RESULTS, operator
    slots = [operator.operands.get(name) for name in types]
    letters = (
        "d" if slot and kind == "float" else _LETTERS[kind] for slot, kind in zip(slots, types.values(), strict=True)
    )
    row.arguments, row.results, row.in_python = "".join(letters).encode(), results, in_python.encode()
    row.x, row.dy = (slots.index(name) if operator.resizes and name in slots else -1 for name in ("x", "dy"))
    # Without torch's C++ function, the calls that are left to it go through Python.
    row.convention = _NO_FUNCTION
    if operator.aten_name:
        with suppress(UnavailableError):
            name = operator.aten_name.removeprefix("aten::")
            row.torchs_kernel = symbols.kernel_address(name, STATE.device_type)
            row.convention = _CONVENTIONS.get(name, _SCALARS)
    announce(STATE.settings)


@cache
def _torch_addresses(device_type: str) -> list[Any]:
    """Returns the fields of the struct that torch.h calls Torch."""
    (context := symbols.c_function(symbols.GLOBAL_CONTEXT)).restype = c_void_p
    # No CUDA tensor will ever come to a build without CUDA.
    empty = symbols.EMPTY_STRIDED[device_type if torch.version.cuda else "cpu"]
    names = (
        *(*_STABLE_FUNCTIONS, symbols.OPERATOR_DELETE, *symbols.FLAG_READERS, symbols.FLOAT32_PRECISION),
        *(*symbols.VERSIONING, symbols.DIM_FROM_PYTHON, empty, *symbols.CATCHING),
    )
    return [*map(symbols.c_address, names), context(), private.impl_address_of(_raising_tensor())]


def _kernel_for_misses(operator: Operator, fallback: Callable[..., Any], results: int) -> Any:
    """Returns the function that computes a call which has no entry, and adds one. C throws its exceptions."""

    @private.never_compiled
    def kernel(*given: Any) -> Any:
        arguments, miss = given[:-1], entries.Miss.from_address(given[-1])
        settings, flags = STATE.settings, Flags.now()
        result, outcome = operator.run(settings, flags, fallback, arguments)
        if outcome.repeats and miss.is_under(settings, flags):
            entries.keep(operator, miss, arguments, outcome, settings)
        return result

    saving_errors = PYFUNCTYPE(py_object, py_object)(("pycudnn_saving_errors", native.require()))
    return saving_errors((kernel, (None,) * results if results > 1 else None))


@cache
def _raising_tensor() -> Any:
    """Returns a tensor whose dim() raises the exception that python_errors.c has saved."""
    raise_saved = PYFUNCTYPE(py_object)(("pycudnn_error_raiser", native.require()))()
    raising = type("Raising", (torch.Tensor,), {"__torch_dispatch__": classmethod(raise_saved)})
    return private.make_wrapper_subclass(raising, (0,), device="cpu", dispatch_sizes_strides_policy="sizes")
