"""Times pycudnn against PyTorch and a copy, and checks the values of what it timed.

    python -m tools.bench.convolution --kind mainstream
    python -m tools.bench.convolution --kind mainstream --specialize never
    python -m tools.bench.convolution --kind depthwise --slices --no-torch
    python -m tools.bench.convolution --kind dense grouped
    python -m tools.bench.convolution --kind dense grouped --search exhaustive
    python -m tools.bench.convolution --role stem head --format bf16-last bf16
    python -m tools.bench.convolution --layer w96x1x7x7 --format bf16-last --no-torch
    python -m tools.bench.convolution --host
    python -m tools.bench.convolution --first-calls --model mobilenetv2 --format bf16-last --search exhaustive

Defaults run against PyTorch's defaults, and exhaustive search against its benchmark mode.
docs/performance.md has the method.
"""

import argparse
import math
import statistics
import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from multiprocessing import get_context
from typing import Any, NamedTuple

# Measure this checkout, whatever is installed.
import pycudnn
from pycudnn._conv.operation import Convolution
from pycudnn._conv.task import lower, problem_operands
from pycudnn._core.checks import INT64_MAX
from pycudnn._core.operands import Strided
from pycudnn._engine.search import search
from pycudnn._gpu.gpu import gpu
from tools.bench.turns import in_turns, shares_of
from tools.data import layers, results
from tools.data.layers import SLICES
from tools.data.results import Row, layer_speed_ups

# About what Hopper's tensor cores reach in 16 bits.
_OPERATIONS_PER_US = 700e6


class Setup(NamedTuple):
    options: pycudnn.Options
    with_torch: bool
    with_slices: bool

    def calls(self, problem: pycudnn.Problem) -> dict[str, Callable[..., Any]]:
        """Ours and PyTorch's, by the column that their time goes in."""
        from tools.bench import measuring

        calls = {"us": measuring.pycudnn_call(problem, self.options)}
        if self.with_torch:
            calls["torch_us"] = measuring.torch_call(problem)
        return calls

    def slice_forms(self, problem: pycudnn.Problem) -> dict[str, dict[str, Strided]]:
        return {name: layers.slice_forms(problem, name) for name in SLICES * self.with_slices}


def checked(case: layers.Case, setup: Setup, turn: AbstractContextManager[Any]) -> float:
    """Runs each call once, which compiles and plans it, and returns the worst error of ours."""
    import torch

    from tools.bench import measuring

    problem, calls = case.problem, setup.calls(case.problem)
    (operands,) = measuring.operand_sets(problem, most=1)
    tf32, errors = not case.kind.endswith(("mainstream", "depthwise")), []
    if setup.with_torch:
        calls["torch_us"](operands)
    sliced = (measuring.as_slices(problem, operands, forms) for forms in setup.slice_forms(problem).values())
    for each in chain([operands], sliced):
        for name in problem_operands(problem).outputs:
            each[name].fill_(math.nan)
        calls["us"](each)
        torch.cuda.empty_cache()
        # The float64 reference takes many times the layer's memory, so processes take turns at it.
        with turn:
            errors.append(measuring.worst_error(problem, each, tf32))
            torch.cuda.empty_cache()
    return max(errors)


def measure(case: layers.Case, setup: Setup, error: float | None) -> Row:
    from tools.bench import measuring

    error = checked(case, setup, nullcontext()) if error is None else error
    measuring.free_old_graphs()
    problem = case.problem
    sets, calls = measuring.operand_sets(problem), setup.calls(problem)
    row: Row = {"layer": case.layer, "kind": case.kind, "format": case.format, "direction": problem.direction}
    row |= measuring.device_times(calls, sets)
    for name, forms in setup.slice_forms(problem).items():
        sliced = [measuring.as_slices(problem, each, forms) for each in sets]
        row[f"{name}_us"] = measuring.device_time(calls["us"], sliced)
    row |= {"error": error, "algorithm": pycudnn.Plan(problem, setup.options).algorithm}
    row["copy_us"] = measuring.copy_time(sets)
    if role := layers.role_of(problem):
        task = lower(problem)
        arithmetic_us = 2 * task.y.size * task.w.size / task.y_channels / _OPERATIONS_PER_US
        row |= {"role": role, "floor_us": max(row["copy_us"], arithmetic_us)}
    if problem.direction == "backward":
        row["separate_us"] = measuring.device_time(measuring.separate_calls(problem, setup.options), sets)
    return row


def describe(row: Row) -> str:
    rivals = "".join(
        f"  {name} {row[f'{name}_us'] / row['us']:5.2f}x"
        for name in ("torch", "separate", *SLICES)
        if f"{name}_us" in row
    )
    return (
        f"{row['layer']:54} {row['format']:9} {row['direction']:15} {row['us']:8.1f} us "
        f"{row['us'] / row['copy_us']:5.2f} copies{rivals}  {row['algorithm']}{'  WRONG' * (not row['error'] <= 1)}"
    )


