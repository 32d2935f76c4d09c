"""`pycudnn search` on one layer: for a described H100, and with real timings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pycudnn
from pycudnn.cli import _probes
from tests.support.command import command, refusal
from tests.support.simulated_gpu import simulated_gpu

SMALL = "--input 2x8x6x6 --weight 8x1x3x3 --groups 8"


def run(arguments, **environment):
    """The command as it behaves without a GPU, on any machine."""
    line = [sys.executable, "-m", "pycudnn", "search", *arguments.split()]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
    return subprocess.run(line, capture_output=True, text=True, env=environment)


def test_without_a_gpu_it_lists_plans_and_says_that_nothing_was_timed():
    finished = run(f"{SMALL} --dtype bf16 --layout channels_last --padding 1")
    assert (finished.returncode, finished.stderr) == (0, "")
    for text in (
        "Nothing was timed",
        "\nforward\n",
        "\nbackward_data\n",
        "\nbackward_filter\n",
        "graph:engine",
        "depthwise:tiled",
    ):
        assert text in finished.stdout


def test_the_json_holds_the_problem_and_the_ranking():
    report = json.loads(
        run("--input (2,8,9) --weight 4x8x3 --padding 1:2 --stride 2 --direction backward_data --json").stdout
    )
    (search,) = report["searches"]
    problem = pycudnn.Problem(
        (2, 8, 9), (4, 8, 3), dtype="float32", padding=[(1, 2)], stride=2, direction="backward_data"
    )
    assert (report["format"], report["timed"], pycudnn.Problem(**search["problem"])) == (1, False, problem)
    assert search["candidates"][0]["status"] == "ok"
    assert {candidate["time_us"] for candidate in search["candidates"]} == {None}


def test_an_epilogue_goes_to_the_forward_pass_and_survives_a_saved_report(tmp_path):
    saved = tmp_path / "report.json"
    with simulated_gpu():
        flags = ["--input", "2x8x6x6", "--weight", "8x8x3x3", "--activation", "Leaky-ReLU", "--residual"]
        flags += ["--negative-slope", "0.2"]
        finished = command("search", *flags, "--device", 0, "--store", tmp_path / "store", "--save", saved)
    assert finished.status == 0, finished.stderr
    problems = command("problems", saved, "--json").data
    assert [(each.get("activation"), each.get("residual")) for each in problems] == [
        ("leaky_relu", True),
        *[(None,) * 2] * 2,
    ]
    assert "8x8x3x3 residual leaky_relu slope 0.2 float32" in command("store", "list", tmp_path / "store").stdout


def test_a_missing_cudnn_is_reported_as_text():
    finished = run("--input 2x8x6 --weight 4x8x3 --direction forward", PYCUDNN_LIBRARY="/no/[bold]such[/bold].so")
    assert "PYCUDNN_LIBRARY='/no/[bold]such[/bold].so' cannot be loaded" in finished.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input 2x8xsix --weight 8x1x3", "--input '2x8xsix' must look like"),
        (f"{SMALL} --stride 0", "stride=0"),
        (f"{SMALL} --padding 1:2:3", "--padding '1:2:3'"),
        (f"{SMALL} --dtype int8", "dtype='int8'"),
        (f"{SMALL} --activation swish", "activation='swish' must be one of 'relu'"),
        (f"{SMALL} --residual --direction dgrad", "belong to the forward pass"),
        (f"{SMALL} --direction up", "direction='up'"),
        ("--input 2x8x6x6 --weight 8x1x3x3 --groups 3", "groups=3"),
        ("", "needs a FILE, or both --input and --weight"),
        ("--input 2x8x6x6", "needs a FILE, or both --input and --weight"),
        ("absent.csv", "absent.csv"),
        ("layers.csv --stride 2 --bias", "--stride, --bias cannot be given with the file"),
        ("layers.csv --direction up", "direction='up'"),
        ("layers.csv --direction backward", "has no backward pass"),
        ("layers.csv --html layers.csv", "would overwrite"),
        ("layers.csv --save out --html ./out", "would overwrite"),
        ("layers.csv --html absent/report.html", "cannot be written"),
        ("layers.csv --save .", "must name a regular file"),
        ("layers.csv --save /dev/null", "must name a regular file"),
        ("layers.csv --store layers.csv/store", "layers.csv/store' cannot be made"),
        (f"layers.csv --store {'x' * 300}", "name too long"),
        (f"layers.csv --store new/{'x' * 300}", "name too long"),
        ("layers.csv --errata layers.csv", "would overwrite"),
        ("layers.csv layers.csv", "named twice"),
        ("layers.csv --workspace-limit 1.5", "must be a size such as"),
        ("layers.csv --workspace-limit lots", "must be a size such as"),
        (f"{SMALL} --layout hwcn", "layout='hwcn'"),
        (f"{SMALL} --algorithm graph:bogus", "no candidate has that name"),
        (f"{SMALL} --algorithm graph:engine9999", "does not apply to forward"),
        (f"{SMALL} --algorithm depthwise:general --direction backward", "joined by '+'"),
    ],
)
def test_a_bad_argument_gives_one_line_and_status_2(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (table := tmp_path / "layers.csv").write_text("input,weight\n2x8x6x6,8x8x3x3\n")
    assert message in refusal("search", *arguments.split())
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.parametrize("name", ["search", "problems", "diff", "doctor", "store list", "store check", "store prune"])
def test_every_command_has_json_and_an_example(name):
    words = " ".join(command(*name.split(), "--help").stdout.split())
    assert "--json" in words
    assert f"Example: pycudnn {name}" in words


def test_without_a_gpu_a_file_is_planned_and_its_page_is_written(tmp_path):
    (table := tmp_path / "layers.csv").write_text("model,input,weight\n\u6a21\u578b,2x8x6x6,8x8x3x3\n")
    finished = run(f"{table} --dtype bf16 --direction forward --html {tmp_path}/page.html", PYTHONIOENCODING="ascii")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "Nothing was timed" in finished.stdout
    assert "forward 2x8x6x6 * 8x8x3x3 bfloat16 (\\u6a21\\u578b)" in finished.stdout
    page = (tmp_path / "page.html").read_text()
    assert ("graph:engine" in page, "Nothing was timed" in page, "<svg" in page) == (True, True, False)


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [("4096", 4096), ("512MiB", 512 << 20), ("1.5 gib", 3 << 29), ("2G", 2 << 30), ("3MB", 3_000_000), ("0B", 0)],
)
def test_flags_are_taken_as_people_spell_them(typed, nbytes):
    flags = "--layout", "NHWC", "--direction", "wgrad", "--algorithm", "graph", "--workspace-limit", typed
    report = command("search", *SMALL.split(), *flags, "--json").data
    problem = report["searches"][0]["problem"]
    assert (problem["layout"], problem["direction"]) == ("channels_last", "backward_filter")
    assert report["options"]["workspace_limit"] == nbytes


def test_the_version():
    assert command("--version") == (0, f"pycudnn {pycudnn.__version__}\n", "")


def test_errata_need_a_gpu(tmp_path):
    finished = run(f"{SMALL} --errata {tmp_path}/errata.json")
    assert (finished.returncode, "needs a GPU" in finished.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("arguments", ["problems -", "problems - --json", "search - --algorithm graph --json"])
def test_a_full_disk_under_the_output_is_one_message(arguments):
    with Path("/dev/full").open("w") as full:
        line = [sys.executable, "-m", "pycudnn", *arguments.split()]
        table = "input,weight,dtype\n2x8x6,8x8x3,fp32\n"
        finished = subprocess.run(line, input=table, stdout=full, stderr=subprocess.PIPE, text=True)
    assert finished.returncode == 1
    assert finished.stderr == "pycudnn: error: the output was not written: No space left on device\n"


GRAPH_LOG = Path(__file__).parents[1] / "workloads" / "cudnn_graph_api.log.gz"
# The engines in the log are this version's, for this architecture.
RECORDED_WITH = ((9, 19), 90)


@pytest.mark.gpu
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


@pytest.mark.gpu
@pytest.mark.quick
def test_what_the_rules_exclude_is_timed():
    problem = ("--input", "32x64x28x28", "--weight", "64x64x3x3", "--padding", 1, "--direction", "backward_filter")
    (found,) = command("search", *problem, "--deterministic", "--workspace-limit", 4096, "--json").data["searches"]
    assert found["failure"] == ""
    assert found["workspace_cost"]["beyond"]["workspace_bytes"] > 4096
    assert found["workspace_cost"]["beyond"]["time_us"] > found["copy_us"]
    assert all(each["deterministic"] for each in found["candidates"] if each["status"] == "ok")


@pytest.mark.gpu
def test_the_doctor_sees_the_gpu_and_its_self_test_runs(gpu, monkeypatch):
    monkeypatch.delitem(_probes._PROBES, "torch")  # Importing it takes seconds.
    report = command("doctor", "--json").data
    assert (report["facts"]["driver"]["gpus"][0]["name"], report["facts"]["self_test"]["ran"]) == (
        gpu.limits.name,
        True,
    )
    assert [check["status"] for check in report["checks"] if check["name"] == "self-test"] == ["ok", "ok"]
