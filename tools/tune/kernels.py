"""Measures many variants of a kernel, and fits its cost model's weights to the times.

    python -m tools.tune.kernels draw samples.jsonl [filters]      # no GPU: draws and compiles tilings
    python -m tools.tune.kernels measure samples.jsonl times.jsonl  # on a GPU, best with the same kernel cache
    python -m tools.tune.kernels fit times.jsonl ...                # needs SciPy; prints the weights

`--kernel` says which kernel all three are for: tiled or banded, the depthwise ones, or grouped.
Both files are scratch: they hold for one checkout only.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import pycudnn
from pycudnn._arrays.raw import RawKind
from pycudnn._conv.families import grouped
from pycudnn._conv.families.compiling import without_spills
from pycudnn._conv.families.depthwise import banded, banded_cost, choice, cost, space, tiled
from pycudnn._conv.families.depthwise.banded_space import bandings
from pycudnn._conv.families.depthwise.banding import Banding
from pycudnn._conv.families.depthwise.tiling import Tiling
from pycudnn._conv.families.grouped import choice as grouped_choice
from pycudnn._conv.families.grouped import cost as grouped_cost
from pycudnn._conv.families.grouped import space as grouped_space
from pycudnn._conv.families.grouped.boxes import Boxing, Sizes
from pycudnn._conv.families.grouped.launch import program_of
from pycudnn._conv.families.grouped.tiling import Tiling as GroupedTiling
from pycudnn._conv.task import Task, lower
from pycudnn._engine.calls.call import new_testbed
from pycudnn._engine.search.timing import Stopwatch
from pycudnn._gpu.device import Device, Kernel, Limits, described_h100
from pycudnn._gpu.gpu import gpu
from pycudnn._gpu.launch.program import Program
from pycudnn.problem import arguments_of
from tools.data import layers
from tools.tune.fitting import Timing, fitted_weights

Sample = dict[str, Any]

LIMITS = described_h100().limits
RANDOM_DRAWS = 120
# Variants predicted to be slower than the best by more than this teach the model little.
PLAUSIBLE = 1.3


class Tunable(Protocol):
    """What differs between the kernels. A *variant* is a tiling, a banding or a boxing."""

    # The module that predicts its time.
    cost: Any

    @property
    def weights(self) -> Mapping[str, Any]:
        """The model's sets of weights, by name."""

    def set_of(self, task: Task) -> str: ...

    def favourites(self, task: Task) -> Sequence[Any]: ...

    def predictions(self, task: Task, rng: random.Random) -> dict[Any, float]:
        """For all variants, or for many at random."""

    def variant_of(self, task: Task, parameters: list[Any]) -> Any: ...

    def compiled(self, task: Task, variant: Any, device: Device) -> Kernel: ...

    def programs(self, task: Task, variant: Any, device: Device) -> dict[int, Program]:
        """By partitions: the grids that it may get."""

    def cost_terms(self, task: Task, variant: Any, registers: int, partitions: int) -> tuple[Any, Any]: ...


@dataclass
class Depthwise:
    launch: Any
    cost: Any
    ranked: Callable[[Task, Limits], Sequence[Any]]
    some_variants: Callable[[Task, random.Random], Iterable[Any]]
    from_parameters: Callable[[Task, list[Any]], Any]

    @property
    def weights(self) -> Mapping[str, Any]:
        return {"contiguous": self.cost.FITTED[False], "channels_last": self.cost.FITTED[True]}

    def set_of(self, task: Task) -> str:
        return "channels_last" if task.channels_last else "contiguous"

    def favourites(self, task: Task) -> Sequence[Any]:
        return self.ranked(task, LIMITS) if task.is_depthwise else ()

    def predictions(self, task: Task, rng: random.Random) -> dict[Any, float]:
        variants = self.some_variants(space.size_class(task), rng)
        return {each: self.cost.best_grid(each, task, LIMITS, each.resident_blocks(LIMITS))[0] for each in variants}

    def variant_of(self, task: Task, parameters: list[Any]) -> Any:
        return self.from_parameters(space.size_class(task), parameters)

    def compiled(self, task: Task, variant: Any, device: Device) -> Kernel:
        return without_spills(variant, task.bias, device)

    def programs(self, task: Task, variant: Any, device: Device) -> dict[int, Program]:
        registers = self.compiled(task, variant, device).registers
        resident = device.limits.resident_blocks(variant.threads, registers, variant.shared_bytes)
        grids = self.cost.grids(variant, variant.items(task), device.limits, resident)
        return {partitions: self.launch.build(task, variant, device, partitions) for partitions in grids}

    def cost_terms(self, task: Task, variant: Any, registers: int, partitions: int) -> tuple[Any, Any]:
        resident = LIMITS.resident_blocks(variant.threads, registers, variant.shared_bytes)
        work, schedule = self.cost.cost_terms(variant, task, LIMITS, resident, partitions)
        return work, schedule


