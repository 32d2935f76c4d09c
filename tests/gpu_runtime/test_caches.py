import enum
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pycudnn
from pycudnn._core.cache import Cache
from pycudnn._gpu import disk_cache, nvrtc
from pycudnn._gpu.source import Binary, Source, kernel_files

SOURCE = Source.of("fill_random", T="float")


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty disk cache, and a list that grows whenever NVRTC runs."""
    monkeypatch.setenv("PYCUDNN_CACHE_DIR", str(tmp_path))
    seen, compile_ = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *arguments: seen.append(arguments) or compile_(*arguments))
    return seen


def test_a_kernel_is_compiled_once(compilations):
    assert nvrtc.compile_kernel(SOURCE, 90) == nvrtc.compile_kernel(SOURCE, 90)
    assert len(compilations) == len(list(disk_cache.folder().iterdir())) == 1


def test_threads_that_want_one_kernel_compile_it_once(compilations):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(nvrtc.compile_kernel, [SOURCE] * 4, [90] * 4))) == len(compilations) == 1


def test_the_key_holds_everything_that_changes_the_code(compilations, monkeypatch):
    nvrtc.compile_kernel(SOURCE, 90)
    nvrtc.compile_kernel(SOURCE, 80)
    nvrtc.compile_kernel(Source.of("fill_random", T="double"), 90)
    monkeypatch.setitem(kernel_files(), "platform.cuh", kernel_files()["platform.cuh"] + "// edited\n")
    nvrtc.compile_kernel(SOURCE, 90)
    monkeypatch.setattr(nvrtc, "toolchain", lambda: (99, 0, 0))
    nvrtc.compile_kernel(SOURCE, 90)
    assert len(compilations) == 5


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:99] + b"\xaa" + data[100:]]
)
def test_a_damaged_entry_is_a_miss_and_is_mended(compilations, damage):
    binary = nvrtc.compile_kernel(SOURCE, 90)
    (entry,) = disk_cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert nvrtc.compile_kernel(SOURCE, 90) == nvrtc.compile_kernel(SOURCE, 90) == binary
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_a_miss(compilations):
    disk_cache.write("one", Binary(b"code", 8, 0))
    (disk_cache.folder() / "one.kernel").rename(disk_cache.folder() / "two.kernel")
    assert disk_cache.read("two") is None


def test_a_cache_that_cannot_be_written_only_costs_time(compilations):
    disk_cache.folder().write_text("not a folder")
    assert nvrtc.compile_kernel(SOURCE, 90).registers > 0


def test_readers_never_see_half_an_entry(compilations):
    binaries = [Binary(bytes([value]) * 200_000, value, 0) for value in range(8)]
    disk_cache.write("key", binaries[0])
    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(lambda binary: disk_cache.write("key", binary) or disk_cache.read("key"), binaries * 20)
        assert set(seen) <= set(binaries)
    assert [entry.name for entry in disk_cache.folder().iterdir()] == ["key.kernel"]


def test_the_disk_cache_is_bounded(compilations, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 2500)
    for key in "abcd":
        disk_cache.write(key, Binary(bytes(1000), 8, 0))
        time.sleep(0.02)  # File times are coarse.
    assert [key for key in "abcd" if disk_cache.read(key)] == ["c", "d"]


def test_a_compile_error_carries_the_log(compilations):
    with pytest.raises(pycudnn.CudaError, match=r"Quaternion.* is undefined"):
        nvrtc.compile_kernel(Source.of("fill_random", T="Quaternion"), 90)


def test_a_write_does_not_scan_the_folder(compilations, monkeypatch):
    scans = []
    monkeypatch.setattr(disk_cache, "_trim", scans.append)
    for key in range(200):
        disk_cache.write(str(key), Binary(bytes(20_000), 8, 0))
    assert len(scans) < 8  # 0.12 are expected, and 8 come once in 10^12 runs.


@given(st.lists(st.integers(0, 7), max_size=60))
def test_a_memory_cache_drops_the_entry_that_was_used_least_recently(uses):
    cache = Cache(4)
    for key in uses:
        cache.get_or_build(key, lambda key=key: f"value {key}")
    kept = list(dict.fromkeys(reversed(uses)))[:4]
    assert {key: cache.get(key) for key in range(8) if cache.get(key)} == {key: f"value {key}" for key in kept}


def test_arguments_of_local_classes_share_one_entry():
    def call(step):
        stride, padding = enum.IntEnum("Stride", {"STEP": step}).STEP, enum.StrEnum("Padding", "same").same
        return pycudnn.conv(np.ones((1, 1, 8)), np.ones((1, 1, 3)), stride=stride, dilation=[stride], padding=padding)

    pycudnn.clear_caches()
    assert [call(step).shape[2] for step in (1, 2) * 25] == [8, 4] * 25
    assert pycudnn.cache_info().calls == 2


def test_threads_that_miss_together_build_once():
    cache, together = Cache(2), threading.Barrier(4)

    def fetch(_):
        together.wait()
        return cache.get_or_build("key", lambda: time.sleep(0.05) or object())

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(fetch, range(4)))) == 1
