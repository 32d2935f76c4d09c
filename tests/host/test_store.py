"""The search store. Candidates and their times are made up, so that none of this needs a GPU."""

import json
import multiprocessing
import os
import random
import signal
import time
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import pycudnn
from pycudnn import Options, Problem, _families
from pycudnn._families.candidate import Candidate
from pycudnn._launch.program import Program
from pycudnn._ops.convolution import Convolution
from pycudnn._runtime.device import DescribedDevice, described_h100
from pycudnn._search import Testbed, choose, search, store_key, tuner
from pycudnn._search.store import Entries

PROBLEM = Problem((2, 4, 9, 9), (6, 4, 3, 3), dtype="float32")
TESTBED = Testbed(SimpleNamespace(is_capturing=lambda stream: False), 0, None)
WORKSPACES = {"graph:first": 0, "graph:middle": 100, "graph:fastest": 1000}
FORMAT_1 = Path(__file__).with_name("store_format_1.json")


@pytest.fixture
def world(monkeypatch, tmp_path):
    state = SimpleNamespace(searches=0, times={"graph:first": 3.0, "graph:middle": 2.0, "graph:fastest": 1.0})
    state.folder = tmp_path / "store"

    def propose(task, device):
        return [Candidate(name, lambda name=name: Program((), WORKSPACES[name])) for name in state.times]

    def timed(trials, *_):
        state.searches += any(trial.program and trial.result.time_us is None for trial in trials)
        return [trial.timed(state.times[trial.result.name]) if trial.program else trial for trial in trials]

    def pick(search="exhaustive", problem=PROBLEM, device=None, **options):
        """What a new process would choose."""
        pycudnn.clear_caches()
        options = Options(**{"search": search, "store": state.folder} | options)
        return choose(Convolution(problem), options, device or described_h100(), TESTBED).name

    monkeypatch.setattr(_families, "_HEURISTIC_ORDER", [("graph", propose)])
    monkeypatch.setattr(tuner, "timed", timed)
    state.pick = pick
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield state
    pycudnn.clear_caches()


def test_a_stored_result_serves_every_kind_of_search(world, monkeypatch):
    assert world.pick("heuristic") == "graph:first"
    with pytest.raises(pycudnn.StoreError, match="has no result"):
        world.pick("stored")
    assert not world.folder.exists()
    assert [world.pick(kind) for kind in ("exhaustive", "exhaustive", "heuristic", "stored")] == ["graph:fastest"] * 4
    monkeypatch.setenv("PYCUDNN_STORE", str(world.folder))
    assert world.pick("heuristic", store=None) == "graph:fastest"
    assert [result.time_us for result in search(Convolution(PROBLEM), Options(), described_h100(), TESTBED)] == [
        1,
        2,
        3,
    ]
    assert world.searches == 1


def test_a_lower_workspace_limit_needs_no_new_search_and_a_higher_one_does(world):
    assert [world.pick(workspace_limit=limit) for limit in (500, 0, 999)] == [
        "graph:middle",
        "graph:first",
        "graph:middle",
    ]
    assert world.searches == 1
    assert [world.pick(), world.pick(workspace_limit=500)] == ["graph:fastest", "graph:middle"]
    assert world.searches == 2


def test_an_unverified_result_does_not_serve_verification(world, monkeypatch):
    monkeypatch.setattr(tuner, "Verifier", lambda *_: SimpleNamespace(verified=lambda trial: trial))
    for verify in (False, True, True, False):
        world.pick(verify=verify)
    assert world.searches == 2


def test_the_key_holds_what_changes_the_answer(world, monkeypatch):
    other_card = DescribedDevice(described_h100()._description.replace("H100", "H200"))
    changes = [{}, {"allow_tf32": True}, {"deterministic": True}, {"algorithm": "graph"}, {"device": other_card}]
    for fields in ({"alignment": 4}, {"w_layout": "channels_last"}, {"padding": 1}, {"direction": "backward_data"}):
        changes.append({"problem": replace(PROBLEM, **fields)})
    for change in changes:
        world.pick(**change)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    world.pick()
    for library in ("cudnn", "nvrtc", "kernels"):
        monkeypatch.setitem(store_key.versions(), library, "another")
        world.pick()
    assert world.searches == len(changes) + 4


