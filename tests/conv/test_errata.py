"""The errata file that PyTorch reads: obeyed, and written by `search --errata`. The real cuDNN plans."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import pycudnn
from pycudnn import Problem
from pycudnn._conv.families.cudnn import errata, errata_file, graph
from pycudnn._conv.task import lower
from pycudnn._gpu.device import described_h100
from pycudnn._workloads import Item, Workload
from pycudnn.cli import _search
from tests.support.command import command, refusal
from tests.support.simulated_gpu import simulated_gpu

LAYER = Problem((8, 64, 28, 28), (64, 64, 3, 3), dtype="bfloat16", layout="channels_last", padding=1)
VERSION = sum(part * scale for part, scale in zip(pycudnn.cudnn.version(), (10000, 100, 1), strict=True))


def order(problem=LAYER):
    return [each.name for each in graph.in_cudnns_order(lower(problem), described_h100())]


def is_blocked(rules, name, operation="ConvFwd"):
    """As cuDNN's frontend decides it, from the plan's tag."""
    tag = f"{operation}_{name.replace('graph:engine', 'eng').replace(',', '_')}"
    return any(
        f"{tag}_".startswith(f"{rule['operation']}_eng{rule['engine']}_")
        and rule["cudnn_version_start"] <= VERSION < rule["cudnn_version_end"]
        and all(piece in tag for piece in rule["knob"])
        for rule in rules
    )


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with simulated_gpu() as device:
        device.times = dict.fromkeys(order() + order(replace(LAYER, dtype="float32")), 100.0)
        yield device


@pytest.fixture
def named(monkeypatch, gpu):
    def name(*rules, text=None, encoding="utf-8"):
        Path("mine.json").write_text(text or json.dumps({"version": 1, "rules": rules}), encoding)
        monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", "mine.json")
        pycudnn.clear_caches()

    return name


@pytest.fixture
def written(gpu, monkeypatch):
    """Takes each problem with what ran, and returns the rules and the report."""

    def search(*passes):
        items = tuple(Item(problem, 1, {ran: 1} if ran else {}) for problem, ran in passes)
        monkeypatch.setattr(_search._workloads, "read", lambda *_, **__: Workload("cuDNN log", items))
        finished = command("search", "some.log", "--device", 0, "--errata", "errata.json", "--html", "page.html")
        assert finished.status == 0, finished.stdout
        return json.loads(Path("errata.json").read_text())["rules"], finished.stdout

    return search


def picked(problem=LAYER, **options):
    return pycudnn.Plan(problem, pycudnn.Options(**options), device=0).algorithm


@pytest.mark.parametrize(
    ("fields", "blocks"),
    [
        ({}, True),
        ({"cudnn_version_start": VERSION, "cudnn_version_end": -1}, True),
        ({"input_shape": [1, 1, 1, 1], "shape_format": "NCHW"}, True),
        ({"cudnn_version_end": VERSION}, False),
        ({"cudnn_version_start": VERSION + 1}, False),
        ({"operation": "ConvBwdData"}, False),
        ({"knob": ["k99=1"]}, False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_rule_blocks_what_it_blocks_in_pytorch(named, fields, blocks, encoding):
    first = picked()
    named({"rule_id": "mine", "operation": "ConvFwd", "engine": graph.engine_of(first)[0]} | fields, encoding=encoding)
    assert (picked() != first) == blocks
    if blocks:
        with pytest.raises(pycudnn.NotSupportedError, match="blocks it, by the rule 'mine'"):
            picked(algorithm=first)


def test_neither_a_store_nor_a_fixed_function_call_gets_around_a_rule(named, gpu):
    first = order()[0]
    gpu.times[first] = 1.0
    assert picked(search="exhaustive", store="tuning") == first
    named({"operation": "ConvFwd", "engine": graph.engine_of(first)[0]})
    assert picked(store="tuning") != first
    assert errata.users_objection_to_unseen_engine("forward")
    assert not errata.users_objection_to_unseen_engine("backward_data")


@pytest.mark.parametrize("text", ["{", "[]", '{"rules": [{"engine": 1}]}', '{"rules": [{"operation": "ConvFwd"}]}'])
def test_a_faulty_file_is_refused_by_name(named, text):
    named(text=text)
    with pytest.raises(pycudnn.ArgumentError, match=r"mine\.json' is not an errata file"):
        picked()
    assert "is not an errata file" in refusal("search", "--input", "2x4x9", "--weight", "4x4x3")


def test_a_missing_file_is_warned_of(gpu, monkeypatch):
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", "absent.json")
    with pytest.warns(RuntimeWarning, match="blocks nothing"):
        assert picked() == order()[0]


def test_a_rule_tells_a_knobs_value_from_a_longer_one():
    rule = errata_file.narrowest_rule("", "forward", 7, [(2, 1), (13, 0)])
    names = ("graph:engine7,k2=1,k13=0", "graph:engine7,k2=15,k13=0", "graph:engine71,k2=1,k13=0")
    assert [is_blocked([rule._asdict()], name) for name in names] == [True, False, False]
    assert [rule.matches("forward", *graph.engine_of(name)) for name in names] == [True, False, False]
    assert (rule.cudnn_version_start, rule.cudnn_version_end) == (VERSION, VERSION + 1)


@pytest.mark.parametrize("shows_what_ran", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_slow_engines_ahead_of_a_fast_one_are_blocked(gpu, written, dtype, shows_what_ran):
    names = order(problem := replace(LAYER, dtype=dtype))
    gpu.times[names[2]] = 40.0
    rules, text = written((problem, shows_what_ran and names[0]))
    assert [name for name in names if is_blocked(rules, name)] == names[:2]
    for report in (text, Path("page.html").read_text()):
        assert f"export CUDNN_ERRATA_JSON_FILE={Path('errata.json').absolute()}" in report


def test_an_engine_that_is_a_little_slower_is_not(gpu, written):
    gpu.times[order()[1]] = 90.0
    rules, text = written((LAYER, order()[0]))
    assert (rules, "gains no rule" in text) == ([], True)


def test_a_slow_engine_stays_if_another_pass_would_lose_by_its_rule(gpu, written):
    first, second = order()[:2]
    other = replace(LAYER, padding=0)
    gpu.times[first] = lambda problem: 10.0 if problem == other else 100.0
    gpu.times[second] = 40.0
    assert written((LAYER, first))[0]
    assert written((LAYER, first), (other, first))[0] == []


def test_a_wrong_engine_is_blocked_for_the_pass_that_cudnn_sees(gpu, written):
    transposed = replace(LAYER, transposed=True)
    gpu.wrong = {wrong := order(transposed)[0]}
    gpu.times |= dict.fromkeys(order(transposed), 100.0)
    rules, _ = written((transposed, None))
    assert (len(rules), is_blocked(rules, wrong, "ConvBwdData")) == (1, True)


def test_the_rules_in_force_are_kept_and_pycudnn_obeys_the_file_that_it_wrote(gpu, written, named):
    named({"rule_id": "mine", "operation": "ConvBwdFilter", "engine": 3})
    gpu.times[order()[1]] = 40.0
    rules, _ = written((LAYER, None))
    assert [rule["operation"] for rule in rules] == ["ConvBwdFilter", "ConvFwd"]
    named(*rules)
    assert picked() == order()[1]
