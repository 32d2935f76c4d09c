"""Measures many tilings and fits the cost model's weights to the times.

    python tools/tune_depthwise.py draw samples.jsonl [filters]      # no GPU: draws and compiles tilings
    python tools/tune_depthwise.py measure samples.jsonl times.jsonl  # on a GPU, best with the same kernel cache
    python tools/tune_depthwise.py fit times.jsonl ...                # needs SciPy; prints Weights for cost.py

Both files are scratch: they hold for one checkout only.
"""

import argparse
import json
import random
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pycudnn
from pycudnn._arrays.raw import RawKind
from pycudnn._calls.call import bench_for
from pycudnn._families.depthwise import choice, cost, space, tiled
from pycudnn._families.depthwise.tiling import Tiling
from pycudnn._runtime.device import described_h100
from pycudnn._runtime.gpu import gpu
from pycudnn._search.timing import Stopwatch
from pycudnn._task import lower
from pycudnn.problem import arguments_of
from tools import layers

Sample = dict[str, Any]

LIMITS = described_h100().limits
CYCLES_PER_US = 1980
RANDOM_DRAWS = 120
# Tilings predicted to be slower than the best by more than this teach the model little.
PLAUSIBLE = 1.3


def draw(case: layers.Case, count: int, seed: int) -> list[Sample]:
    """The model's favourites, then plausible tilings at random."""
    rng, task = random.Random(f"{case}{seed}"), lower(case.problem)
    favourites = choice.ranked_tilings(task, LIMITS)[: (count + 2) // 3]
    if not favourites:
        return []
    tiles = list(space.thread_tiles(space.size_class(task)))
    drawn = (
        space.tilings(rng.choice(tiles), *rng.choice(choice.BLOCKS), rng.choice(choice.STAGES))
        for _ in range(RANDOM_DRAWS)
    )
    costs = {
        tiling: choice.predicted_cycles(tiling, task, LIMITS)
        for tilings in drawn
        for tiling in tilings
        if space.fits(tiling, LIMITS)
    }
    ranked = sorted(costs, key=costs.__getitem__)
    plausible = [tiling for tiling in ranked if costs[tiling] < PLAUSIBLE * costs[ranked[0]]]
    others = rng.sample(plausible, len(plausible)) + ranked
    problem = arguments_of(case.problem)
    samples = []
    for tiling in list(dict.fromkeys([*favourites, *others]))[:count]:
        with suppress(pycudnn.NotSupportedError):
            registers = tiled.compiled(tiling, task.bias, described_h100()).registers
            samples.append({"case": str(case), "problem": problem, "tiling": _spelled(tiling), "registers": registers})
    return samples


def _spelled(tiling: Tiling) -> list[Any]:
    _, rows, columns = tiling.thread.axes
    block = [tiling.tiles, tiling.block_groups, tiling.slots, tiling.stages]
    return [tiling.thread.lane_groups, rows.rolled, rows.tile, columns.tile, *block]


def _tiling_of(sample: Sample) -> Tiling:
    lane_groups, rolled, rows, columns, tiles, *block = sample["tiling"]
    task = space.size_class(lower(pycudnn.Problem(**sample["problem"])))
    return Tiling(space.thread_tile(task, lane_groups, rolled, rows, columns), tuple(tiles), *block)


def measure(samples: list[Sample], output: Path) -> None:
    """Times each tiling with the grid that the rule gives it, and with smaller and larger ones."""
    device = gpu()
    bench = bench_for(RawKind(), pycudnn.Options(), device, 0)
    with device.current(), output.open("a", buffering=1) as log:
        for _, group in groupby(samples, key=lambda sample: sample["case"]):
            of_case = list(group)
            problem = pycudnn.Problem(**of_case[0]["problem"])
            task, stopwatch = lower(problem), Stopwatch.of(problem, bench)
            for sample in of_case:
                tiling = _tiling_of(sample)
                usual = tiled.usual_partitions(task, tiling, tiled.compiled(tiling, task.bias, device), device)
                grids = (min(max(int(usual * factor), 1), tiling.items(task)) for factor in (1, 0.25, 0.5, 2, 4))
                times = {
                    partitions: stopwatch.precisely(tiled.build(task, tiling, device, partitions)).us
                    for partitions in dict.fromkeys(grids)
                }
                print(json.dumps({**sample, "times": list(times.items())}), file=log)


def fit(samples: list[Sample]) -> None:
    from scipy.optimize import least_squares

    cases: dict[str, list[tuple[cost.Work, cost.Schedule, float]]] = defaultdict(list)
    for sample in samples:
        task, tiling = lower(pycudnn.Problem(**sample["problem"])), _tiling_of(sample)
        resident = LIMITS.resident_blocks(tiling.threads, sample["registers"], tiling.shared_bytes)
        cases[sample["file"] + sample["case"]] += [
            (*cost.demand(tiling, task, LIMITS, resident, count), us) for count, us in sample["times"]
        ]
    rows = [(index, *row) for index, of_case in enumerate(cases.values()) for row in of_case]
    case_of, measured = np.array([row[0] for row in rows]), np.log([row[3] * CYCLES_PER_US for row in rows])
    work = cost.Work(*np.array([row[1] for row in rows], float).T)
    schedule = cost.Schedule(*np.array([row[2] for row in rows], float).T)
    slices = [case_of == index for index in range(len(cases))]
    # Only the order within a case matters, and most among its fastest tilings.
    importance = np.exp(-2 * (measured - np.array([measured[each].min() for each in slices])[case_of]))
    start = np.log(cost.Weights())

    def predicted(log_weights: Any) -> Any:
        return np.log(cost.cycles(work, schedule, cost.Weights(*np.exp(log_weights))))

    def residuals(log_weights: Any) -> Any:
        errors = predicted(log_weights) - measured
        offsets = np.bincount(case_of, errors * importance) / np.bincount(case_of, importance)
        return np.concatenate([(errors - 0.8 * offsets[case_of]) * np.sqrt(importance), 0.05 * (log_weights - start)])

    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.05).x
    for label, log_weights in (("before", start), ("after", fitted)):
        guesses = predicted(log_weights)
        regrets = [np.exp(measured[each][guesses[each].argmin()] - measured[each].min()) for each in slices]
        print(
            f"{label}: its pick takes {statistics.geometric_mean(regrets):.3f} of the best, {max(regrets):.2f} at worst"
        )
    for name, value in zip(cost.Weights._fields, np.exp(fitted), strict=True):
        print(f"    {name}: float = {float(f'{value:.3g}')}")


def read(paths: list[Path]) -> list[Sample]:
    return [json.loads(line) | {"file": str(path)} for path in paths for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("draw", "measure", "fit"))
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=10, help="tilings drawn per case")
    parser.add_argument("--seed", type=int, default=0)
    layers.add_filters(parser)
    parser.set_defaults(kind=["depthwise"])
    arguments = parser.parse_args()
    if arguments.command == "fit":
        fit(read(arguments.files))
    elif arguments.command == "measure":
        measure(read(arguments.files[:-1]), arguments.files[-1])
    else:
        # Without a stride, the data gradient is the forward pass again.
        cases = [
            case
            for case in layers.chosen_cases(parser, arguments)
            if case.problem.direction != "backward_data" or max(case.problem.stride) > 1
            if case.problem.direction != "backward" or not case.problem.transposed
        ]
        with ProcessPoolExecutor() as pool, arguments.files[0].open("a", buffering=1) as log:
            for samples in pool.map(partial(draw, count=arguments.count, seed=arguments.seed), cases):
                log.writelines(json.dumps(sample) + "\n" for sample in samples)


if __name__ == "__main__":
    main()
