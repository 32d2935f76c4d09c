"""What an exhaustive search leaves out when only its winner is wanted. A copy takes 4 us here."""

from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options
from pycudnn._conv import families
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.family import FAMILIES
from pycudnn._gpu.launch.program import Program
from tests.support.simulated_gpu import simulated_gpu

PROBLEM = pycudnn.Problem((2, 4, 8, 8), (4, 1, 3, 3), dtype="float32", groups=4)
TRAITS = {
    "depthwise:first": {"is_own_kernel": True},
    "graph:plain": {},
    "graph:suspect": {"suspect": True},
    "graph:compiled": {"slow_to_build": True, "suspect": True},
    "loop:twenty": {"launches": 20},
}


@pytest.fixture
def world(monkeypatch):
    def build(name):
        device.built.add(name.partition(":")[2])
        return Program()

    def propose(task, _):
        return [Candidate(name, lambda name=name: build(name), **traits) for name, traits in TRAITS.items()]

    monkeypatch.setattr(families, "ORDER", [FAMILIES["graph"].offering(propose)])
    with simulated_gpu() as device:
        device.built = set()
        yield device


def winner(world, times, **options):
    world.times = dict(zip(TRAITS, times, strict=True))
    return pycudnn.Plan(PROBLEM, Options(search="exhaustive", **options), device=0).algorithm


@pytest.mark.parametrize(
    ("times", "chosen", "built"),
    [
        ((8, 50, 50, 4, 50), "depthwise:first", "first"),
        ((18, 13, 50, 4, 50), "graph:plain", "first plain suspect"),
        ((18, 14, 50, 4, 50), "graph:compiled", "first plain suspect compiled"),
        ((90, 80, 50, 40, 30), "loop:twenty", "first plain suspect compiled twenty"),
    ],
)
def test_slow_work_is_done_only_while_there_is_time_to_gain(world, times, chosen, built):
    assert (winner(world, times), world.built) == (chosen, set(built.split()))


def test_a_wrong_suspect_never_wins_and_does_not_end_the_search(world):
    world.wrong = {"graph:suspect"}
    assert winner(world, (90, 80, 4, 40, 50)) == "graph:compiled"


def test_a_store_gets_runners_up_but_no_unverified_suspect(world, tmp_path):
    assert winner(world, (5, 50, 60, 4, 50), store=tmp_path) == "depthwise:first"
    stored = pycudnn.search(PROBLEM, Options(search="stored", store=tmp_path), device=0)
    assert [result.name for result in stored] == ["depthwise:first", "graph:plain"]


@pytest.mark.parametrize(("loop_us", "chosen"), [(97, "graph:suspect"), (94, "loop:twenty")])
def test_a_fixed_function_call_must_win_clearly(world, loop_us, chosen):
    assert winner(world, (200, 200, 100, 200, loop_us)) == chosen


def test_results_go_by_time_while_a_store_keeps_the_choice(world, tmp_path):
    times = (200, 200, 100, 200, 97)
    world.times = dict(zip(TRAITS, times, strict=True))
    for search in ("exhaustive", "stored"):
        results = pycudnn.search(PROBLEM, Options(search=search, store=tmp_path), device=0)
        assert [result.name for result in results[:2]] == ["loop:twenty", "graph:suspect"]
    assert winner(world, times, store=tmp_path) == "graph:suspect"


def test_search_itself_leaves_nothing_out(world):
    world.times = dict.fromkeys(TRAITS, 4.0)
    results = pycudnn.search(replace(PROBLEM, bias=True), Options(search="exhaustive"), device=0)
    assert {result.name: result.time_us for result in results} == world.times
