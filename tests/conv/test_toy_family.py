"""A new family needs one record and a place in the order. This file has all of one, for 1x1 depthwise filters."""

import pytest

import pycudnn
from pycudnn import Options, Problem, options
from pycudnn._conv import families
from pycudnn._conv.families.depthwise import general
from pycudnn._conv.operation import Convolution
from pycudnn._conv.rewrites import reshaped
from pycudnn._engine import family
from pycudnn._engine.candidate import Candidate, Tier
from pycudnn._engine.search import choose
from pycudnn._engine.search.store_key import outdated_families, subject_of
from pycudnn._gpu.device import described_h100

SCALING = Problem((2, 8, 9, 10), (8, 1, 1, 1), dtype="float32", groups=8)


def candidate(details, task, device):
    """It borrows a kernel, which keeps this file short."""
    return Candidate(f"toy:{details}", lambda: general.build(task, device))


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    record = family.Family(
        "toy",
        lambda task, device: [candidate("best", task, device)],
        version=3,
        applies=lambda task, _: task.is_depthwise and task.taps == 1,
        rebuild=lambda name, task, device: [candidate("retired", task, device)] * (name == "toy:retired"),
        generic=lambda task, device: [candidate("soon", task, device)],
    )
    monkeypatch.setattr(families, "ORDER", (record, record.through(reshaped.in_other_layout), *families.ORDER))
    pycudnn.clear_caches()
    yield
    del family.FAMILIES["toy"]
    options.FAMILY_NAMES.remove("toy")
    pycudnn.clear_caches()


def names(problem, algorithm):
    return [each.name for each in pycudnn.search(problem, Options(algorithm=algorithm), device="described-h100")]


def chosen(problem, tier=Tier.BEST):
    return choose(Convolution(problem), Options(), described_h100(), None, tier).name


def test_it_is_chosen_where_it_applies():
    assert (chosen(SCALING), chosen(SCALING, Tier.GENERIC)) == ("toy:best", "toy:soon")
    assert chosen(Problem((2, 64, 9, 10), (64, 64, 3, 3), dtype="float16")).startswith("graph:")


def test_it_can_be_pinned_and_rewritten():
    assert names(SCALING, "toy") == ["toy:best", "toy:best,channels_last"]
    assert names(SCALING, "toy:retired") == ["toy:retired"]


def test_its_version_outdates_no_other_family():
    description = subject_of(Convolution(SCALING), Options(), described_h100()).description
    assert (description["kernels"], outdated_families(description)) == ("depthwise.1 grouped.1 toy.3", set())
    assert outdated_families({"kernels": "depthwise.1 grouped.1"}) == {"toy"}
