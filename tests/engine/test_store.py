"""The search store. Candidates and their times are made up, so that none of this needs a GPU."""

import hashlib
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
from pycudnn import Options, Problem
from pycudnn._conv import families
from pycudnn._conv.operation import Convolution
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.family import FAMILIES, Family
from pycudnn._engine.search import Testbed, choose, search, store_key, tuner
from pycudnn._engine.search.entry import parse_entry, stem_of
from pycudnn._engine.search.store import Entries
from pycudnn._engine.search.store_key import Subject
from pycudnn._gpu.device import DescribedDevice, described_h100
from pycudnn._gpu.launch.program import Program

PROBLEM = Problem((2, 4, 9, 9), (6, 4, 3, 3), dtype="float32")
TESTBED = Testbed(SimpleNamespace(is_capturing=lambda stream: False), 0, None)
WORKSPACES = {"graph:first": 0, "graph:middle": 100, "graph:fastest": 1000}
FORMAT_1 = Path(__file__).with_name("store_format_1.json")


@pytest.fixture
def world(monkeypatch, tmp_path):
    state = SimpleNamespace(searches=0, times={"graph:first": 3.0, "graph:middle": 2.0, "graph:fastest": 1.0})
    state.folder, state.traits = tmp_path / "store", {}

    def propose(task, device):
        plain = (Candidate(name, lambda name=name: Program((), WORKSPACES.get(name, 0))) for name in state.times)
        return [replace(each, **state.traits.get(each.name, {})) for each in plain]

    def timed(trials, *_):
        state.searches += any(trial.program and trial.result.time_us is None for trial in trials)
        return [trial.timed(state.times[trial.result.name]) if trial.program else trial for trial in trials]

    def pick(search="exhaustive", problem=PROBLEM, device=None, **options):
        """What a new process would choose."""
        pycudnn.clear_caches()
        options = Options(**{"search": search, "store": state.folder} | options)
        return choose(Convolution(problem), options, device or described_h100(), TESTBED).name

    monkeypatch.setattr(families, "ORDER", [Family(name, propose) for name in ("depthwise", "grouped", "graph")])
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
    ranking = search(Convolution(PROBLEM), Options(), described_h100(), TESTBED)
    assert ([result.time_us for result in ranking.results], ranking.winner) == ([1, 2, 3], "graph:fastest")
    assert world.searches == 1


def test_without_banded_kernels_a_runner_up_serves_and_the_entry_stands(world):
    world.traits["graph:fastest"] = {"banded": True}
    picks = [world.pick(allow_banded=each) for each in (True, False, True)]
    assert (picks, world.searches) == (["graph:fastest", "graph:middle", "graph:fastest"], 1)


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
    for fields in ({"alignment": 4}, {"layout": "channels_last"}, {"padding": 1}, {"direction": "backward_data"}):
        changes.append({"problem": replace(PROBLEM, **fields)})
    for change in changes:
        world.pick(**change)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    world.pick()
    for library in ("cudnn", "nvrtc"):
        monkeypatch.setitem(store_key.versions(), library, "another")
        world.pick()
    assert world.searches == len(changes) + 3


HALF = replace(PROBLEM, dtype="bfloat16")
MIRRORED = Problem((2, 6, 7, 7), (6, 4, 3, 3), dtype="bfloat16", transposed=True, direction="backward_data")


@pytest.mark.parametrize(
    ("logged", "asked", "options"),
    [
        (HALF, HALF, {"allow_tf32": True, "allow_banded": False}),
        (HALF, replace(HALF, bias=True, w_layout="channels_last"), {}),
        (HALF, MIRRORED, {}),
        (replace(HALF, direction="backward_data"), replace(MIRRORED, direction="forward", bias=True), {}),
        (Problem((2, 4, 1, 9), (6, 4, 1, 3), dtype="float32"), Problem((2, 4, 9), (6, 4, 3), dtype="float32"), {}),
    ],
)
def test_the_key_holds_nothing_else(world, logged, asked, options):
    world.pick(problem=logged)
    assert world.pick("stored", asked, **options) == "graph:fastest"


def test_a_bias_is_in_the_key_where_some_candidates_add_it_for_nothing(world):
    pointwise = Problem((2, 8, 9, 9), (8, 8, 1, 1), dtype="bfloat16", layout="channels_last")
    world.pick(problem=pointwise), world.pick(problem=replace(pointwise, bias=True))
    assert world.searches == 2