def summarize(rows: list[Row]) -> None:
    groups = defaultdict(list)
    for row in rows:
        for kind in filter(None, (row["kind"], row.get("role"), f"all {layers.wider_kind(row['kind'])}")):
            groups[kind, row["format"], "conv_backward" if row["direction"] == "backward" else "passes"].append(row)
    print("\nGeometric means")
    for (kind, name, what), group in sorted(groups.items()):
        copies = statistics.geometric_mean(row["us"] / row["copy_us"] for row in group)
        line = f"{kind:18} {name:9} {len(group):3} {what}  {copies:5.2f} copies"
        if kind in layers.ROLES:
            line += f"  {statistics.geometric_mean(row['us'] / row['floor_us'] for row in group):5.2f} floors"
        for rival in ("torch", "separate"):
            if speedups := [row[f"{rival}_us"] / row["us"] for row in group if f"{rival}_us" in row]:
                line += f"  {rival} {statistics.geometric_mean(speedups):5.2f}x (least pass {min(speedups):.2f}x)"
        for sliced in SLICES:
            if ratios := [row[f"{sliced}_us"] / row["us"] for row in group if f"{sliced}_us" in row]:
                line += f"  {sliced} {statistics.geometric_mean(ratios):.2f}x the time (at most {max(ratios):.2f}x)"
        if "torch_us" in group[0]:
            line += f"  least layer {min(layer_speed_ups(group)):.2f}x"
        print(line)


def prepare_share(
    shares: list[list[layers.Case]], setup: Setup, turn: AbstractContextManager[Any], index: int
) -> dict[layers.Case, float | None]:
    """Returns the cases that pycudnn supports, each with its error if that is known yet."""
    import torch

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = is_timed = setup.options.search == "exhaustive"
    errors: dict[layers.Case, float | None] = {}
    for case in shares[index]:
        try:
            if is_timed:
                # Other processes are using the GPU, so the candidates are only built.
                search(Convolution(case.problem), setup.options, gpu(), testbed=None)
            errors[case] = None if is_timed else checked(case, setup, turn)
        except pycudnn.NotSupportedError as error:
            print(f"{case}: {str(error).splitlines()[-1].strip()}")
    torch.cuda.empty_cache()
    return errors


def measure_share(setup: Setup, errors: dict[layers.Case, float | None]) -> dict[layers.Case, Row]:
    import torch

    rows = {}
    for case, error in errors.items():
        rows[case] = measure(case, setup, error)
        print(describe(rows[case]), flush=True)
    torch.cuda.empty_cache()
    return rows


def run(cases: list[layers.Case], setup: Setup) -> list[Row]:
    """Each core prepares a share of the cases, in a process that later has the GPU to itself to time them."""
    # A layer's passes stay together, and so share the time of their copy.
    passes = [list(group) for _, group in groupby(cases, lambda case: (case.layer, case.format))]
    shares = [list(chain(*share)) for share in shares_of(passes)]
    with get_context("spawn").Manager() as manager:
        steps = partial(prepare_share, shares, setup, manager.Lock()), partial(measure_share, setup)
        rows = ChainMap(*in_turns([(index,) for index in range(len(shares))], *steps))
    return [rows[case] for case in cases if case in rows]


def record(rows: list[Row], options: pycudnn.Options, with_slices: bool) -> None:
    for kind in {layers.wider_kind(row["kind"]) for row in rows}:
        of_kind = [row for row in rows if layers.wider_kind(row["kind"]) == kind]
        unusual = ["exhaustive"] * (options.search == "exhaustive") + ["any size"] * (options.specialize == "never")
        results.record(", ".join([kind, *unusual, *["slices"] * with_slices]), of_kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    layers.add_filters(parser)
    parser.add_argument("--search", choices=("heuristic", "exhaustive"), default="heuristic")
    parser.add_argument("--specialize", choices=("now", "never"), default="now", help="never: the kernels for any size")
    parser.add_argument("--algorithm", help="a family or a candidate's name")
    parser.add_argument("--no-workspace-limit", action="store_true", help="as in PyTorch, and under enable()")
    parser.add_argument("--no-torch", action="store_true", help="leave out PyTorch, whose own search is slow")
    parser.add_argument("--slices", action="store_true", help="also time inputs that are channel slices or crops")
    parser.add_argument("--host", action="store_true", help="measure host time per call instead")
    parser.add_argument("--first-calls", action="store_true", help="measure first calls with cold caches instead")
    parser.add_argument("--list", action="store_true", help="print the cases and measure nothing; needs no GPU")
    results.add_flag(parser)
    arguments = parser.parse_args()
    cases = layers.chosen_cases(parser, arguments)
    if arguments.record and (arguments.first_calls or (arguments.no_torch and not arguments.slices)):
        parser.error("--record cannot go with --first-calls, nor with --no-torch unless it is for --slices")
    if arguments.list:
        print(*cases, sep="\n")
        return
    try:
        # PyTorch allows TF32 in convolutions by default, so both sides do.
        options = pycudnn.Options(
            search=arguments.search, algorithm=arguments.algorithm, allow_tf32=True, specialize=arguments.specialize
        )
        if arguments.no_workspace_limit:
            options = replace(options, workspace_limit=INT64_MAX)
        gpu()
    except pycudnn.Error as error:
        parser.error(str(error))

    import torch

    from tools.bench import overheads

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = arguments.search == "exhaustive"
    print(results.setting())
    if arguments.host:
        rows = overheads.host_times()
        if arguments.record:
            results.record("host", rows)
    elif arguments.first_calls:
        overheads.report_first_calls(cases, replace(options, specialize="auto"), not arguments.no_torch)
    else:
        rows = run(cases, Setup(options, not arguments.no_torch, arguments.slices))
        summarize(rows)
        if wrong := sum(not row["error"] <= 1 for row in rows):
            sys.exit(f"{wrong} cases gave wrong values")
        if arguments.record:
            record(rows, options, arguments.slices)


if __name__ == "__main__":
    main()
