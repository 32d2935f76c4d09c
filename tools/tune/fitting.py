"""Fits a cost model's weights to measured times, and says how well it then picks. kernels.py uses it."""

import math
import statistics
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

# A model's Work and Schedule, and the microseconds measured.
Timing = tuple[Any, Any, float]

CYCLES_PER_US = 1980
# A fit is checked on each of so many parts of the layers, after fitting it to the others.
FOLDS = 3


class Timings:
    """Measured times, and what the model counts for each. A *case* is one pass of one layer in one file."""

    def __init__(self, model: Any, cases: Sequence[Sequence[Timing]]) -> None:
        work, schedule, us = zip(*(timing for case in cases for timing in case), strict=True)
        self._model, self._measured = model, np.log(np.array(us) * CYCLES_PER_US)
        self._work = model.Work(*np.array(work, float).T), model.Schedule(*np.array(schedule, float).T)
        self._case_of = np.repeat(range(len(cases)), [len(case) for case in cases])
        self._ends = np.cumsum([len(case) for case in cases])[:-1]
        self._excess = np.concatenate([each - each.min() for each in np.split(self._measured, self._ends)])

    def _predicted(self, weights: Any) -> Any:
        return np.log(self._model.cycles(*self._work, self._model.Weights(*weights)))

    def regrets(self, weights: Any) -> list[float]:
        """For each case, the time of the model's pick over that of the fastest variant."""
        cases = zip(*(np.split(each, self._ends) for each in (self._excess, self._predicted(weights))), strict=True)
        return [math.exp(excess[predicted.argmin()]) for excess, predicted in cases]

    def fitted(self, start: Any) -> Any:
        from scipy.optimize import least_squares

        # It is mostly the order within a case that matters, and most among its fastest variants.
        importance = np.exp(-5 * self._excess)

        def residuals(changes: Any) -> Any:
            errors = self._predicted(start * np.exp(changes)) - self._measured
            offsets = np.bincount(self._case_of, errors * importance) / np.bincount(self._case_of, importance)
            return np.concatenate([(errors - 0.8 * offsets[self._case_of]) * np.sqrt(importance), 0.06 * changes])

        return start * np.exp(least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.05, ftol=1e-5).x)


def fitted_weights(model: Any, name: str, weights: Any, by_layer: list[list[list[Timing]]]) -> Any:
    """`by_layer` has each layer's cases. Every fit starts from `weights`."""

    def timings(folds: Container[int]) -> Timings:
        return Timings(model, [case for i, layer in enumerate(by_layer) if i % FOLDS in folds for case in layer])

    if len(by_layer) < FOLDS:
        print(f"{name}: unchanged, since fewer than {FOLDS} layers were measured")
        return weights
    start, every = np.array(weights), set(range(FOLDS))
    fitted = timings(every).fitted(start)
    left_out = [regret for fold in every for regret in timings({fold}).regrets(timings(every - {fold}).fitted(start))]
    rows = {"before": timings(every).regrets(start), "after": timings(every).regrets(fitted), "left out": left_out}
    for label, regrets in rows.items():
        mean = statistics.geometric_mean(regrets)
        print(f"{name}, {label}: its pick takes {mean:.3f} of the best, {max(regrets):.2f} at worst")
    return fitted
