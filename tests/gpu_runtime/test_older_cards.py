"""Our code for Ampere and Turing, on whichever card is here: it is built as PTX, which the driver compiles."""

from dataclasses import replace

import pytest

import pycudnn
from pycudnn._cuda import driver
from pycudnn._gpu import nvrtc
from pycudnn.problem import DIRECTIONS, LAYOUTS
from tests.support import causal
from tests.support.checks import check_family, check_random_banding, check_random_tiling
from tests.support.copies import LARGE_COPIES, check_large_copy
from tests.support.grouped import check_random_boxing, narrow_problem
from tests.support.problems import random_problem, with_random_epilogue
from tests.support.slices import check_bias_gradient_in_place
from tests.support.storage import check_any_strides

pytestmark = pytest.mark.gpu

# From the table of compute capabilities in the CUDA Programming Guide.
FIELDS = "shared_bytes_per_block", "reserved_shared_bytes", "threads_per_multiprocessor", "blocks_per_multiprocessor"
CARDS = {75: (64 << 10, 0, 1024, 16), 80: (163 << 10, 1024, 2048, 32), 86: (99 << 10, 1024, 1536, 16)}

with_tensor_cores = pytest.mark.parametrize("card", [80, 86], indirect=True)


@pytest.fixture(params=[75, 80])
def card(request, gpu, monkeypatch, tmp_path_factory):
    """GPU 0 with an older card's limits. The driver refuses a launch that takes more shared memory than those."""
    limits = replace(gpu.limits, arch=request.param, **dict(zip(FIELDS, CARDS[request.param], strict=True)))
    if limits.arch > gpu.limits.arch or limits.shared_bytes_per_block > gpu.limits.shared_bytes_per_block:
        pytest.skip(f"this card cannot do all that sm_{limits.arch} does")
    if nvrtc.version() > driver.version():
        pytest.skip("the driver is too old for this NVRTC's PTX")
    fetch = nvrtc._fetch
    monkeypatch.setattr(nvrtc, "_fetch", lambda program, what: fetch(program, what.replace("CUBIN", "PTX")))
    monkeypatch.setenv("PYCUDNN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "ptx"))
    monkeypatch.setattr(gpu, "limits", limits)
    pycudnn.clear_caches()
    yield gpu
    pycudnn.clear_caches()


@pytest.fixture(autouse=True)
def no_kernel_is_passed_over(caplog):
    """A search would hide a wrong kernel by taking the next."""
    yield
    assert [record.message for record in caplog.get_records("call") if record.levelname == "WARNING"] == []


@pytest.mark.quick_when(card=80, kind="on_slices", seed=1)
@pytest.mark.quick_when(kind=("specialised", "for_any_size"), seed=0)
@pytest.mark.parametrize("kind", ["specialised", "for_any_size", "on_slices", "with_epilogue"])
@pytest.mark.seeds(12)
def test_any_tiling(card, memory, kind, seed):
    check_random_tiling(3 * seed + card.limits.arch, card, memory, **({} if kind == "specialised" else {kind: True}))


@pytest.mark.quick_when(card=80, seed=0)
@with_tensor_cores
@pytest.mark.seeds(12)
def test_any_banding(card, memory, seed):
    check_random_banding(seed + card.limits.arch, card, memory, with_epilogue=seed % 5 == 3, on_slices=seed % 5 == 4)


@pytest.mark.quick_when(card=80, seed=(0, 1))
@with_tensor_cores
@pytest.mark.seeds(18)
def test_any_grouped_tiling_and_box(card, memory, seed):
    check_random_boxing(seed + card.limits.arch, card, memory, with_epilogue=seed % 5 == 4)


@with_tensor_cores
@pytest.mark.seeds(6)
def test_the_first_grouped_candidate(card, memory, seed):
    check_family(narrow_problem(5 * seed), seed, "grouped", card, memory, most=1)


@pytest.mark.quick_when(card=75, seed=0, shapes=(((70, 48, 28, 28), (3, 3)),))
@pytest.mark.parametrize("card", CARDS, indirect=True)
@pytest.mark.parametrize("shapes", [((70, 48, 28, 28), (3, 3)), ((3, 16, 40, 36), (31, 27)), ((5, 40, 2051), (4,))])
@pytest.mark.seeds(4)
def test_the_default_fits_the_cards_shared_memory(card, memory, shapes, seed):
    (x_shape, taps), layout, direction = shapes, LAYOUTS[(seed + card.limits.arch) % 2], DIRECTIONS[seed % 4]
    groups = x_shape[1]
    problem = pycudnn.Problem(
        x_shape, (groups, 1, *taps), dtype="bfloat16", layout=layout, direction=direction, padding="same", groups=groups
    )
    (name,) = check_family(problem, 0, "depthwise", card, memory, most=1)
    assert "general" not in name


@pytest.mark.seeds(8)
def test_the_general_kernel(card, memory, seed):
    problem = random_problem(5 * seed, depthwise=True)
    problem = with_random_epilogue(problem, seed) if problem.direction == "forward" else problem
    check_family(problem, seed, "depthwise:general", card, memory)


@pytest.mark.seeds(4)
def test_the_bias_gradient(card, memory, seed):
    check_bias_gradient_in_place(seed, card, memory)


@pytest.mark.quick_when(card=75, seed=1)
@pytest.mark.seeds(4)
def test_repacking(card, memory, seed):
    options = pycudnn.Options(algorithm="depthwise", specialize="now")
    check_any_strides(random_problem(5 * seed, True, DIRECTIONS), seed, memory, options)


@pytest.mark.parametrize("case", LARGE_COPIES)
def test_large_copies(card, memory, case):
    check_large_copy(*case, card, memory)


@pytest.mark.quick_when(seed=1)
@pytest.mark.parametrize("check", [causal.check_passes, causal.check_update])
@pytest.mark.seeds(10)
def test_the_causal_kernels(card, memory, check, seed):
    check(seed, memory)
