"""This module chooses the cuDNN engines that an errata file blocks.

PyTorch runs the first engine in cuDNN's order that no rule matches, and a rule holds for layers of every shape. So a
slow engine is blocked only where a much faster one then runs, and no other pass of the workload loses by it.
"""

import importlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pycudnn import SearchResult
from pycudnn._conv.families.cudnn import errata_file, graph
from pycudnn._conv.families.cudnn.errata_file import Rule
from pycudnn._conv.task import lower
from pycudnn._workloads import describe
from pycudnn.cli._findings import Finding

# Both are above what a single run of an engine can be off by.
_MUCH_SLOWER_FACTOR, _MUCH_SLOWER_US = 1.25, 3.0
_NO_LOSS_FACTOR, _NO_LOSS_US = 1.05, 1.0


class Block(NamedTuple):
    rule: Rule
    # Where the engine was found wrong or slow.
    finding: Finding
    engine: SearchResult


def blocks_for(findings: Sequence[Finding]) -> list[Block]:
    # A rule must hold for the cuDNN that torch was built with, which shows only once it is imported.
    with suppress(ImportError, OSError):
        importlib.import_module("torch")
    blocks: list[Block] = []
    for finding in findings:
        for each in (*finding.candidates, *finding.engines, *filter(None, [finding.ran])):
            if each.status == "wrong" and graph.engine_of(each.name) and not _is_blocked(finding, each, blocks):
                blocks.append(_block(finding, each))
    for finding in findings:
        proposals = ([*blocks, *more] for more in _proposals(finding, blocks))
        blocks = next((each for each in proposals if not _harms(findings, blocks, each)), blocks)
    return blocks


def file_text(blocks: Sequence[Block]) -> str:
    """Returns the new errata file. It keeps the rules of the one in force, since PyTorch reads only one."""
    return errata_file.text_of([*errata_file.named_rules(), *(block.rule for block in blocks)])


def would_run(finding: Finding, blocks: Sequence[Block]) -> SearchResult | None:
    """Returns the engine that PyTorch would run with these engines blocked."""
    return next(_open_engines(finding, blocks), None)


def is_much_slower(result: SearchResult, other: SearchResult) -> bool:
    return (result.time_us or 0) > _MUCH_SLOWER_FACTOR * (other.time_us or math.inf) + _MUCH_SLOWER_US


def _proposals(finding: Finding, blocks: Sequence[Block]) -> Iterator[list[Block]]:
    """Yields, for each much faster engine, the blocks that would make PyTorch run it. The fastest comes first."""
    engines = list(_open_engines(finding, blocks))
    for place, engine in sorted(enumerate(engines), key=lambda pair: pair[1].time_us or math.inf):
        if place and all(is_much_slower(each, engine) for each in engines[:place]):
            more = [_block(finding, each) for each in engines[:place]]
            # A rule cannot tell k3=1 from k3=10 if that is the last knob.
            if not _is_blocked(finding, engine, more):
                yield more


def _harms(findings: Sequence[Finding], before: Sequence[Block], after: Sequence[Block]) -> bool:
    """Says whether any pass loses by the new blocks. A change to or from an untimed engine counts as a loss."""
    for finding in findings:
        old, new = would_run(finding, before), would_run(finding, after)
        old_us, new_us = old and old.time_us, new and new.time_us
        if old is not new and not (old_us and new_us and new_us <= _NO_LOSS_FACTOR * old_us + _NO_LOSS_US):
            return True
    return False


def _open_engines(finding: Finding, blocks: Sequence[Block]) -> Iterator[SearchResult]:
    return (each for each in finding.engines if not _is_blocked(finding, each, blocks))


def _is_blocked(finding: Finding, result: SearchResult, blocks: Sequence[Block]) -> bool:
    engine, direction = graph.engine_of(result.name), lower(finding.item.problem).direction
    return engine is not None and any(block.rule.matches(direction, *engine) for block in blocks)


def _block(finding: Finding, result: SearchResult) -> Block:
    problem, engine = finding.item.problem, graph.engine_of(result.name)
    assert engine is not None
    rule_id = f"pycudnn: {result.name} is {'wrong' if result.status == 'wrong' else 'slow'} for {describe(problem)}"
    return Block(errata_file.narrowest_rule(rule_id, lower(problem).direction, *engine), finding, result)
