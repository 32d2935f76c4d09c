"""Runs all the cases, and sums up how they ended."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pycudnn.errors import ArgumentTypeError
from pycudnn.testing._backends import backend_named
from pycudnn.testing._cases import layer_of, name_as_first_call, stride_cases
from pycudnn.testing._running import Outcome
from pycudnn.testing._script import import_line, script

_FAILURES_SHOWN = 3


@dataclass(frozen=True)
class Report:
    cases: tuple[Outcome, ...]

    @property
    def failures(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.cases if not outcome.ok)

    @property
    def ok(self) -> bool:
        """Returns whether no case failed. A function that refuses every case has shown nothing, and is not ok."""
        return not self.failures and any(outcome.status == "right" for outcome in self.cases)

    def __str__(self) -> str:
        counts = Counter(outcome.status for outcome in self.cases)
        summary = ", ".join(f"{counts[status]} {status}" for status in ("right", "refused", "wrong", "mutated"))
        shown = () if self.ok else self.failures[:_FAILURES_SHOWN] or self.cases[:1]
        return "\n\n".join([f"{len(self.cases)} cases: {summary}", *map(str, shown)])


def check_strides(
    fn: Callable[..., Any],
    *,
    direction: str = "forward",
    backend: str = "numpy",
    check_layout: bool = False,
    out: bool | None = None,
    dtype: Any = "float32",
    residual: bool = False,
) -> Report:
    """Calls a 2-D convolution on operands in every kind of storage, and checks what it did.

    Args:
        fn: takes (x, w), (dy, w, x_shape) or (x, dy, w_shape) by direction, and then stride, padding, dilation
            and groups as keywords.
        backend: the library of the operands: "numpy", "torch" or "cupy".
        check_layout: also require of the result the layout that pycudnn gives it.
        out: whether to pass strided outputs as `out=` too. By default, if `fn` has a parameter of that name.
        dtype: of the operands. Only torch has bfloat16.
        residual: whether to pass a `residual=`, which `fn` must add to y.
    """
    if not callable(fn):
        raise ArgumentTypeError(f"fn={fn!r} must be callable")
    out = _takes_out(fn) if out is None else out
    outcomes: dict[str, Outcome] = {}
    layer_starts: dict[str, int] = {}
    depends_on_order, fn_import = False, import_line(fn)
    for position, case in enumerate(stride_cases(direction, backend, out=out, dtype=dtype, residual=residual)):
        outcome = case._outcome(fn, check_layout)
        if case.after and outcome.status != (as_first := outcomes[name_as_first_call(case)]).status:
            depends_on_order = True
            if outcome.status == "refused" and as_first.status == "right":
                outcome = Outcome(case, "wrong", f"it refuses what it computes as a first call: {outcome.detail}")
        start = layer_starts.setdefault(layer_of(case), position)
        if not outcome.ok:
            # The cases on call order come first, so that the others' scripts leave out calls that do not matter.
            replayed = range(start, position) if depends_on_order and not case.after else range(0)
            shown = case if depends_on_order else replace(case, after=None)
            outcome = replace(outcome, script=script(fn_import, shown, check_layout, replayed, out))
        outcomes[case.name] = outcome
        if not outcome.ok and backend_named(backend).fault():
            break  # CUDA refuses all further work in this process.
    return Report(tuple(outcomes.values()))


def _takes_out(fn: Callable[..., Any]) -> bool:
    try:
        return "out" in inspect.signature(fn).parameters
    except ValueError:  # A built-in without a signature.
        return False
