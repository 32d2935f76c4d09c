"""What `pycudnn search` makes of timings, on a simulated GPU."""

import json
import os
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest

import pycudnn
from pycudnn._conv import families
from pycudnn._engine.candidate import Candidate, Objection, Reason
from pycudnn._engine.family import FAMILIES
from pycudnn._gpu.launch.program import Program
from pycudnn._workloads import Item, Workload
from pycudnn.cli import _report, _search
from tests.support.command import command, refusal
from tests.support.simulated_gpu import COPY_US, simulated_gpu

GRAPH_LOG = Path(__file__).parents[1] / "workloads" / "cudnn_graph_api.log.gz"
ONE = ("--input", "2x4x9x9", "--weight", "6x4x3x3", "--direction", "forward")
# In the heuristic order: microseconds, workspace and traits.
CANDIDATES = {
    "graph:guess": (30.0, 0, {}),
    "graph:steady": (12.0, 100, {}),
    "graph:racy": (10.0, 100, {"deterministic": False}),
    "graph:hungry": (6.0, 2 << 30, {}),
    "graph:slow": (50.0, 0, {}),
    "graph:tf32": (5.0, 0, {"needs_tf32": "rounds to TF32"}),
    "graph:narrow": (1.0, 0, {"objection": Objection(Reason.PRECISION, "adds partial sums in 16 bits")}),
}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    def propose(task, device):
        for name, (_, nbytes, traits) in CANDIDATES.items():
            yield Candidate(name, lambda nbytes=nbytes: Program((), nbytes), **traits)

    monkeypatch.setattr(families, "ORDER", [FAMILIES["graph"].offering(propose)])
    monkeypatch.chdir(tmp_path)
    with simulated_gpu() as device:
        device.times = {name: time_us for name, (time_us, _, _) in CANDIDATES.items()}
        yield device


@pytest.fixture
def workload(monkeypatch):
    """Takes (count, what ran, label) for each pass. Their batch sizes are 1, 2 and so on."""

    def provide(*passes, **recorded):
        problems = (pycudnn.Problem((batch, 4, 9, 9), (6, 4, 3, 3), dtype="float32") for batch in range(1, 9))
        items = tuple(Item(problem, *rest) for rest, problem in zip(passes, problems, strict=False))
        read = Workload("cuDNN log", items, ("a note",), **recorded)
        monkeypatch.setattr(_search._workloads, "read", lambda *_, **__: read)
        return "some.log"

    return provide


def search(*arguments):
    return command("search", "--device", 0, *arguments)


def batches(entries):
    return [entry["problem"]["x_shape"][0] for entry in entries]


def test_the_best_is_set_against_the_heuristic_a_copy_and_the_rules(gpu):
    finished = search(*ONE, "--verify", "--save", "report.json")
    (found,) = json.loads(Path("report.json").read_text())["searches"]
    assert (found["best"]["name"], found["best"]["error"], found["copy_us"]) == ("graph:racy", 1e-3, COPY_US)
    # A candidate far from the best is timed once, and a little slow. The heuristic's pick must not be.
    assert (found["heuristic"]["name"], found["heuristic"]["time_us"], found["saving_us"]) == ("graph:guess", 30, 20)
    assert (found["workspace_cost"]["beyond"]["status"], found["workspace_cost"]["cost_us"]) == ("workspace", 4)
    assert (found["determinism_cost"]["within"]["name"], found["determinism_cost"]["cost_us"]) == ("graph:steady", 2)
    assert finished.status == 0
    for text in (
        "graph:racy: 10.0 us, 2.50x a copy's 4.0 us",
        "graph:guess: 30.0 us, 3.00x the best",
        "costs 4.0 us a call (1.67x): graph:hungry takes 6.0 us with 2.0 GiB",
        "costs 2.0 us a call (1.20x): graph:steady takes 12.0 us",
        "precision: graph:narrow: adds partial sums in 16 bits",
    ):
        assert text in finished.stdout


