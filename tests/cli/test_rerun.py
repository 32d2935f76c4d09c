"""From a recording of a PyTorch job back into that job: by a store, or by an errata file."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Problem, _workloads
from pycudnn._conv.families.cudnn import errata_file, graph
from pycudnn.problem import PASSES, arguments_of
from tests.support.command import command
from tests.support.simulated_gpu import simulated_gpu

LAST = {"dtype": "bfloat16", "layout": "channels_last"}
# As a log shows a layer, and as the job has it.
LAYERS = {
    "pointwise": (Problem((2, 8, 6, 6), (16, 8, 1, 1), **LAST), {"bias": True}),
    "transposed": (
        Problem((2, 4, 12, 12), (8, 4, 4, 4), stride=2, padding=1, **LAST),
        {"x_shape": (2, 8, 6, 6), "transposed": True, "bias": True, "w_layout": "contiguous"},
    ),
    "float32": (Problem((2, 8, 6, 6), (4, 8, 3, 3), dtype="float32"), {"bias": True}),
    "depthwise with one axis": (
        Problem((2, 8, 1, 40), (8, 1, 1, 3), dtype="bfloat16", groups=8),
        {"x_shape": (2, 8, 40), "w_shape": (8, 1, 3), "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0},
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_every_choice_of_the_job_comes_from_the_store(layer, tmp_path, caplog, monkeypatch):
    logged, differences = LAYERS[layer]
    monkeypatch.setattr("pycudnn._conv.families.depthwise.choice._TILES_RANKED", 1)  # Each takes a second to compile.
    (file := tmp_path / "job.json").write_text(
        json.dumps([arguments_of(replace(logged, direction=each)) for each in PASSES])
    )
    asked, options = replace(logged, **differences), Options(store=tmp_path / "tuning", allow_tf32=True)
    with simulated_gpu():
        assert command("search", file, "--device", 0, "--store", options.store).status == 0
        pycudnn.clear_caches()
        caplog.set_level("INFO", "pycudnn")
        for problem in (asked, replace(asked, direction="backward", bias=False, need=(True, True, asked.bias))):
            pycudnn.Plan(problem, options, device=0)
    counts = [message.rpartition("; ")[2] for message in caplog.messages if "the only candidate" not in message]
    assert counts == [
        f"{number} of {number} choices so far came from the store" for number in range(1, len(counts) + 1)
    ]
    assert len(counts) >= 2


def logged(job, path, **environment):
    """Runs the job in a process without pycudnn."""
    logging = {"CUDNN_LOGLEVEL_DBG": "3", "CUDNN_LOGDEST_DBG": str(path)}
    subprocess.run(
        [sys.executable, "-m", "tests.support.scripts.jobs", job], env=os.environ | logging | environment, check=True
    )
    return path


def engines(log):
    return {item.problem: list(item.ran)[-1] for item in _workloads.read(str(log)).items}


@pytest.mark.gpu
@pytest.mark.quick_when(job="float32", recording="trace")
@pytest.mark.parametrize("recording", ["log", "trace"])
@pytest.mark.parametrize("job", ["bfloat16", "float32"])
def test_every_choice_of_the_rerun_comes_from_the_store(torch, job, recording, tmp_path, monkeypatch, caplog):
    from pycudnn.torch import _override
    from tests.support.frontend import only_pycudnn
    from tests.support.scripts.jobs import step

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        expected = step(job)
    profile.export_chrome_trace(str(tmp_path / "trace"))
    file = logged(job, tmp_path / "log") if recording == "log" else tmp_path / "trace"
    finished = command("search", file, "--store", tmp_path / "tuning")
    assert finished.status == 0, finished.stdout

    pycudnn.clear_caches()
    monkeypatch.setenv("PYCUDNN_STORE", str(tmp_path / "tuning"))
    caplog.set_level("INFO", "pycudnn")
    try:
        with pycudnn.torch.enable(), only_pycudnn():
            found = step(job)
    finally:
        _override.unregister()
    choices = [message for message in caplog.messages if message.endswith("came from the store")]
    print(*choices, sep="\n")
    assert len(choices) >= 8
    assert choices[-1].endswith(f"{len(choices)} of {len(choices)} choices so far came from the store")
    for ours, torchs in zip(found, expected, strict=True):
        assert (ours.float() - torchs.float()).norm() < 0.02 * torchs.float().norm()


@pytest.mark.gpu
def test_plain_pytorch_runs_other_engines_under_the_errata_that_a_search_wrote(torch, tmp_path):
    before, errata = logged("awkward", tmp_path / "before.log"), tmp_path / "errata.json"
    finished = command("search", before, "--algorithm", "graph", "--errata", errata)
    print(finished.stdout)
    assert (finished.status, bool(json.loads(errata.read_text())["rules"])) == (0, True)
    after = logged("awkward", tmp_path / "after.log", CUDNN_ERRATA_JSON_FILE=str(errata))
    print(command("diff", before, after).stdout)
    changes = command("diff", before, after, "--json").data["changes"]
    assert {change["kind"] for change in changes} == {"changed"}
    rows = [set(row.split()) for row in finished.stdout.partition("\nErrata\n")[2].splitlines()]
    names = [(change["before"]["name"], change["after"]["name"]) for change in changes]
    assert all(any(blocked in row for row in rows) for blocked, _ in names)
    assert any(set(pair) <= row for pair in names for row in rows)


@pytest.mark.gpu
def test_a_rule_keeps_pytorch_and_pycudnn_from_just_the_engine_that_it_names(torch, tmp_path, monkeypatch):
    before = engines(logged("float32", tmp_path / "before.log"))
    blocked = {problem.direction: (problem, name) for problem, name in before.items()}
    rules = (errata_file.narrowest_rule("test", each, *graph.engine_of(name)) for each, (_, name) in blocked.items())
    (errata := tmp_path / "errata.json").write_text(errata_file.text_of(rules))
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(errata))
    after = engines(logged("float32", tmp_path / "after.log"))
    print(*((before[problem], after[problem]) for problem in before), sep="\n")
    for problem, name in before.items():
        assert (after[problem] != name) == (name == blocked[problem.direction][1]), problem
    for problem, name in blocked.values():
        statuses = {each.name: each.status for each in pycudnn.search(problem, pycudnn.Options(allow_tf32=True))}
        assert (statuses[name], statuses[after[problem]] != "blocked") == ("blocked", True)
        assert {status for each, status in statuses.items() if each.startswith("fixed:")} == {"blocked"}
