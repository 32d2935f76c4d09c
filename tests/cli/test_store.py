import json
import os
from pathlib import Path

import pytest

from pycudnn import Options, Problem, SearchResult
from pycudnn._conv.operation import Convolution
from pycudnn._core.files import drafted
from pycudnn._engine.search import store
from pycudnn._engine.search.store import Entries
from pycudnn._engine.search.store_key import Subject, gpu_model, subject_of
from pycudnn._gpu.device import described_h100
from pycudnn.cli import _store, _store_files
from pycudnn.errors import UnavailableError
from tests.support.command import command, refusal

PROBLEM = Problem((2, 4, 9, 9), (6, 4, 3, 3), dtype="float32")
OPERATION = Convolution(PROBLEM)


def key(**changes):
    return Subject(*(each | changes for each in subject_of(Convolution(PROBLEM), Options(), described_h100())))


def shelve(folder, count=1, **changes):
    """Entries of one key. Each needs less workspace than the one before, and so is the first to serve that."""
    paths = []
    for number in range(count):
        result = SearchResult(f"graph:number{number}", "graph", 5.0 + number, 100 - number, True, "ok", "")
        paths.append(
            Entries(folder, key(**changes), OPERATION).add([result], Options(workspace_limit=100 - number)).path
        )
    return paths


def served(folder, number):
    entry = Entries(folder, key(), OPERATION).find(Options(workspace_limit=100 - number))
    return entry and entry.results[0].name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def states(folder):
    return {each["file"]: each["state"] for each in command("store", "check", folder, "--json").data["files"]}


def test_list_shows_each_entry_under_its_gpu_and_versions(tmp_path, monkeypatch):
    shelve(tmp_path)
    shelve(tmp_path, gpu=["[red]Other\x1b[2J", 80, 108], deterministic=True)
    Entries(tmp_path, Subject({}, {"problem": 3}), OPERATION).add([], Options())
    monkeypatch.setenv("PYCUDNN_STORE", str(tmp_path))
    text = command("store", "list").stdout
    for words in (r"[red]Other\x1b[2J, cuDNN 9", "forward 2x4x9x9 * 6x4x3x3", "deterministic", "5.0 us", "3 entries"):
        assert words in text
    entries = command("store", "list", "--json").data["entries"]
    assert sorted(each["best"]["name"] for each in entries if each["best"]) == ["graph:number0"] * 2


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(path.read_bytes()[:90]), Path.unlink])
@pytest.mark.parametrize("harmed", [[0], [1], [0, 2], [3]])
def test_prune_leaves_every_good_entry_in_reach_and_in_order(tmp_path, harm, harmed):
    paths = shelve(tmp_path, 5)
    for number in harmed:
        harm(paths[number])
    before = contents(tmp_path)
    assert command("store", "check", tmp_path).status == 1
    planned = command("store", "prune", tmp_path, "--dry-run", "--json").data["actions"]
    assert contents(tmp_path) == before
    assert command("store", "prune", tmp_path, "--json").data["actions"] == planned
    assert (command("store", "check", tmp_path).status, len(contents(tmp_path))) == (0, 5 - len(harmed))
    kept = [number for number in range(5) if number not in harmed]
    assert [served(tmp_path, number) for number in kept] == [f"graph:number{number}" for number in kept]


def test_prune_deletes_only_what_is_ours_and_of_no_use(tmp_path):
    shelve(tmp_path, cudnn=["8.9.7", 12020], gpu=["Other", 80, 108])
    foreign = {
        "notes.json": "{",
        f"{'a' * 32}.0.json": '{"format": 1}',
        f"{'b' * 32}.0.json": '{"format": 2, "key": 1}',
    }
    for name, text in (foreign | {f".{'c' * 32}.draft": "", f".{'d' * 32}.draft": ""}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / f"{'e' * 32}.0.json").mkdir()
    os.mkfifo(tmp_path / f"{'f' * 32}.0.json")
    os.utime(abandoned := tmp_path / f".{'d' * 32}.draft", (0, 0))
    assert sorted(states(tmp_path).values()) == ["abandoned", *["foreign"] * 5, "good", "writing"]
    before = set(tmp_path.iterdir())
    assert "1 deleted, 0 renumbered" in command("store", "prune", tmp_path).stdout
    assert before - set(tmp_path.iterdir()) == {abandoned}