class Grouped:
    cost: Any = grouped_cost

    @property
    def weights(self) -> Mapping[str, Any]:
        return {"both layouts": grouped_cost.Weights()}

    def set_of(self, _: Task) -> str:
        return "both layouts"

    def favourites(self, task: Task) -> Sequence[Any]:
        if not grouped.wins(task, LIMITS):
            return ()
        product = grouped_space.products(task)[0]
        tilings, sizes = grouped_choice.ranked_tilings(product, LIMITS), Sizes.of(task, product)
        return [grouped_choice.best_boxing(each, sizes, each.registers, LIMITS)[1] for each in tilings]

    def predictions(self, task: Task, _: random.Random) -> dict[Any, float]:
        product, found = grouped_space.products(task)[0], {}
        for tiling in grouped_space.tilings(product, LIMITS):
            for boxing in grouped_space.boxings(tiling, Sizes.of(task, product), LIMITS):
                found[boxing] = grouped_cost.predicted_cycles(
                    boxing, LIMITS, boxing.resident_blocks(tiling.registers, LIMITS)
                )
        return found

    def variant_of(self, task: Task, parameters: list[Any]) -> Any:
        product, (tiling, box) = grouped_space.products(task)[0], parameters
        return Boxing(GroupedTiling.of(product, tiling), Sizes.of(task, product), tuple(box))

    def compiled(self, task: Task, variant: Any, device: Device) -> Kernel:
        return without_spills(variant.tiling, task.bias, device)

    def programs(self, task: Task, variant: Any, device: Device) -> dict[int, Program]:
        kernel = self.compiled(task, variant, device)
        resident = variant.resident_blocks(kernel.registers, device.limits)
        grids = {
            grouped_cost.partitions_for(variant, device.limits, each) for each in (resident, max(resident // 2, 1))
        }
        return {partitions: program_of(task, variant, kernel, partitions, device) for partitions in grids}

    def cost_terms(self, task: Task, variant: Any, registers: int, partitions: int) -> tuple[Any, Any]:
        return grouped_cost.cost_terms(variant, LIMITS, variant.resident_blocks(registers, LIMITS), partitions)


def draw(name: str, case: layers.Case, count: int, seed: int) -> list[Sample]:
    """The model's favourites, then plausible variants at random."""
    kernel, rng, task = KERNELS[name], random.Random(f"{case}{seed}"), lower(case.problem)
    favourites = kernel.favourites(task)[: (count + 2) // 3]
    if not favourites:
        return []
    costs = kernel.predictions(task, rng)
    ranked = sorted(costs, key=costs.__getitem__)
    plausible = [variant for variant in ranked if costs[variant] < PLAUSIBLE * costs[ranked[0]]]
    others = rng.sample(plausible, len(plausible)) + ranked
    samples, shared = [], {"case": str(case), "problem": arguments_of(case.problem)}
    for variant in list(dict.fromkeys([*favourites, *others]))[:count]:
        with suppress(pycudnn.NotSupportedError):
            registers = kernel.compiled(task, variant, described_h100()).registers
            samples.append({**shared, "variant": variant.parameters, "registers": registers})
    return samples


def _some_tilings(task: Task, rng: random.Random) -> Iterable[Tiling]:
    tiles = [tile for tile in space.thread_tiles(task) if tile.is_unrolled]
    for _ in range(RANDOM_DRAWS):
        tilings = space.tilings(rng.choice(tiles), *rng.choice(choice.BLOCKS), rng.choice(choice.STAGES))
        yield from (tiling for tiling in tilings if space.fits(tiling, LIMITS))


def _some_bandings(task: Task, _: random.Random) -> Iterable[Banding]:
    return bandings(task, LIMITS)


def _banding_of(task: Task, parameters: list[Any]) -> Banding:
    return Banding(task, *parameters)


KERNELS: dict[str, Tunable] = {
    "tiled": Depthwise(tiled, cost, choice.ranked_tilings, _some_tilings, space.tiling_of),
    "banded": Depthwise(banded, banded_cost, banded.ranked_bandings, _some_bandings, _banding_of),
    "grouped": Grouped(),
}


def measure(kernel: Tunable, samples: list[Sample], output: Path) -> None:
    device = gpu()
    testbed = new_testbed(RawKind(), pycudnn.Options(), device, 0)
    with device.current(), output.open("a", buffering=1) as log:
        for _, group in groupby(samples, key=lambda sample: sample["case"]):
            of_case = list(group)
            problem = pycudnn.Problem(**of_case[0]["problem"])
            task, stopwatch = lower(problem), Stopwatch(lower(problem).operands, problem.alignment, testbed)
            for sample in of_case:
                programs = kernel.programs(task, kernel.variant_of(task, sample["variant"]), device)
                times = {partitions: stopwatch.precisely(program).us for partitions, program in programs.items()}
                print(json.dumps({**sample, "times": list(times.items())}), file=log)


def fit(kernel: Tunable, samples: list[Sample]) -> None:
    """Prints each weight with its value in each of the model's sets, as its source has it."""
    layers_by_set: dict[str, dict[str, dict[str, list[Timing]]]] = {each: {} for each in kernel.weights}
    for sample in samples:
        problem = pycudnn.Problem(**sample["problem"])
        task = lower(problem)
        variant = kernel.variant_of(task, sample["variant"])
        of_layer = layers_by_set[kernel.set_of(task)].setdefault(layers.layer_name(problem), defaultdict(list))
        of_layer[sample["file"] + sample["case"]] += [
            (*kernel.cost_terms(task, variant, sample["registers"], count), us) for count, us in sample["times"]
        ]
    columns = [
        fitted_weights(kernel.cost, name, weights, [list(each.values()) for each in layers_by_set[name].values()])
        for name, weights in kernel.weights.items()
    ]
    for name, *values in zip(kernel.cost.Weights._fields, *columns, strict=True):
        rounded = tuple(float(f"{value:.3g}") for value in values)
        print(f'    "{name}": {rounded},' if len(rounded) > 1 else f"    {name}: float = {rounded[0]}")


def read(paths: list[Path]) -> list[Sample]:
    return [json.loads(line) | {"file": str(path)} for path in paths for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("draw", "measure", "fit"))
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--kernel", choices=KERNELS, default="tiled")
    parser.add_argument("--count", type=int, default=10, help="variants drawn per case")
    parser.add_argument("--seed", type=int, default=0)
    layers.add_filters(parser)
    arguments = parser.parse_args()
    kernel = KERNELS[arguments.kernel]
    if arguments.command == "fit":
        fit(kernel, read(arguments.files))
    elif arguments.command == "measure":
        measure(kernel, read(arguments.files[:-1]), arguments.files[-1])
    else:
        # Without a stride, the data gradient of groups is the forward pass again.
        cases = [
            case
            for case in layers.chosen_cases(parser, arguments)
            if case.problem.direction != "backward_data" or max(case.problem.stride) > 1 or case.problem.groups == 1
            if case.problem.direction != "backward" or not case.problem.transposed
        ]
        with ProcessPoolExecutor() as pool, arguments.files[0].open("a", buffering=1) as log:
            for samples in pool.map(partial(draw, arguments.kernel, count=arguments.count, seed=arguments.seed), cases):
                log.writelines(json.dumps(sample) + "\n" for sample in samples)


if __name__ == "__main__":
    main()
