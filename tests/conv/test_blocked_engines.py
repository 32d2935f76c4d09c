"""No family gets around an erratum: neither the fixed-function calls nor our own calls of cuBLASLt."""

from dataclasses import replace
from importlib.metadata import distributions
from unittest import mock

import pytest

import pycudnn
from pycudnn import Options, Problem
from pycudnn._conv.families import matmul
from pycudnn._conv.families.cudnn import errata
from pycudnn._conv.task import lower
from pycudnn._engine.search.result import attempt
from pycudnn._gpu import cublas
from pycudnn._gpu.device import CompilingDevice, described_h100
from tests.support.host_device import host_device

POINTWISE = Problem((2, 16, 6, 6), (32, 16, 1, 1), dtype="float16", layout="channels_last", bias=True)


def _which_are_verified(family):
    """The errata are dated back to the stand-in's version."""
    host_device()
    verified = set()
    with mock.patch.object(
        errata, "ERRATA", [each._replace(since=(6,)) for each in errata.ERRATA if each.culprit == 23]
    ):
        for rank in (2, 3):
            for direction in ("backward_data", "backward_filter"):
                problem = Problem((1, 2, *[4] * rank), (2, 2, *[3] * rank), dtype="float32", direction=direction)
                results = pycudnn.search(problem, Options(algorithm=family), device=0)
                verified |= {(rank, direction, each.error is not None) for each in results if each.status == "ok"}
    return verified


@pytest.mark.parametrize("family", ["fixed", "loop"])
def test_a_fixed_function_call_is_verified_just_where_an_engine_is_blocked(sanitized, family):
    assert sanitized(_which_are_verified, family) == {
        (2, "backward_data", False),
        (2, "backward_filter", False),
        (3, "backward_data", True),
        (3, "backward_filter", False),
    }


@pytest.mark.parametrize(("taps", "arch", "is_blocked"), [(1, 120, True), (3, 120, False), (1, 90, False)])
def test_a_fixed_function_call_is_blocked_where_it_may_crash_in_cublas(taps, arch, is_blocked):
    task = lower(replace(POINTWISE, w_shape=(32, 16, taps, taps)))
    assert bool(errata.objection_to_fixed("gemm", task, (9, 24, 0), arch)) == is_blocked


@pytest.mark.parametrize("propose", [matmul.propose, matmul.propose_fused, matmul.propose_generic])
@pytest.mark.parametrize(
    ("arch", "version", "is_blocked"),
    [(120, (13, 6, 0), True), (120, (12, 9, 1), True), (120, (13, 6, 1), False), (90, (13, 1, 0), False)],
)
def test_matmul_is_blocked_where_cublaslt_is_faulty(monkeypatch, propose, arch, version, is_blocked):
    monkeypatch.setattr(cublas, "version", lambda: version)
    monkeypatch.setattr(matmul, "_ranked_calls", lambda *_: [mock.Mock(workspace_bytes=0)])
    device = CompilingDevice(replace(described_h100().limits, arch=arch))
    result = attempt(next(propose(lower(POINTWISE), device)), Options(), device).result
    assert (result.family, result.status) == ("matmul", "blocked" if is_blocked else "ok")


def test_the_version_of_cublaslt_is_that_of_its_wheel():
    wheels = [each.version for each in distributions() if each.name.startswith("nvidia-cublas")]
    assert ".".join(map(str, cublas.version())) in [each.rpartition(".")[0] for each in wheels]
