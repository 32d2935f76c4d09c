import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pycudnn
from pycudnn.cli import _probes
from pycudnn.cli._doctor import diagnose
from tests.support.command import command

CUDNN = "/site/nvidia/cudnn/lib/libcudnn.so.9"
WHEEL = {"version": "9.19.0", "missing_files": 0}
VOLTA = {"name": "B", "arch": 70, "multiprocessors": 2}
HEALTHY = {
    "driver": {"cuda": [13, 0], "file": "/lib/libcuda.so", "gpus": [{"name": "A", "arch": 90, "multiprocessors": 2}]},
    "cudnn": {"version": "9.19.0", "cuda": [13, 0], "file": CUDNN},
    "nvrtc": {"cuda": [13, 1], "file": "/site/libnvrtc.so.13"},
    "torch": {"version": "2.11.0", "cuda": [13, 0], "file": CUDNN},
    "self_test": {"ran": True, "kernels": {"candidate": "a"}, "cudnn": {"candidate": "b"}, "cudnn_files": [CUDNN]},
    "packages": {"nvidia-cudnn-cu13": WHEEL},
    "kernel_cache": {"folder": "/cache"},
    "replay": {"file": "/libreplay.abi3.so"},
    "environment": {},
}


@pytest.fixture
def without_torch(monkeypatch):
    """Importing a CUDA build takes seconds."""
    monkeypatch.delitem(_probes._PROBES, "torch")


def test_it_finds_the_libraries_that_load_and_tests_them(without_torch):
    finished = command("doctor", "--json")
    facts = finished.data["facts"]
    assert (finished.status, finished.data["ok"]) == (0, True)
    assert facts["cudnn"]["version"] == ".".join(map(str, pycudnn.cudnn.version()))
    assert facts["cudnn"]["file"] in Path("/proc/self/maps").read_text()
    assert Path(facts["nvrtc"]["file"]).is_file()
    tests = [check for check in finished.data["checks"] if check["name"] == "self-test"]
    assert [(check["status"], check["detail"].split(":")[0]) for check in tests] == [
        ("ok", "depthwise"),
        ("ok", "graph"),
    ]


def test_it_survives_a_cudnn_that_aborts_and_the_lack_of_everything_else(tmp_path):
    source = b"void abort(void); int cudnnGetVersion(void) { abort(); }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcudnn.so"], input=source, check=True)
    (tmp_path / "cuda.py").write_text("raise ImportError('no module named cuda')")
    (tmp_path / "torch.py").write_text("raise ImportError('no module named torch')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYCUDNN_LIBRARY": str(tmp_path / "libcudnn.so")}
    finished = subprocess.run(
        [sys.executable, "-m", "pycudnn", "doctor", "--json"], capture_output=True, env=environment
    )
    checks = {check["name"]: check for check in json.loads(finished.stdout)["checks"]}
    assert (finished.returncode, finished.stderr) == (1, b"")
    assert [checks[name]["status"] for name in ("GPU", "cuDNN", "NVRTC")] == ["warning", "problem", "problem"]
    assert "died with status -6" in checks["cuDNN"]["detail"]
    assert "PYCUDNN_LIBRARY" in checks["cuDNN"]["remedy"]
    assert "[cu13]" in checks["NVRTC"]["remedy"]


def test_wheels_are_found_with_the_files_that_they_have_lost(tmp_path, monkeypatch):
    (folder := tmp_path / "nvidia_cudnn_cu11-9.1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: nvidia_cudnn_cu11\nVersion: 9.1\n")
    (folder / "RECORD").write_text("libcudnn.so.9,,\nlibcudnn_ops.so.9,,\n")
    (tmp_path / "libcudnn.so.9").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert _probes._packages()["nvidia-cudnn-cu11"] == {"version": "9.1", "missing_files": 1}


def test_a_healthy_machine_has_no_findings(monkeypatch):
    monkeypatch.setattr("pycudnn.cli._doctor.gather", lambda: HEALTHY)
    finished = command("doctor")
    assert (finished.status, {line.split()[0] for line in finished.stdout.splitlines()[1:-1]}) == (0, {"ok"})
    assert "pycudnn.torch.explain(model" in finished.stdout.splitlines()[-1]
    assert "b ran and matches float64" in finished.stdout


@pytest.mark.parametrize(
    ("part", "change", "status", "detail", "remedy"),
    [
        ("packages", {"nvidia-cudnn-cu12": WHEEL}, "problem", "the same files", "install nvidia-cudnn-cu13==9.19.0"),
        ("packages", {"nvidia-cudnn-cu13": WHEEL | {"missing_files": 8}}, "problem", "lacks 8", "--force-reinstall"),
        ("packages", {"cuda-bindings": WHEEL | {"version": "14.0"}}, "problem", "newer than the driver", "[cu13]"),
        ("driver", {"cuda": [12, 8]}, "problem", "take CUDA 12", "[cu12]"),
        ("driver", {"cuda": [11, 4]}, "problem", "take CUDA 11", "Update the driver"),
        ("driver", {"gpus": [VOLTA]}, "problem", "take CUDA 12", "[pre-turing]"),
        ("torch", {"file": "/torch/lib/libcudnn.so.9"}, "warning", "the first to load", "Import torch first"),
        ("torch", {"cuda": [12, 8]}, "problem", "built for CUDA 12", "Reinstall torch"),
        ("torch", {"error": "cuDNN version incompatibility"}, "problem", "incompatibility", "Reinstall torch"),
        ("self_test", {"cudnn_files": [CUDNN, "/usr/lib/libcudnn_ops.so.9"]}, "problem", "folders", "LD_LIBRARY_PATH"),
        ("self_test", {"cudnn": {"error": "b: wrong: NaN"}}, "problem", "wrong: NaN", "report this"),
        ("replay", {"error": "it was not built"}, "warning", "it was not built", "C compiler"),
        ("kernel_cache", {"error": "/cache cannot be written"}, "warning", "/cache", "PYCUDNN_CACHE_DIR"),
    ],
)
def test_each_fault_comes_with_its_remedy(part, change, status, detail, remedy):
    checks = [check for check in diagnose(HEALTHY | {part: HEALTHY[part] | change}) if check.status != "ok"]
    assert {(check.status, detail in check.detail, remedy in check.remedy) for check in checks} == {
        (status, True, True)
    }


@pytest.mark.parametrize(("version", "problems"), [("9.10.2", 0), ("9.11.0", 1), ("9.19.0", 1)])
def test_a_card_before_turing_needs_a_cudnn_before_9_11(version, problems):
    facts = HEALTHY | {name: HEALTHY[name] | {"cuda": [12, 9]} for name in ("cudnn", "nvrtc", "torch")}
    facts |= {"driver": HEALTHY["driver"] | {"gpus": [VOLTA]}, "cudnn": facts["cudnn"] | {"version": version}}
    remedies = [check.remedy for check in diagnose(facts) if check.status != "ok"]
    assert ["[pre-turing]" in remedy for remedy in remedies] == [True] * problems