def test_allow_tf32_does_not_change_the_choice_for_16_bits(world):
    world.traits["graph:fastest"] = {"needs_tf32": "Winograd transforms lose as much"}
    assert world.pick(problem=HALF, allow_tf32=True) == world.pick("stored", HALF) == "graph:middle"
    assert world.pick(problem=HALF, allow_tf32=True, algorithm="graph:fastest") == "graph:fastest"


@pytest.mark.parametrize(
    ("ours_us", "family", "searches"),
    [(1.5, "depthwise", 1), (0.5, "depthwise", 2), (0.5, "grouped", 1), (0.5, "new", 1)],
)
def test_a_new_version_of_a_family_outdates_only_the_entries_that_it_won(world, monkeypatch, ours_us, family, searches):
    world.times |= {"depthwise:ours": ours_us, "grouped:ours": 1.7}
    winner = world.pick()
    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, family, replace(FAMILIES["grouped"], version=1000))
        assert world.pick() == world.pick("stored") == winner
    assert (world.pick("stored"), world.searches) == (winner, searches)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_shortage_of_memory_leaves_the_entry_standing(world, deterministic):
    def build():
        raise pycudnn.OutOfMemoryError("cuModuleLoadData returned CUDA_ERROR_OUT_OF_MEMORY")

    world.pick(deterministic=deterministic)
    before = {path: path.read_bytes() for path in world.folder.iterdir()}
    world.traits["graph:fastest"] = {"build": build}
    if deterministic:
        with pytest.raises(pycudnn.OutOfMemoryError, match="graph:fastest"):
            world.pick(deterministic=True)
    else:
        assert world.pick() == "graph:middle"
    world.traits.clear()
    assert world.pick(deterministic=deterministic) == "graph:fastest"
    assert {path: path.read_bytes() for path in world.folder.iterdir()} == before


@pytest.mark.parametrize("from_environment", [False, True])
def test_a_relative_store_stays_where_it_was_first_named(world, tmp_path, monkeypatch, from_environment):
    (later := tmp_path / "later").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYCUDNN_STORE", "tuning" * from_environment)
    options = Options(search="exhaustive", store=None if from_environment else "tuning")
    monkeypatch.chdir(later)
    both = Convolution(replace(PROBLEM, direction="backward", need=(True, False, False)))
    choose(both, replace(options, time_budget=9), described_h100(), TESTBED)
    assert (len(list((tmp_path / "tuning").iterdir())), list(later.iterdir())) == (2, [])
    assert replace(options, store="other").store == str(later / "other")


