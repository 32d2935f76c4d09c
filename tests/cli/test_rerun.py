"""Record, search, rerun: the store that a recording fills serves every call of the job. The real cuDNN plans."""

import json
from dataclasses import replace

import pytest

import pycudnn
from pycudnn import Options, Problem
from pycudnn.problem import PASSES, arguments_of
from tests.support.command import command
from tests.support.simulated_gpu import simulated_gpu

LAST = {"dtype": "bfloat16", "layout": "channels_last"}
# As a log shows a layer, and as the job has it.
LAYERS = {
    "pointwise": (Problem((2, 8, 6, 6), (16, 8, 1, 1), **LAST), {"bias": True}),
    "transposed": (
        Problem((2, 4, 12, 12), (8, 4, 4, 4), stride=2, padding=1, **LAST),
        {"x_shape": (2, 8, 6, 6), "transposed": True, "bias": True, "w_layout": "contiguous"},
    ),
    "float32": (Problem((2, 8, 6, 6), (4, 8, 3, 3), dtype="float32"), {"bias": True}),
    "depthwise with one axis": (
        Problem((2, 8, 1, 40), (8, 1, 1, 3), dtype="bfloat16", groups=8),
        {"x_shape": (2, 8, 40), "w_shape": (8, 1, 3), "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0},
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_every_choice_of_the_job_comes_from_the_store(layer, tmp_path, caplog, monkeypatch):
    logged, differences = LAYERS[layer]
    monkeypatch.setattr("pycudnn._conv.families.depthwise.choice._TILES_RANKED", 1)  # Each takes a second to compile.
    (file := tmp_path / "job.json").write_text(
        json.dumps([arguments_of(replace(logged, direction=each)) for each in PASSES])
    )
    asked, options = replace(logged, **differences), Options(store=tmp_path / "tuning", allow_tf32=True)
    with simulated_gpu():
        assert command("search", file, "--device", 0, "--store", options.store).status == 0
        pycudnn.clear_caches()
        caplog.set_level("INFO", "pycudnn")
        for problem in (asked, replace(asked, direction="backward", bias=False, need=(True, True, asked.bias))):
            pycudnn.Plan(problem, options, device=0)
    counts = [message.rpartition("; ")[2] for message in caplog.messages if "the only candidate" not in message]
    assert counts == [
        f"{number} of {number} choices so far came from the store" for number in range(1, len(counts) + 1)
    ]
    assert len(counts) >= 2