def test_a_deterministic_search_needs_no_store_and_times_what_it_excludes(gpu):
    (found,) = search(*ONE, "--deterministic", "--json").data["searches"]
    cost = found["determinism_cost"]
    assert (found["best"]["name"], cost["beyond"]["name"], cost["cost_us"]) == ("graph:steady", "graph:racy", 2)
    assert list(Path().iterdir()) == []


def test_a_pin_that_names_nothing_is_a_users_error(gpu):
    message = refusal("search", "--device", 0, *ONE, "--algorithm", "graph:absent", "--save", "report.json")
    assert "'graph:absent' does not apply to forward 2x4x9x9" in message
    assert "no candidate has that name" in message
    assert list(Path().iterdir()) == []


def test_the_store_is_filled_and_does_not_pass_for_the_heuristic(gpu, monkeypatch):
    search(*ONE, "--store", "tuning")
    monkeypatch.setenv("PYCUDNN_STORE", "tuning")
    problem = pycudnn.Problem((2, 4, 9, 9), (6, 4, 3, 3), dtype="float32")
    assert pycudnn.Plan(problem, pycudnn.Options(search="stored"), device=0).algorithm == "graph:racy"
    assert search(*ONE, "--json").data["searches"][0]["heuristic"]["name"] == "graph:guess"


def test_a_workload_is_ranked_by_calls_times_saving_against_what_ran_last(gpu, workload):
    trials_first = {"graph:slow": 9, "graph:steady": 1}
    file = workload((1, {"graph:slow": 1}), (100, trials_first), (1000, {"graph:racy": 1}), (3, {}))
    found = search(file, "--json").data["searches"]
    assert list(zip(batches(found), (each["saving_us"] for each in found), strict=True)) == [
        (2, 200),
        (4, 60),
        (1, 40),
        (3, 0),
    ]
    text = search(file).stdout
    assert "All calls: ran or heuristic 11.3 ms, best 11.0 ms, 1.03x" in text
    assert "a note" in text


def test_what_ran_but_is_refused_or_unknown_is_said_and_never_listed_as_usable(gpu, workload):
    file = workload(*((1, {name: 1}) for name in ("graph:tf32", "graph:narrow", "graph:gone")))
    finished = search(file, "--save", "report.json")
    found = {each["ran"]["name"]: each for each in json.loads(Path("report.json").read_text())["searches"]}
    assert {name: (each["ran"]["status"], each["saving_us"]) for name, each in found.items()} == {
        "graph:tf32": ("precision", -5),
        "graph:narrow": ("precision", None),
        "graph:gone": ("unsupported", None),
    }
    assert {each["best"]["name"] for each in found.values()} == {"graph:racy"}
    assert "graph:tf32: 5.0 us, 0.50x the best; passed over (precision): rounds to TF32" in finished.stdout
    assert "In 2 passes, pycudnn refuses what ran" in finished.stdout
    assert "--allow-tf32" in finished.stdout
    assert re.search(r"In 1 pass, what ran cannot be built here.\n  [1-3]. forward 3x4x9x9 ", finished.stdout)


def test_a_log_from_elsewhere_is_said_to_be_with_both_versions(gpu, workload):
    here = ".".join(map(str, pycudnn.cudnn.version()))
    elsewhere = search(workload((1, {}), cudnn_versions=("8.9.2",), gpus=("NVIDIA A10",))).stdout
    assert f"with cuDNN 8.9.2 and NVIDIA A10, and this search ran with cuDNN {here} and NVIDIA H100" in elsewhere
    assert "recorded with" not in search(workload((1, {}), cudnn_versions=(here,), gpus=(gpu.limits.name,))).stdout


def test_a_fixed_function_algorithm_that_we_would_widen_is_not_timed_in_its_place(gpu):
    log = GRAPH_LOG.with_name("cudnn_fixed_api.log.gz")
    found = search(log, "--direction", "backward_filter", "--json").data["searches"]
    assert {(each["ran"]["family"], each["ran"]["status"], each["saving_us"]) for each in found} == {
        ("fixed", "precision", None)
    }


