"""A depthwise sequence at a new length or batch: the call for a similar one, with the new sizes put in.

That skips the operation, the search and the program, which are nine tenths of the cost of a first call.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from pycudnn._cache import Cache
from pycudnn._calls.arguments import Arguments
from pycudnn._calls.call import Call, GpuCall
from pycudnn._launch.program import Program, Slot
from pycudnn._launch.replay import Replay
from pycudnn._launch.routines import SequenceKernelCall
from pycudnn._operands import Operands
from pycudnn._ops.convolution import Convolution
from pycudnn._ops.operation import Operation
from pycudnn._runtime.gpu import Gpu
from pycudnn._search import Demand
from pycudnn._task import Axis
from pycudnn.errors import Error

Resize = Callable[[Arguments], Call | None]

# The operands that have the length of x, and those that have the length of y.
_LIKE_X, _LIKE_Y = ("x", "dx"), ("y", "dy", "residual")
# Far enough below the kernels' limits that no check of those is needed.
_MOST_ELEMENTS = 2**28
# Lengths share a call only if they leave one remainder by the stride, and suit one vector of the bias gradient.
_MOST_CALLS = 16

_layers = Cache[tuple[Resize, ...]](1024, "sequence layers")


def resized_or_bound(bind: Callable[[Arguments], Call], settings: Hashable, arguments: Arguments) -> Call:
    """`settings` stands for the function and all that it is given but arrays."""
    if (key := _layer_key(settings, arguments)) is None:
        return bind(arguments)
    known = _layers.get(key) or ()
    for resize in known:
        if call := resize(arguments):
            return call
    call = bind(arguments)
    if call.resize:
        _layers.put(key, (call.resize, *known[: _MOST_CALLS - 1]))
    return call


def _layer_key(settings: Hashable, arguments: Arguments) -> Hashable | None:
    """Sizes count by their power of two, so that the grid, which is kept, suits them."""
    key: list[Hashable] = [settings, arguments.kind]
    try:
        given = arguments.given
    except Error:
        return None  # Each function has its own way to refuse.
    for name, form in given.items():
        if name not in _LIKE_X + _LIKE_Y:
            key += name, form
        elif len(form.shape) == 3:
            batch, channels, length = form.shape
            key += name, batch.bit_length(), channels, length.bit_length(), form[2:]
        else:
            return None
    return tuple(key)


def resizer_of(call: GpuCall, operation: Operation, program: Program, arguments: Arguments) -> Resize | None:
    if not isinstance(operation, Convolution) or len(operation.task.axes) > 1 or operation.problem.transposed:
        return None
    options = arguments.options
    # These promise a search, a check or the same bits for each problem, whichever came before it.
    if options.search != "heuristic" or options.verify or options.deterministic or options._store_folder():
        return None
    batched = Operands.of(each for each in operation.operands.values() if each.batch_axis is not None)
    for routine, given in (*program.launches, *program.plain_launches):
        is_sized = any(isinstance(each, Slot) and each.name in batched for each in given)
        if is_sized and not isinstance(routine, SequenceKernelCall):
            return None
    axis = operation.task.axes[0]
    resizer = _Resizer(batched, axis, call.results, call.gpu, call.replay, call.demand, call.fallback_limit)
    return resizer.resized if operation.has_rivals(options) and resizer.sizes_of(arguments) else None


class _Resizer(NamedTuple):
    batched: Operands
    axis: Axis
    results: Operands
    gpu: Gpu
    replay: Replay
    demand: Demand | None
    fallback_limit: int | None

    def resized(self, arguments: Arguments) -> Call | None:
        if (self.demand and self.demand.is_met) or not (sizes := self.sizes_of(arguments)):
            return None
        if (replay := self.replay.resized(*sizes)) is None:
            return None
        batch, x_length, y_length = sizes
        results = Operands(self.results)
        for name, operand in self.results.items():
            if name in self.batched:
                results[name] = operand._replace(
                    shape=(batch, operand.shape[1], x_length if name in _LIKE_X else y_length)
                )
        call = GpuCall(arguments, results, self.gpu, replay)
        call.demand, call.fallback_limit = self.demand, self.fallback_limit
        return None if call.is_captured(arguments.stream) else call

    def sizes_of(self, arguments: Arguments) -> tuple[int, int, int] | None:
        """The batch and the two lengths, if every array is packed as the operands are and has the shape it must."""
        if "x" not in arguments.given:
            return None
        batch, _, x_length = arguments.given["x"].shape
        # With the same remainder, the padding is the same, and so is what the last output reaches.
        steps, remainder = divmod(x_length - self.axis.x_size, self.axis.stride)
        y_length = self.axis.y_size + steps
        # A length of 1 would leave the layout open.
        if remainder or not batch or min(x_length, y_length) < 2:
            return None
        for name, operand in self.batched.items():
            channels, length = operand.shape[1], x_length if name in _LIKE_X else y_length
            if batch * channels * length >= _MOST_ELEMENTS:
                return None
            if form := arguments.given.get(name):
                within = (1, channels) if operand.channels_last else (length, 1)
                is_packed = form.strides[1:] == within and (batch == 1 or form.strides[0] == channels * length)
                if form.shape != (batch, channels, length) or not is_packed:
                    return None
        return batch, x_length, y_length
