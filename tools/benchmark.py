"""Times pycudnn against PyTorch and a copy, and checks the values of what it timed.

    python tools/benchmark.py --kind mainstream
    python tools/benchmark.py --kind mainstream --specialize never
    python tools/benchmark.py --kind depthwise --slices --no-torch
    python tools/benchmark.py --kind dense grouped
    python tools/benchmark.py --kind dense grouped --search exhaustive
    python tools/benchmark.py --role stem head --format bf16-last bf16
    python tools/benchmark.py --layer w96x1x7x7 --format bf16-last --no-torch
    python tools/benchmark.py --host
    python tools/benchmark.py --first-calls --model mobilenetv2 --format bf16-last --search exhaustive

Defaults run against PyTorch's defaults, and exhaustive search against its benchmark mode.
docs/performance.md has the method.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice, product, repeat
from multiprocessing import get_context
from pathlib import Path

# Measure this checkout, whatever is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pycudnn
from pycudnn._families import depthwise, grouped
from pycudnn._families.cudnn import graph
from pycudnn._launch.in_place import reading_in_place
from pycudnn._ops.convolution import Convolution
from pycudnn._runtime.device import described_h100
from pycudnn._runtime.gpu import gpu
from pycudnn._search.result import attempt
from pycudnn._task import lower
from tools import layers, results
from tools.layers import SLICES
from tools.results import Row, layer_speed_ups

# About what Hopper's tensor cores reach in 16 bits.
_OPERATIONS_PER_US = 700e6


def precompile(problem: pycudnn.Problem, options: pycudnn.Options, with_cudnn: bool, with_slices: bool) -> None:
    """Warms the disk caches: ours, and NVRTC's own, which serves cuDNN's run-time engines for torch too."""
    task, most = lower(problem), 1 if options.search == "heuristic" else None
    if task.is_depthwise and not (problem.transposed and problem.direction == "backward"):
        place = depthwise.AnySize.ALONE if options.specialize == "never" else depthwise.AnySize.LAST
        candidates = list(depthwise.propose_fast(task, described_h100(), place))
        programs = [attempt(candidate, options, described_h100()).program for candidate in candidates[:most]]
        for program, kind in product(filter(None, programs), SLICES * with_slices):
            reading_in_place(program, Convolution(problem).slices(layers.slice_forms(problem, kind)))
    elif problem.direction != "backward":
        for candidate in islice(grouped.propose_if_it_wins(task, described_h100()), most):
            attempt(candidate, options, described_h100())
    if with_cudnn and problem.direction != "backward":
        with gpu().current():
            for candidate in islice(graph.propose(task, gpu()), most):
                attempt(candidate, options, gpu())


def measure(case: layers.Case, options: pycudnn.Options, with_torch: bool, with_slices: bool) -> Row:
    from tools import measuring

    measuring.free_old_graphs()
    problem = case.problem
    sets = measuring.operand_sets(problem)
    row: Row = {"layer": case.layer, "kind": case.kind, "format": case.format, "direction": problem.direction}
    call, tf32 = measuring.pycudnn_call(problem, options), not case.kind.endswith(("mainstream", "depthwise"))
    row["us"] = measuring.device_time(call, sets)
    errors = [measuring.worst_error(problem, sets[-1], tf32)]
    for name in SLICES * with_slices:
        forms = layers.slice_forms(problem, name)
        sliced = [measuring.as_slices(problem, each, forms) for each in sets]
        row[f"{name}_us"] = measuring.device_time(call, sliced)
        errors.append(measuring.worst_error(problem, sliced[-1], tf32))
    row["error"] = max(errors)
    row["algorithm"] = pycudnn.Plan(problem, options).algorithm
    row["copy_us"] = measuring.copy_time(sets)
    if role := layers.role_of(problem):
        task = lower(problem)
        arithmetic_us = 2 * task.y.size * task.w.size / task.y_channels / _OPERATIONS_PER_US
        row |= {"role": role, "floor_us": max(row["copy_us"], arithmetic_us)}
    if problem.direction == "backward":
        row["separate_us"] = measuring.device_time(measuring.separate_calls(problem, options), sets)
    if with_torch:
        row["torch_us"] = measuring.device_time(measuring.torch_call(problem), sets)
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


def run(cases: list[layers.Case], options: pycudnn.Options, with_torch: bool, with_slices: bool) -> list[Row]:
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        # torch has kernels of its own for contiguous depthwise layers.
        with_cudnn = (with_torch and "last" in c.format if c.kind in layers.KINDS[:2] else True for c in cases)
        list(pool.map(precompile, (case.problem for case in cases), repeat(options), with_cudnn, repeat(with_slices)))
    rows = []
    for case in cases:
        try:
            rows.append(measure(case, options, with_torch, with_slices))
        except pycudnn.NotSupportedError as error:
            print(f"{case}: {str(error).splitlines()[-1].strip()}")
            continue
        print(describe(rows[-1]), flush=True)
    return rows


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
        gpu()
    except pycudnn.Error as error:
        parser.error(str(error))

    import torch

    from tools import overheads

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
        rows = run(cases, options, not arguments.no_torch, arguments.slices)
        summarize(rows)
        if wrong := sum(not row["error"] <= 1 for row in rows):
            sys.exit(f"{wrong} cases gave wrong values")
        if arguments.record:
            record(rows, options, arguments.slices)


if __name__ == "__main__":
    main()
