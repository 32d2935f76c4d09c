import gzip
import json
from pathlib import Path

import pytest

from pycudnn.cli._card import Card
from tests.support.command import command, refusal

# As the first release wrote it, without a GPU.
FORMAT_1 = Path(__file__).with_name("report_format_1.json")
GRAPH_LOG = Path(__file__).parents[1] / "workloads" / "cudnn_graph_api.log.gz"


def timed_report():
    report = json.loads(FORMAT_1.read_text()) | {"timed": True}
    for search in report["searches"]:
        for rank, candidate in enumerate(search["candidates"]):
            candidate["time_us"] = 100.0 + rank if candidate["status"] == "ok" else None
    return report


@pytest.fixture
def files(tmp_path):
    """A timed report, and a copy whose first search `change` has edited."""

    def write(change):
        paths, after = (tmp_path / "before.json", tmp_path / "after.json"), timed_report()
        change(after, after["searches"][0])
        for path, report in zip(paths, (timed_report(), after), strict=True):
            path.write_text(json.dumps(report))
        return paths

    return write


def scale(factor):
    def change(_, search):
        for candidate in search["candidates"]:
            candidate["time_us"] = (candidate["time_us"] or 0) * factor or None

    return change


def edit(index, **fields):
    return lambda _, search: search["candidates"][index].update(fields)


@pytest.mark.parametrize(
    ("change", "kinds", "status"),
    [
        (lambda report, _: report["searches"].reverse(), [], 0),
        (scale(1.09), [], 0),
        (scale(1.11), ["slower"], 1),
        (scale(0.5), ["faster"], 0),
        (edit(1, time_us=99.0), ["changed"], 0),
        (edit(2, status="wrong", time_us=None, reason="NaN"), ["newly_wrong"], 1),
        (edit(0, status="wrong", time_us=None, reason="NaN"), ["newly_wrong", "changed"], 1),
        (scale(0), ["unusable"], 1),
        (lambda _, search: search.update(candidates=[]), ["unusable"], 1),
        (lambda _, search: search.update(failure="the GPU faulted"), ["unusable"], 1),
        (lambda _, search: search["problem"].update(dtype="float32"), ["missing", "added"], 1),
    ],
)
def test_changes_and_the_exit_status(files, change, kinds, status):
    finished, text = command("diff", *files(change), "--json"), command("diff", *files(change))
    assert [each["kind"] for each in finished.data["changes"]] == kinds
    assert (finished.status, text.status, finished.data["ok"]) == (status, status, not status)
    assert all(kind.replace("_", " ") in text.stdout for kind in kinds)


def test_the_threshold_and_what_was_wrong_before(files):
    assert [command("diff", *files(scale(1.3)), "--threshold", limit).status for limit in (29, 31)] == [1, 0]
    _, wrong = files(edit(2, status="wrong", time_us=None))
    assert command("diff", wrong, wrong).status == 0
    assert "--threshold nan" in refusal("diff", wrong, wrong, "--threshold", "nan")


def test_an_engine_that_ran_and_got_slower_is_found_although_the_best_did_not(files):
    before, after = files(lambda _, search: search.update(ran=search["candidates"][1] | {"time_us": 303.0}))
    report = timed_report()
    report["searches"][0]["ran"] = report["searches"][0]["candidates"][1]
    before.write_text(json.dumps(report))
    (change,) = command("diff", before, after, "--json").data["changes"]
    assert (change["kind"], change["role"], change["ratio"]) == ("slower", "ran", 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_of_the_first_release_compares_with_one_of_today(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("pycudnn.cli._search.find_card", lambda index: Card())
    (old := tmp_path / "old.json").write_text(FORMAT_1.read_text(), encoding, newline="\r\n")
    command("search", "--input", "2x4x9x9", "--weight", "6x4x3x3", "--dtype", "fp64", "--save", tmp_path / "new.json")
    finished = command("diff", old, tmp_path / "new.json", "--json")
    assert (finished.status, finished.data["compared"]) == (0, 2)
    assert "Neither report was timed" in finished.data["notes"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda report, _: report.update(format=2), "its format is 2"),
        (lambda report, _: report.update(timed=False), "has no times to compare"),
        (lambda report, _: report.update(searches=[]), "no problem in common"),
        (lambda report, _: report.update(searches=[7]), "searches[0]: 'problem' must be an object"),
        (lambda report, _: report.update(versions={"cudnn": []}), "'versions' must hold only"),
        (lambda report, search: report["searches"].append(search), "comes a second time"),
        (lambda _, search: search["problem"].update(groups=3), "searches[0]: groups=3"),
        (edit(0, time_us="12"), "'time_us' is missing or has the wrong type"),
        (edit(0, time_us=float("nan")), "impossible time_us=nan"),
        (edit(0, status="\x1b[2J"), "unknown status"),
    ],
)
def test_a_report_that_cannot_be_compared_is_refused(files, change, message):
    assert message in refusal("diff", *files(change))


@pytest.mark.parametrize(
    ("text", "message"),
    [(b"", "not the JSON"), (b"\x80", "not the JSON"), (b"[]", "no 'searches'"), (b"[" * 10**5, "nested too deeply")],
    ids=["empty", "binary", "list", "deep"],
)
def test_another_file_is_refused(tmp_path, text, message):
    assert "cannot be read" in refusal("diff", FORMAT_1, tmp_path / "other")
    (tmp_path / "other").write_bytes(text)
    assert message in refusal("diff", FORMAT_1, tmp_path / "other")


@pytest.fixture
def logs(tmp_path):
    """The recorded log, and one as if from a later cuDNN that picks another engine for the depthwise forward pass."""
    text = gzip.decompress(GRAPH_LOG.read_bytes()).decode()
    (later := tmp_path / "later.log").write_text(
        text.replace("(v91900", "(v92400").replace("engine_id: type=int; val=5;", "engine_id: type=int; val=77;")
    )
    return GRAPH_LOG, later


def test_two_logs_give_the_passes_that_changed_engine(logs):
    finished, text = command("diff", *logs, "--json"), command("diff", *logs).stdout
    changes = [(each["kind"], each["before"]["name"], each["after"]["name"]) for each in finished.data["changes"]]
    assert (finished.status, finished.data["compared"]) == (0, 11)
    assert changes == [("changed", "graph:engine5", "graph:engine77")]
    for words in ("cuDNN 9.19.0", "cuDNN 9.24.0", "forward 4x16x16x16 * 16x1x5x5", "11 passes in both; 1 changed"):
        assert words in text
    assert "none changed engine" in command("diff", logs[0], logs[0]).stdout


def test_beside_a_log_a_report_stands_for_the_one_that_it_was_made_from(logs, tmp_path):
    command("search", logs[0], "--direction", "forward", "--algorithm", "graph", "--save", tmp_path / "old.json")
    finished = command("diff", tmp_path / "old.json", logs[1], "--json")
    assert [each["kind"] for each in finished.data["changes"]] == ["changed", *["added"] * 7]


def test_a_file_that_shows_no_engine_is_refused(tmp_path):
    assert "does not show which engines ran" in refusal("diff", GRAPH_LOG, GRAPH_LOG.with_name("torch_trace.json.gz"))
    assert "absent.log" in refusal("diff", GRAPH_LOG, tmp_path / "absent.log")