def test_the_draft_of_a_killed_writer_is_pruned_after_an_hour(tmp_path):
    with drafted(tmp_path, b"{") as draft:
        assert list(states(tmp_path).values()) == ["writing"]
        os.utime(draft.parent, (0, 0))
        assert "1 deleted" in command("store", "prune", tmp_path).stdout
        assert not any(tmp_path.iterdir())


def test_an_entry_has_the_permissions_of_any_new_file(tmp_path):
    (entry,) = shelve(tmp_path)
    (plain := tmp_path / "plain").touch()
    assert entry.stat().st_mode == plain.stat().st_mode


def test_entries_for_other_versions_and_gpus_go_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "_visible_models", lambda: [gpu_model(described_h100())])
    ours, other_gpu = shelve(tmp_path), shelve(tmp_path, gpu=["Other", 80, 108])
    ours += shelve(tmp_path, kernels="earlier ones")
    shelve(tmp_path, 2, nvrtc=[11, 8])
    beaten = SearchResult("depthwise:general", "depthwise", 1.0, 0, True, "ok", "")
    Entries(tmp_path, key(kernels="the first ones"), OPERATION).add([beaten], Options())
    command("store", "prune", tmp_path, "--other-versions")
    assert set(tmp_path.iterdir()) == {*ours, *other_gpu}
    command("store", "prune", tmp_path, "--other-gpus")
    assert set(tmp_path.iterdir()) == {*ours}


def test_with_nothing_to_compare_with_nothing_is_pruned(tmp_path, monkeypatch):
    def no_driver(*_):
        raise UnavailableError("there is no driver")

    paths = shelve(tmp_path)
    monkeypatch.setattr(_store, "versions", lambda: {"cudnn": None})
    monkeypatch.setattr(_store.driver, "call", no_driver)
    assert "needs cuDNN and NVRTC" in refusal("store", "prune", tmp_path, "--other-versions")
    assert "needs a GPU" in refusal("store", "prune", tmp_path, "--other-gpus")
    assert list(tmp_path.iterdir()) == paths


def test_a_file_that_cannot_be_deleted_leaves_no_gap(tmp_path, monkeypatch):
    paths = shelve(tmp_path, 4)
    for path in paths[:2]:
        path.write_text("")
    remove = store.remove_if_unchanged
    monkeypatch.setattr(store, "remove_if_unchanged", lambda path, text: path == paths[0] or remove(path, text))
    finished = command("store", "prune", tmp_path)
    assert (finished.status, f"could not delete {paths[0].name}" in finished.stdout) == (1, True)
    assert list(states(tmp_path).values()) == ["damaged", "good", "good"]
    assert [json.loads(path.read_text())["results"][0]["name"][-1] for path in paths[1:3]] == ["2", "3"]


def test_no_gap_is_opened_before_an_entry_that_cannot_be_read(tmp_path, monkeypatch):
    def read_text(path):
        if path == second:
            raise PermissionError(13, "Permission denied")
        return path.read_bytes()

    first, second = shelve(tmp_path, 2)
    first.write_text("")
    monkeypatch.setattr(_store_files, "read_text", read_text)
    command("store", "prune", tmp_path)
    assert states(tmp_path) == {first.name: "damaged", second.name: "unreadable"}


@pytest.mark.parametrize("action", ["list", "check", "prune"])
def test_the_folder_must_be_named_and_exist(tmp_path, action):
    assert "PYCUDNN_STORE" in refusal("store", action)
    assert "cannot be listed" in refusal("store", action, tmp_path / "absent")
