"""Trimmed recordings of one training step on an H200, their net, small samples, and a way to read text as a file."""

import gzip
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import pycudnn
from pycudnn import _workloads
from pycudnn.problem import PASSES

FOLDER = Path(__file__).parent
GRAPH_LOG, FIXED_LOG, TRACE = RECORDINGS = ("cudnn_graph_api.log", "cudnn_fixed_api.log", "torch_trace.json")
# The layer of most samples.
L = pycudnn.Problem((4, 24, 20, 20), (48, 24, 3, 3), dtype="float32", padding=1)


def recording(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes()).decode()


def sample(name):
    return (FOLDER / "samples" / name).read_text(encoding="utf-8")


def net_passes(*, as_cudnn_sees_them):
    """cuDNN is given no bias, and the transposed layer as the ordinary one that it mirrors."""
    common = {"dtype": "float16", "layout": "channels_last", "bias": not as_cudnn_sees_them}
    last = pycudnn.Problem((4, 32, 16, 16), (32, 8, 4, 4), stride=2, padding=1, transposed=True, **common)
    layers = [
        pycudnn.Problem((4, 3, 32, 32), (16, 3, 3, 3), stride=2, padding=1, **common),
        pycudnn.Problem((4, 16, 16, 16), (16, 1, 5, 5), padding=2, groups=16, **common),
        pycudnn.Problem((4, 16, 16, 16), (32, 4, 3, 3), padding=2, dilation=2, groups=4, **common),
        replace(last, x_shape=last.y_shape, transposed=False) if as_cudnn_sees_them else last,
    ]
    passes = {replace(layer, direction=direction) for layer in layers for direction in PASSES}
    return passes - {replace(layers[0], direction="backward_data")}


def counts(workload):
    return {item.problem: item.count for item in workload.items}


def read(content, **options):
    """Reads text or bytes from a file whose name tells nothing."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return _workloads.read(str(path), **options)


def refusal(content, **options):
    with pytest.raises(pycudnn.ArgumentError) as caught:
        read(content, **options)
    return str(caught.value)
