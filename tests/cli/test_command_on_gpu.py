"""The command with real timings."""

import json
from pathlib import Path

import pytest

import pycudnn
from pycudnn.cli import _probes
from tests.support.command import command

pytestmark = pytest.mark.gpu

GRAPH_LOG = Path(__file__).parents[1] / "workloads" / "cudnn_graph_api.log.gz"
# The engines in the log are this version's, for this architecture.
RECORDED_WITH = ((9, 19), 90)


def test_what_pytorch_ran_is_set_against_the_best_and_the_printed_names_can_be_pinned(gpu, tmp_path):
    saved, page, store = tmp_path / "report.json", tmp_path / "report.html", tmp_path / "store"
    finished = command("search", GRAPH_LOG, "--verify", "--save", saved, "--html", page, "--store", store)
    searches = json.loads(saved.read_text())["searches"]
    assert (finished.status, len(searches)) == (0, 11), finished.stdout
    for each in searches:
        problem, best, ran = pycudnn.Problem(**each["problem"]), each["best"], each["ran"]
        assert f"{ran['name']}: " in finished.stdout
        assert min(best["time_us"], each["copy_us"]) > 0
        assert best["error"] < 1e-2
        if ran["status"] == "ok":
            assert each["saving_us"] == pytest.approx(each["count"] * (ran["time_us"] - best["time_us"]))
            assert each["saving_us"] >= 0
        elif (pycudnn.cudnn.version()[:2], gpu.limits.arch) == RECORDED_WITH:
            assert ran["status"] in ("precision", "blocked", "wrong"), ran
        printed = (*each["candidates"][:3], ran, each["heuristic"])
        for name in {result["name"] for result in printed if result["status"] == "ok"}:
            assert pycudnn.Plan(problem, pycudnn.Options(algorithm=name)).algorithm == name
    assert page.read_text().count("<svg") == 11
    assert command("diff", saved, saved).status == command("store", "check", store).status == 0
    assert command("store", "prune", store, "--other-gpus", "--other-versions", "--json").data["actions"] == []
    # The depthwise layer has two more: for both gradients at once, with the bias's and without.
    assert len(command("store", "list", store, "--json").data["entries"]) == 13


@pytest.mark.quick
def test_what_the_rules_exclude_is_timed():
    problem = ("--input", "32x64x28x28", "--weight", "64x64x3x3", "--padding", 1, "--direction", "backward_filter")
    (found,) = command("search", *problem, "--deterministic", "--workspace-limit", 4096, "--json").data["searches"]
    assert found["failure"] == ""
    assert found["workspace_cost"]["beyond"]["workspace_bytes"] > 4096
    assert found["workspace_cost"]["beyond"]["time_us"] > found["copy_us"]
    assert all(each["deterministic"] for each in found["candidates"] if each["status"] == "ok")


def test_the_doctor_sees_the_gpu_and_its_self_test_runs(gpu, monkeypatch):
    monkeypatch.delitem(_probes._PROBES, "torch")  # Importing it takes seconds.
    report = command("doctor", "--json").data
    assert (report["facts"]["driver"]["gpus"][0]["name"], report["facts"]["self_test"]["ran"]) == (
        gpu.limits.name,
        True,
    )
    assert [check["status"] for check in report["checks"] if check["name"] == "self-test"] == ["ok", "ok"]
