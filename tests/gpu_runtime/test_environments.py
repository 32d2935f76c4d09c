"""Libraries that are older than the GPU, or installed somewhere else."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import pycudnn
from pycudnn._gpu import nvrtc
from pycudnn._gpu.source import Source
from pycudnn.cli._probes import _loaded

NVRTC_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.fixture
def nvrtc_12_8(monkeypatch):
    call = nvrtc._call
    monkeypatch.setattr(nvrtc, "_call", lambda name, *rest: NVRTC_12_8 if "Archs" in name else call(name, *rest))
    nvrtc.target.cache_clear()
    yield
    nvrtc.target.cache_clear()


@pytest.mark.parametrize(("arch", "target"), [(103, 100), (121, 120), (88, 86), (101, 101), (90, 90)])
def test_a_card_that_nvrtc_does_not_know_gets_the_code_of_an_earlier_one(nvrtc_12_8, arch, target):
    source = Source.of("fill_random", T="float")
    assert nvrtc.target(arch) == target
    assert target == 101 or nvrtc.compile_kernel(source, arch) == nvrtc.compile_kernel(source, target)


@pytest.mark.parametrize(("arch", "words"), [(110, "sm_110; that needs a newer"), (37, "sm_37; that needs an older")])
def test_a_card_of_another_major_version_is_refused_in_one_line(nvrtc_12_8, arch, words):
    with pytest.raises(pycudnn.NotSupportedError, match=f"^NVRTC [0-9.]+ cannot compile for {words} CUDA$"):
        nvrtc.compile_kernel(Source.of("fill_random", T="float"), arch)


def test_a_cudnn_wheel_that_was_installed_alone_takes_cublas_from_the_environment(tmp_path):
    pycudnn.cudnn.version()
    installed = Path(_loaded("libcudnn.so")[0])
    (folder := tmp_path / "nvidia" / "cudnn" / "lib").mkdir(parents=True)
    for file in installed.parent.iterdir():
        # The loader looks beside the name that a library was opened by.
        (folder / file.name).symlink_to(file)
    program = (
        "import pycudnn; problem = pycudnn.Problem((2, 8, 6, 6), (8, 8, 1, 1), dtype='float16');"
        "print(pycudnn.search(problem, device='described-h100')[0].status)"
    )
    environment = os.environ | {"PYCUDNN_LIBRARY": str(folder / installed.name)}
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (finished.returncode, finished.stdout) == (0, "ok\n"), finished.stderr
