"""With a compiler or a card that our tests have not run on, each binary is verified before it is used."""

from dataclasses import replace
from unittest import mock

import pytest

import pycudnn
from pycudnn import Options
from pycudnn._causal.operation import CausalBackward, CausalForward, CausalUpdate
from pycudnn._core.operands import Strided
from pycudnn._gpu import disk_cache, nvrtc, verdicts
from pycudnn._gpu.device import CompilingDevice, Kernel, described_h100
from pycudnn._gpu.source import Source
from tests.support import causal
from tests.support.double_backward import check_double_backward
from tests.support.host_device import host_device
from tests.support.new_kernels import CHECKS, LAYER, new_compiler

H100 = described_h100().limits


def _on_the_host(check):
    check(host_device(), host_device())


@pytest.mark.parametrize("check", CHECKS)
def test_new_kernels(sanitized, check):
    sanitized(_on_the_host, check)


def _verified_causal_kernels(check, seed):
    with new_compiler(host_device()) as verified:
        check(seed, host_device())
    return verified


@pytest.mark.parametrize("check", [causal.check_passes, causal.check_update])
@pytest.mark.seeds(2)
def test_right_causal_kernels_pass(sanitized, check, seed):
    assert sanitized(_verified_causal_kernels, check, 5 * seed + 1)


def _verified_for_missing_terms(batch):
    with new_compiler(host_device()) as verified:
        problem = replace(LAYER, x_shape=(batch, *LAYER.x_shape[1:]))
        for _ in range(2):
            check_double_backward(problem, ("ddb",), 0, host_device())
            pycudnn.clear_caches()
    return verified


@pytest.mark.parametrize(("batch", "times"), [(0, 2), (2, 1)])
def test_the_kernel_for_missing_terms_passes_but_an_empty_batch_does_not_vouch_for_it(sanitized, batch, times):
    verified = sanitized(_verified_for_missing_terms, batch)
    assert [set(each) for each in verified if "epilogue" in each] == [{"epilogue"}] * times


def _sources(operation):
    device, sources = CompilingDevice(H100), set()
    with mock.patch.object(device, "kernel", lambda source: sources.add(source) or Kernel(source.name, 64, 0)):
        next(operation.candidates(Options(), device, None)).build()
    return sources


@pytest.mark.parametrize(("channels", "length"), [(4096, 8192), (1030, 2047), (3, 100_000), (5120, 1)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "batch_inside", "some_channels"])
@pytest.mark.parametrize("kind", [CausalForward, CausalBackward, CausalUpdate])
def test_a_causal_miniature_is_small_and_gets_the_same_kernels(kind, layout, channels, length):
    strides = {
        "contiguous": (channels * length, length, 1),
        "channels_last": (channels * length, 1, channels),
        "batch_inside": (length, 16 * length, 1),
        "some_channels": (2 * channels * length, 1, 2 * channels),
    }[layout]
    x, states = Strided((16, channels, length), strides, "bfloat16"), (16, channels, 3)
    forms = {"x": x, "weight": Strided((channels, 4), (4, 1), "float32")}
    forms |= {
        "conv_state" if kind is CausalUpdate else "initial_states": Strided(states, (3 * channels, 3, 1), x.dtype)
    }
    forms |= {"dy": x, "seq_idx": Strided((16, length), (length, 1), "int32")} if kind is CausalBackward else {}
    operation = kind(tuple(forms.items()), silu=True)
    miniature = operation.miniature(Options(), H100)
    assert miniature.operands["x"].size < 100_000
    assert _sources(miniature) == _sources(operation)


def test_only_the_compiler_and_the_card_of_our_tests_need_no_verdict(monkeypatch):
    cubin = nvrtc.compile_kernel(Source.of("fill_random", T="float"), 90).cubin
    major, minor = nvrtc.version()
    monkeypatch.setattr(verdicts, "TESTED", [(90, f"release {major}.{minor}, V{major}.{minor}.".encode())])
    assert verdicts.key_of(cubin, H100) is None
    others = replace(H100, arch=100), replace(H100, arch=100, name="another model")
    monkeypatch.setattr(verdicts, "TESTED", [(90, f"release {major}.{minor}, V{major}.{minor}.999".encode())])
    keys = {verdicts.key_of(cubin, each) for each in (H100, *others)}
    assert len(keys - {None}) == 3


def test_a_verdict_has_format_1_and_a_damaged_one_is_none(monkeypatch, tmp_path):
    monkeypatch.setenv("PYCUDNN_CACHE_DIR", str(tmp_path))
    verdicts.record("first", None)
    verdicts.record("second", "it changed an input")
    pycudnn.clear_caches()
    assert (verdicts.has_passed("first"), verdicts.fault_of("second")) == (True, "it changed an input")
    first, second = (disk_cache.folder() / f"{key}.verdict" for key in ("first", "second"))
    assert (first.read_bytes()[:-32], second.read_bytes()[:-32]) == (
        b"\1\0\0\0right",
        b"\1\0\0\0wrong: it changed an input",
    )
    second.write_bytes(first.read_bytes())
    pycudnn.clear_caches()
    assert (verdicts.has_passed("second"), verdicts.fault_of("second")) == (False, None)