def test_a_wrong_candidate_or_a_failing_one_or_a_failing_problem_does_not_end_the_run(gpu, workload):
    gpu.wrong = {"graph:guess"}
    gpu.times["graph:racy"] = pycudnn.Error("the launch was refused")
    gpu.times["graph:slow"] = lambda problem: ZeroDivisionError("a bug") if problem.x_shape[0] == 1 else 50.0
    finished = search(workload((1, {}), (1, {})), "--verify", "--json")
    good, bad = finished.data["searches"]
    assert (finished.status, bad["failure"], finished.data["stopped"]) == (1, "ZeroDivisionError: a bug", "")
    assert (good["best"]["name"], good["heuristic"]["status"]) == ("graph:steady", "wrong")


@pytest.mark.parametrize(
    ("event", "status", "finished_passes", "words"),
    [
        (KeyboardInterrupt(), 130, [1], "interrupted"),
        (pycudnn.CudaError("cuStreamSynchronize returned CUDA_ERROR_X"), 1, [1, 2], "CUDA_ERROR_X left the CUDA"),
    ],
)
def test_what_is_finished_outlives_an_interrupt_or_a_fault(gpu, workload, event, status, finished_passes, words):
    gpu.times["graph:steady"] = lambda problem: event if problem.x_shape[0] == 2 else 12.0
    finished = search(workload((1, {}), (1, {}), (1, {})), "--save", "report.json", "--html", "report.html")
    report = json.loads(Path("report.json").read_text())
    assert (finished.status, batches(report["searches"])) == (status, finished_passes)
    assert batches(report["searches"] + report["pending"]) == [1, 2, 3]
    for text in (finished.stdout, Path("report.html").read_text(), str(report)):
        assert words in text
        assert "graph:racy" in text
        assert status == 130 or "the first candidate to meet it was graph:steady" in text


def test_a_full_disk_costs_neither_the_old_file_nor_the_text(gpu, monkeypatch):
    def refuse(descriptor):
        raise OSError(28, "No space left on device")

    Path("report.html").write_text("old")
    monkeypatch.setattr(os, "fsync", refuse)
    finished = search(*ONE, "--html", "report.html")
    assert (finished.status, "graph:racy" in finished.stdout, "No space left" in finished.stderr) == (1, True, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"report.html": "old"}


def test_a_long_run_shows_progress_in_a_log(gpu, workload, monkeypatch):
    monkeypatch.setattr(_report, "_SECONDS_BETWEEN_LINES", 0)
    finished = search(workload((1, {}), (1, {})), "--json")
    assert "1/2 done; now forward 2x4x9x9" in finished.stderr
    assert len(finished.data["searches"]) == 2


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_text_from_a_file_stays_text(gpu, workload):
    markup = '[red]a[/] :smile: </title><script>alert(1)</script><img src="x">'
    file = workload((1, {f"graph:{markup}\x1b[2J": 1}, f"{markup}\x1b]0;\x07\u202e\ud800"))
    finished, page = search(file, "--html", "report.html"), Page("report.html")
    for text in (finished.stdout, page.text):
        assert rf"({markup}\x1b]0;\x07\u202e\ud800)" in text
        assert rf"graph:{markup}\x1b[2J" in text
        assert "\x1b" not in text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert {attributes["href"] for _, attributes in page.tags if "href" in attributes} == {"#pass1"}


def test_the_charts_are_to_scale(gpu):
    search(*ONE, "--html", "report.html")
    tags = Page("report.html").tags
    baseline, best = (float(each["style"].strip("width:%")) for tag, each in tags if tag == "i" and "style" in each)
    assert baseline / best == pytest.approx(3, rel=1e-3)
    dots = {each["class"]: (float(each["cx"]), float(each["cy"])) for tag, each in tags if tag == "circle"}
    # More workspace is further right, and less time further down.
    for axis, extent in enumerate((640, 260)):
        assert 0 < dots["baseline"][axis] < dots["best"][axis] < dots["excluded"][axis] < extent