@pytest.mark.parametrize("name", ["x" * 300, "file/store", "loop"], ids=["long", "in a file", "link to itself"])
def test_a_store_that_cannot_be_reached_gives_one_warning_or_a_store_error(world, tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    for search_kind, expected in (("heuristic", "graph:first"), ("exhaustive", "graph:fastest")):
        with pytest.warns(pycudnn.StoreWarning, match="cannot be read") as caught:
            assert world.pick(search_kind, store=tmp_path / name) == expected
        assert len(caught) == 1
    with pytest.warns(pycudnn.StoreWarning), pytest.raises(pycudnn.StoreError):
        world.pick(store=tmp_path / name, deterministic=True)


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
        lambda text: text.replace(b'"format": 2', b'"format": "__import__(\'os\').abort()"'),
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


def test_the_log_gives_each_choice_with_its_reason_and_counts_those_from_the_store(world, caplog):
    caplog.set_level("INFO", "pycudnn")
    world.pick()
    assert f"chose graph:fastest: timed now, and stored in {world.folder}" in caplog.text
    pycudnn.clear_caches()
    for problem in (PROBLEM, HALF):
        choose(Convolution(problem), Options(store=world.folder), described_h100(), TESTBED)
    stored, untimed = caplog.messages[1:]
    assert stored.startswith(f"chose graph:fastest: stored in {world.folder}")
    assert untimed.startswith("chose graph:first: first in the heuristic order")
    assert untimed.endswith("1 of 2 choices so far came from the store")


def saved_in_format_1(folder, results=None, winner="graph:fastest", **changes):
    """The first release's entry, for this environment's versions, as an editor on Windows saves it."""

    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

    content = json.loads(FORMAT_1.read_text())
    del content["checksum"]
    content["key"] |= store_key.versions() | changes
    content["results"][0]["name"] = winner
    content["results"] = content["results"][results or slice(None)]
    folder.mkdir(exist_ok=True)
    text = json.dumps(content | {"checksum": digest(content)}, indent=1).replace("\n", "\r\n")
    (path := folder / f"{digest([1, content['key']])[:32]}.0.json").write_text(text, "utf-8-sig")
    return path


def test_an_entry_in_format_1_opens_whole():
    content = json.loads(FORMAT_1.read_text())
    entry = parse_entry(Path(f"{stem_of(content['key'], 1)}.0.json"), FORMAT_1.read_bytes())
    assert entry.description == content["key"]
    assert [asdict(result) for result in entry.results] == [
        fields | {"spread_us": None, "build_seconds": None, "error": None} for fields in content["results"]
    ]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("family", ["depthwise", "grouped"])
@pytest.mark.parametrize(
    ("kernels", "today", "serves"),
    [("528cc52236af75b5", 1, True), ("528cc52236af75b5", 2, False), ("0" * 16, 1, False)],
)
def test_the_released_hash_of_the_sources_means_version_1(world, monkeypatch, version, family, kernels, today, serves):
    monkeypatch.setitem(FAMILIES, family, replace(FAMILIES[family], version=today))
    world.times[winner := f"{family}:ours"] = 0.5
    if version == 1:
        saved_in_format_1(world.folder, winner=winner, kernels=kernels)
    else:
        key, description = store_key.subject_of(Convolution(PROBLEM), Options(), described_h100())
        result = pycudnn.SearchResult(winner, family, 0.5, 0, True, "ok", "")
        Entries(world.folder, Subject(key, description | {"kernels": kernels}), Convolution(PROBLEM)).add(
            [result], Options()
        )
    assert world.pick("heuristic") == (winner if serves else "graph:first")


@pytest.mark.parametrize("changes", [{}, {"kernels": "earlier ones"}])
def test_an_entry_in_format_1_serves_its_own_problem_and_those_that_share_its_key(world, changes):
    path = saved_in_format_1(world.folder, **changes)
    assert world.pick("stored") == world.pick(problem=replace(PROBLEM, bias=True)) == "graph:fastest"
    assert world.pick("stored", workspace_limit=100) == "graph:middle"
    with pytest.raises(pycudnn.StoreError):
        world.pick("stored", allow_tf32=True)
    assert (world.searches, list(world.folder.iterdir())) == (0, [path])


def test_entries_in_format_1_that_now_share_a_key_each_keep_their_winner(world):
    described = json.loads(FORMAT_1.read_text())["key"]["problem"]
    saved_in_format_1(world.folder)
    saved_in_format_1(world.folder, slice(1, None), problem=described | {"bias": True})
    assert [world.pick("stored", replace(PROBLEM, bias=bias)) for bias in (False, True)] == [
        "graph:fastest",
        "graph:middle",
    ]


def test_a_stale_entry_in_format_1_is_replaced(world):
    path = saved_in_format_1(world.folder)
    del world.times["graph:fastest"]
    with pytest.warns(pycudnn.StoreWarning, match="stale"):
        assert world.pick() == "graph:middle"
    assert (world.pick("stored"), path.exists()) == ("graph:middle", False)


def entries_of(folder, key):
    return Entries(folder, Subject({"key": key}, {}), Convolution(PROBLEM))


def test_an_entry_keeps_the_spread_the_build_time_and_the_error(tmp_path):
    result = pycudnn.SearchResult("graph:a", "graph", 5.0, 0, True, "ok", "", 0.25, 1.5, 1e-3)
    entries_of(tmp_path, 0).add([result], Options())
    assert entries_of(tmp_path, 0).find(Options()).results == (result,)


def _write_entries(folder, writer, count, report):
    result = pycudnn.SearchResult(f"graph:{writer}", "graph", 1.0, 0, True, "ok", "")
    ballast = replace(result, status="failed", reason="x" * 20_000)
    for key in range(count):
        winner = entries_of(folder, key).add([result, ballast], Options()).results[0].name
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
        assert entries_of(tmp_path / "store", int(key)).find(Options()).results[0].name == winner
    assert all(json.loads(entry.read_text()) for entry in (tmp_path / "store").glob("*.json"))