def test_stored_passes_serve_a_backward_call(world):
    for direction in ("backward_data", "backward_filter"):
        world.pick(problem=replace(PROBLEM, direction=direction, bias=True))
    both = replace(PROBLEM, direction="backward", need=(True, True, False))
    assert world.pick("stored", both) == "graph:fastest+graph:fastest"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace(b"graph:fastest", b"graph:first"),
        lambda text: text.replace(b'"format": 1', b'"format": "__import__(\'os\').abort()"'),
        lambda text: b"[" * 100_000,
        lambda text: b"\xff\xfe\x00" + text,
        lambda text: b"null",
    ],
)
def test_a_damaged_entry_is_a_miss_with_one_warning_and_is_mended(world, damage):
    world.pick()
    (entry,) = world.folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(pycudnn.StoreWarning, match=entry.name) as caught:
        assert world.pick() == "graph:fastest"
    assert len(caught) == 1
    assert world.pick("stored") == "graph:fastest"
    assert list(world.folder.iterdir()) == [entry]


def test_an_entry_whose_winner_is_gone_is_stale(world):
    world.pick()
    del world.times["graph:fastest"]
    with pytest.warns(pycudnn.StoreWarning, match="stale"):
        assert world.pick("heuristic") == "graph:first"
    with pytest.warns(pycudnn.StoreWarning, match="stale"):
        assert world.pick() == "graph:middle"
    assert world.pick("stored") == "graph:middle"


def test_a_store_that_cannot_be_written_is_still_read(world, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(30, "Read-only file system")

    world.pick()
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert world.pick() == "graph:fastest"
    with pytest.warns(pycudnn.StoreWarning, match="Read-only"):
        assert world.pick(allow_tf32=True) == "graph:fastest"
    with pytest.raises(pycudnn.StoreError, match="not kept is refused"):
        world.pick(deterministic=True)


def test_the_choice_and_its_reason_are_logged(world, caplog):
    caplog.set_level("INFO", "pycudnn")
    world.pick("heuristic")
    world.pick()
    assert "chose graph:first: first in the heuristic order" in caplog.text
    assert f"chose graph:fastest: stored in {world.folder}" in caplog.text


def test_an_entry_in_format_1_opens(tmp_path):
    entries = Entries(tmp_path, json.loads(FORMAT_1.read_text())["key"])
    # Saved again by an editor on Windows.
    next(entries._paths()).write_bytes(FORMAT_1.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    results = entries.find(Options()).results
    assert [result.name for result in results] == ["graph:fastest", "graph:middle", "graph:first"]
    assert [asdict(result) for result in results] == [
        fields | {"spread_us": None, "build_seconds": None, "error": None}
        for fields in json.loads(FORMAT_1.read_text())["results"]
    ]


def test_an_entry_keeps_the_spread_the_build_time_and_the_error(tmp_path):
    result = pycudnn.SearchResult("graph:a", "graph", 5.0, 0, True, "ok", "", 0.25, 1.5, 1e-3)
    Entries(tmp_path, {}).add([result], Options())
    assert Entries(tmp_path, {}).find(Options()).results == (result,)


def _write_entries(folder, writer, count, report):
    result = pycudnn.SearchResult(f"graph:{writer}", "graph", 1.0, 0, True, "ok", "")
    ballast = replace(result, status="failed", reason="x" * 20_000)
    for key in range(count):
        winner = Entries(folder, {"key": key}).add([result, ballast], Options()).results[0].name
        os.write(report, f"{key} {winner}\n".encode())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kill", [False, True])
def test_racing_writers_agree_and_killed_ones_lose_nothing(tmp_path, kill):
    report, count = os.open(tmp_path / "report", os.O_CREAT | os.O_WRONLY | os.O_APPEND), 5000 if kill else 40
    writers = [
        multiprocessing.get_context("fork").Process(
            target=_write_entries, args=(tmp_path / "store", index, count, report)
        )
        for index in range(8)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        if kill:
            time.sleep(random.Random(writer.pid).uniform(0.02, 0.1))
            os.kill(writer.pid, signal.SIGKILL)
        writer.join()
    os.close(report)
    adopted = {tuple(line.split()) for line in (tmp_path / "report").read_text().splitlines()}
    assert len(adopted) == len(dict(adopted)) >= (1 if kill else count)
    for key, winner in adopted:
        assert Entries(tmp_path / "store", {"key": int(key)}).find(Options()).results[0].name == winner
    assert all(json.loads(entry.read_text()) for entry in (tmp_path / "store").glob("*.json"))