def test_the_engines_of_a_recorded_log_are_reported_and_every_usable_name_can_be_pinned():
    with simulated_gpu():
        found = search(GRAPH_LOG, "--algorithm", "graph", "--direction", "backward_data", "--json").data["searches"]
        assert len(found) == 3
        assert any(each["ran"]["time_us"] for each in found)
        for each in found:
            assert each["ran"]["name"] == list(each["ran_counts"])[-1]
            problem = pycudnn.Problem(**each["problem"])
            for name in (result["name"] for result in (each["ran"], *each["candidates"]) if result["status"] == "ok"):
                assert pycudnn.Plan(problem, pycudnn.Options(algorithm=name), device=0).algorithm == name


def test_the_chosen_candidate_is_the_one_that_a_plan_takes_from_the_store(gpu, monkeypatch):
    monkeypatch.setitem(CANDIDATES, "fixed:close", (9.8, 0, {}))
    gpu.times["fixed:close"] = 9.8
    (found,) = json.loads(search(*ONE, "--store", "tuning", "--json").stdout)["searches"]
    stored = pycudnn.Options(search="stored", store="tuning")
    plan = pycudnn.Plan(pycudnn.Problem(**found["problem"]), stored, device=0)
    assert (found["best"]["name"], found["chosen"], plan.algorithm) == ("fixed:close", "graph:racy", "graph:racy")
    assert found["why_not_best"].endswith("fixed family takes the host much longer, so it must lead by 5%")
    assert f"picks graph:racy, and so does a store: {found['why_not_best']}" in search(*ONE).stdout


def pasted(text):
    """The lines to paste at the end of a report."""
    return [line for line in text.partition("\nNext step\n")[2].splitlines() if not line.startswith("#")]


def test_the_report_of_one_problem_ends_with_options_that_pin_the_best(gpu):
    finished, scope = search(*ONE, "--allow-tf32", "--html", "report.html"), {}
    exec("\n".join(lines := pasted(finished.stdout)), scope)
    problem = pycudnn.Problem((2, 4, 9, 9), (6, 4, 3, 3), dtype="float32")
    assert pycudnn.Plan(problem, scope["options"], device=0).algorithm == "graph:tf32"
    assert Page("report.html").text.strip().endswith("\n".join(lines))


def test_the_report_of_a_file_ends_with_lines_that_get_the_winners_into_the_job(gpu, tmp_path):
    Path(file := "it's $(mine).csv").write_text("input,weight\n2x4x9x9,6x4x3x3\n")
    again, export, *program = pasted(search(file).stdout)
    assert program == ["import pycudnn.torch", "pycudnn.torch.enable()"]
    assert pasted(command(*shlex.split(again)[1:]).stdout) == [export, *program]
    assert shlex.split(export) == ["export", f"PYCUDNN_STORE={tmp_path / 'tuning'}"]
    problem = pycudnn.Problem((2, 4, 9, 9), (6, 4, 3, 3), dtype="float32")
    for allow_tf32, winner in ((False, "graph:racy"), (True, "graph:tf32")):
        options = pycudnn.Options(search="stored", store="tuning", allow_tf32=allow_tf32)
        assert pycudnn.Plan(problem, options, device=0).algorithm == winner
    *_, enable = pasted(search(file, "--store", "tuning", "--workspace-limit", "1KiB").stdout)
    assert enable == f"pycudnn.torch.enable(pycudnn.Options(workspace_limit=1024, store='{tmp_path / 'tuning'}'))"


def test_the_terms_that_a_report_shows_are_explained_and_no_others(gpu, monkeypatch):
    monkeypatch.setitem(CANDIDATES, "graph:engine7,k2=4,k14=1", (9.0, 0, {}))
    finished = search(*ONE, "--html", "report.html")
    for text in (finished.stdout, Page("report.html").text):
        assert all(words in text for words in ("(TILE_SIZE)", "(STAGES)", "rounds more than the dtype promises"))
        assert not any(words in text for words in ("(SPLIT_K)", "differ from a float64 reference"))
