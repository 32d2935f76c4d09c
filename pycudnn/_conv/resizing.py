"""Makes the call for a depthwise sequence at a new length or batch by putting the sizes into a similar one.

That skips the operation, the search and the program, which are nine tenths of the cost of a first call. Under
`enable()`, override.c is given a `Span` of sizes, within which it skips Python too.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from pycudnn._arrays.kind import Form
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import Axis
from pycudnn._core.cache import Cache
from pycudnn._core.operands import Operands
from pycudnn._core.strides import power_of_two_below
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.call import Call, GpuCall, Span
from pycudnn._gpu.launch.program import Slot
from pycudnn._gpu.launch.routines import SequenceKernelCall
from pycudnn.options import store_folder

# The operands that have the length of x, and those that have the length of y.
_LIKE_X, _LIKE_Y = ("x", "dx"), ("y", "dy", "residual")
_SIZED = frozenset(_LIKE_X + _LIKE_Y)
# This is so far below the kernels' limits that a resized call need not check those.
_MOST_ELEMENTS = 2**28
# Lengths share a call only if they leave one remainder by the stride, and suit one vector of the bias gradient.
_MOST_CALLS = 16

_layers = Cache[tuple["Resizer", ...]](1024, "sequence layers")


def resizing(bind: Callable[[Arguments], Call]) -> Callable[[Arguments], Call]:
    """Wraps a function that binds calls, so that it is asked only if no earlier call can be resized."""

    def resize_or_bind(arguments: Arguments) -> Call:
        # Going by the call's key spares describing and checking the arrays.
        settings, forms = arguments.key
        named = dict(zip(arguments.arrays, forms, strict=False))
        if (key := _layer_key(settings, named)) is None:
            return bind(arguments)
        known = _layers.get(key) or ()
        for resizer in known:
            if call := resizer.resized(named, arguments):
                # The sizes share a kernel, so each counts as the shape coming again.
                if not (call.upgrade and (call.upgrade.is_due() or call.is_captured(arguments.stream))):
                    return call
                arguments = replace(arguments, is_warm=True, upgrade=call.upgrade)
                known = tuple(each for each in known if each is not resizer)
                break
        call = bind(arguments)
        if call.resizer:
            _layers.put(key, (call.resizer, *known[: _MOST_CALLS - 1]))
        return call

    return resize_or_bind


def _layer_key(settings: Hashable, forms: Mapping[str, Form | None]) -> Hashable | None:
    """Sizes count by their power of two, so that the grid, which is kept, suits them."""
    key: list[Hashable] = [settings]
    for name, form in forms.items():
        if form is None or name not in _SIZED:
            key += name, form
        elif len(form[0]) == 3:
            batch, channels, length = form[0]
            key += name, batch.bit_length(), channels, length.bit_length(), form[2:]
        else:
            return None
    return tuple(key)


def resizer_of(call: Call, operation: Convolution, arguments: Arguments) -> "Resizer | None":
    if not isinstance(call, GpuCall) or len(operation.task.axes) > 1 or operation.problem.transposed:
        return None
    options = arguments.options
    # These promise a search, a check or the same bits for each problem, whichever came before it.
    if options.search != "heuristic" or options.verify or options.deterministic or store_folder(options):
        return None
    batched = Operands.of(each for each in operation.operands.values() if each.batch_axis is not None)
    for routine, given in call.replay.launches:
        is_sized = any(isinstance(each, Slot) and each.name in batched for each in given)
        if is_sized and not isinstance(routine, SequenceKernelCall):
            return None
    x = arguments.arrays.get("x")
    if x is None or not operation.has_alternatives(options) or any(each.shape[2] < 2 for each in batched.values()):
        return None
    stride_unit = arguments.kind.form(x)[1][2] // batched["x"].strides[2]
    resizer = Resizer(copy(call), batched, operation.task.axes[0], stride_unit)
    forms = {name: arguments.kind.form(array) for name, array in arguments.arrays.items() if array is not None}
    return resizer if resizer.sizes_of(forms) else None


class Resizer(NamedTuple):
    # A copy, so that the call which holds this is freed without the garbage collector.
    call: GpuCall
    batched: Operands
    axis: Axis
    # What the arrays' library counts for a stride of one element.
    stride_unit: int

    def resized(self, forms: Mapping[str, Form | None], arguments: Arguments) -> Call | None:
        call = self.call
        if not (sizes := self.sizes_of(forms)) or (replay := call.replay.resized(*sizes)) is None:
            return None
        batch, x_length, y_length = sizes
        results = Operands(call.results)
        for name, operand in call.results.items():
            if name in _SIZED:
                length = x_length if name in _LIKE_X else y_length
                results[name] = operand._replace(shape=(batch, operand.shape[1], length))
        resized = call.resized(arguments, results, replay)
        resized.resizer = self
        return resized

    def span_around(self, batch: int, x_length: int) -> Span | None:
        """Returns a span of contiguous sequences that `resized` serves, and that `_layer_key` counts as one."""
        least_batch = power_of_two_below(batch)
        batches = range(least_batch, 2 * least_batch)
        kernels, stride = self.call.replay.sequence_kernels, self.axis.stride
        channels = max(operand.shape[1] for operand in self.batched.values())

        def piece_of(x: int) -> tuple[object, ...]:
            """Returns a key that never falls as x grows."""
            if min(x, y := self._y_length(x)) < 2:
                return ()
            is_too_large = batches[-1] * channels * max(x, y) >= _MOST_ELEMENTS
            return is_too_large, x.bit_length(), y.bit_length(), *(each.piece_for(x, y) for each in kernels)

        piece = piece_of(x_length)
        if piece[0] or any(operand.channels_last for operand in self.batched.values()):
            return None
        period = math.lcm(*(each.period for each in kernels))
        near = range(x_length % (period * stride), 2 * x_length, period * stride)
        xs = near[bisect_left(near, piece, key=piece_of) : bisect_right(near, piece, key=piece_of)]
        ys = range(self._y_length(xs[0]), self._y_length(xs[-1]) + 1, period)
        corners = (least_batch, xs[0]), (least_batch + 1, xs[0]), (least_batch, xs[:2][-1])
        replays = (self.call.replay.resized(count, x, self._y_length(x)) for count, x in corners)
        least, next_batch, next_lengths = filter(None, replays)
        return Span(batches, xs, ys, (least, next_batch, next_lengths))

    def _y_length(self, x_length: int) -> int:
        return self.axis.y_size + (x_length - self.axis.x_size) // self.axis.stride

    def sizes_of(self, forms: Mapping[str, Form | None]) -> tuple[int, int, int] | None:
        """Returns the batch and the two lengths, if every array is packed like its operand and has the right shape."""
        assert forms["x"] is not None
        batch, _, x_length = forms["x"][0]
        # With the same remainder, the padding is the same, and so is what the last output reaches.
        remainder = (x_length - self.axis.x_size) % self.axis.stride
        y_length, unit = self._y_length(x_length), self.stride_unit
        # A length of 1 would leave the layout open.
        if remainder or not batch or min(x_length, y_length) < 2:
            return None
        for name, operand in self.batched.items():
            channels, length = operand.shape[1], x_length if name in _LIKE_X else y_length
            if batch * channels * length >= _MOST_ELEMENTS:
                return None
            if form := forms.get(name):
                shape, strides = form[:2]
                within = (unit, unit * channels) if operand.channels_last else (unit * length, unit)
                is_packed = strides[1:] == within and (batch == 1 or strides[0] == unit * channels * length)
                if shape != (batch, channels, length) or not is_packed:
                    return None
        return batch, x_length, y_length
