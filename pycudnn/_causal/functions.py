"""Offers the causal convolution as functions of any arrays. See docs/reference/causal.md."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from pycudnn._causal.operation import (
    INDICES,
    MOST_DILATION,
    MOST_WIDTH,
    CausalBackward,
    CausalForward,
    CausalStates,
    CausalUpdate,
)
from pycudnn._core import checks
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.binding import bind
from pycudnn._engine.calls.call import Call
from pycudnn._engine.calls.dispatch import Function
from pycudnn.errors import ArgumentError
from pycudnn.options import Options, checked_options

SILU = ("silu", "swish")
# There is no leaner algorithm to fall back on.
_OPTIONS = Options(workspace_limit=checks.INT64_MAX, deterministic=True)


class CausalGradients(NamedTuple):
    """A gradient is None where there is no bias, or no initial state."""

    dx: Any
    dweight: Any
    dbias: Any
    dinitial_states: Any


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    seq_idx: Any = None,
    initial_states: Any = None,
    return_final_states: bool = False,
    final_states_out: Any = None,
    activation: str | None = None,
    *,
    cu_seqlens: Any = None,
    dilation: int = 1,
    out: Any = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Computes y[t] = activation(bias + sum over k of weight[k] * x[t - (width - 1 - k) * dilation]) in each channel.

    x is (batch, channels, length) with any strides, and weight (channels, width). Returns y, in x's layout, or
    (y, final states).

    Args:
        seq_idx: (batch, length) ids. A token meets only those of its own id, and a negative id gives 0.
        cu_seqlens: (sequences + 1,) offsets into a batch of 1, in the place of `seq_idx`.
        initial_states: (rows or sequences, channels, (width - 1) * dilation): what comes before x, else zeros.
        final_states_out: where the final states go. They have the form of the initial ones.
        activation: None, or "silu" or "swish", which are the same.
        options: only `verify` and `allocator` count.
    """
    with_states = checks.flag("return_final_states", return_final_states)
    fields = is_silu(activation), checked_dilation(dilation), with_states
    states = final_states_out if return_final_states else None
    arrays = [x, weight, bias, seq_idx, cu_seqlens, initial_states, out, states]
    run(CausalForward, arrays, fields, options, stream)
    return (arrays[-2], arrays[-1]) if return_final_states else arrays[-2]


def causal_conv1d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    seq_idx: Any = None,
    initial_states: Any = None,
    dfinal_states: Any = None,
    activation: str | None = None,
    *,
    cu_seqlens: Any = None,
    dilation: int = 1,
    out: Sequence[Any] | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> CausalGradients:
    """Returns the gradients of `causal_conv1d`, from those of y and, if given, of the final states.

    They repeat bit for bit.

    `out` has an array or None for each of the four.
    """
    targets = checks.outputs(out, CausalGradients._fields)
    arrays = [x, weight, dy, bias, seq_idx, cu_seqlens, initial_states, dfinal_states, *targets]
    for name, source, target in (("bias", bias, arrays[-2]), ("initial_states", initial_states, arrays[-1])):
        if source is None and target is not None:
            raise ArgumentError(f"out has an array for d{name}, but {name} is None")
    run(CausalBackward, arrays, (is_silu(activation), checked_dilation(dilation)), options, stream)
    return CausalGradients(*arrays[-4:])


def causal_conv1d_update(
    x: Any,
    conv_state: Any,
    weight: Any,
    bias: Any = None,
    activation: str | None = None,
    cache_seqlens: Any = None,
    conv_state_indices: Any = None,
    *,
    out: Any = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Takes a decode step: it convolves new tokens with the earlier ones in `conv_state`, and enters them there.

    x is (batch, channels) or (batch, channels, length), and `conv_state` (slots, channels, at least width - 1).
    A token is rounded to the state's dtype as it enters.

    Args:
        cache_seqlens: (batch,). Makes each state a ring that is written from this column on; the caller advances it.
        conv_state_indices: (batch,) distinct slots. A row whose slot does not exist gives zeros and changes nothing.
    """
    arrays = [x, conv_state, weight, bias, cache_seqlens, conv_state_indices, out]
    run(CausalUpdate, arrays, (is_silu(activation),), options, stream)
    return arrays[-1]


def run(operation_of: type, arrays: list[Any], fields: tuple[Any, ...], options: Any, stream: Any = None) -> Call:
    """Runs an operation, given its fields after the first two. The outputs that it allocates are put in `arrays`."""
    return _FUNCTIONS[operation_of].invoke(arrays, (operation_of, *fields), 1.0, 0.0, stream, _usable(options))


def is_silu(activation: Any) -> bool:
    if activation is not None and not (isinstance(activation, str) and activation in SILU):
        raise ArgumentError(f"activation={activation!r} must be None, 'silu' or 'swish'")
    return activation is not None


def checked_dilation(dilation: Any) -> int:
    return checks.integer("dilation", dilation, 1, MOST_DILATION)


def checked_state_length(length: Any) -> int:
    return checks.integer("state_len", length, 0, MOST_WIDTH * MOST_DILATION)


def _usable(options: Any) -> Options:
    return _OPTIONS if options is None else _narrowed(checked_options(options))


@lru_cache(16)
def _narrowed(options: Options) -> Options:
    """Keeps only `verify` and `allocator`. With one algorithm, the other options have no effect."""
    return replace(_OPTIONS, verify=options.verify, allocator=options.allocator)


def _bind(arguments: Arguments) -> Call:
    """Binds a call. The keywords are the operation's class, and its fields after the first two."""
    operation_of, *fields = arguments.keywords
    operation = operation_of(tuple(arguments.given.items()), not arguments.kind.only_contiguous, *fields)
    return bind(operation, arguments, operation.operands.outputs)


def _function(required: str, optional: str) -> Function:
    return Function(required.split(), (), _bind, optional.split(), keyed=True, indices=INDICES)


_FUNCTIONS: dict[type, Function] = {
    CausalForward: _function("x weight", "bias seq_idx cu_seqlens initial_states out final_states_out"),
    CausalBackward: _function(
        "x weight dy", "bias seq_idx cu_seqlens initial_states dfinal_states dx dweight dbias dinitial_states"
    ),
    CausalUpdate: _function("x conv_state weight", "bias cache_seqlens conv_state_indices out"),
    CausalStates: _function("x cu_seqlens", "final_states_out"),
}
