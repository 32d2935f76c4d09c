"""cudnn-frontend's graphs, in the two versions of its JSON."""

import json
from dataclasses import replace

import pytest

import pycudnn
from pycudnn._core.strides import packed_strides
from pycudnn._workloads import reading, source
from pycudnn._workloads.tensors import FLIPPED, FUSED, HALF_SUMS
from tests.workloads import counts, read, refusal, sample

GEOMETRY = {"stride": (2, 1), "padding": ((0, 1), (2, 2)), "dilation": (1, 2)}
LAYER = pycudnn.Problem((2, 12, 9, 11), (8, 6, 3, 2), dtype="float16", groups=2, layout="channels_last", **GEOMETRY)
NODES = {
    "forward": ("CONV_FPROP", {"X": "x", "W": "w"}, {"Y": "y"}),
    "backward_data": ("CONV_DGRAD", {"DY": "y", "W": "w"}, {"DX": "x"}),
    "backward_filter": ("CONV_WGRAD", {"DY": "y", "X": "x"}, {"DW": "w"}),
}


def graph(problem=LAYER, node=(), **changes):
    tag, inputs, outputs = NODES[problem.direction]
    before, after = zip(*problem.padding, strict=True)
    geometry = {"stride": problem.stride, "dilation": problem.dilation, "pre_padding": before, "post_padding": after}
    tensors = {
        name: {"data_type": "HALF", "dim": shape, "stride": packed_strides(shape, problem.layout == "channels_last")}
        | changes.get(name, {})
        for name, shape in (("x", problem.x_shape), ("w", problem.w_shape), ("y", problem.y_shape))
    }
    return {
        "context": {"compute_data_type": "FLOAT", "io_data_type": "HALF"},
        "json_version": "1.0",
        "nodes": [{"inputs": inputs, "outputs": outputs, **geometry, "tag": tag, **dict(node)}],
        "tensors": tensors,
    }


def as_version_2(old):
    uids = {name: uid for uid, name in enumerate(old["tensors"], 1)}
    nodes = [
        node | {side: {port: uids[name] for port, name in node[side].items()} for side in ("inputs", "outputs")}
        for node in old["nodes"]
    ]
    tensors = [tensor | {"uid": uids[name]} for name, tensor in old["tensors"].items()]
    return old | {"json_version": "2.0", "nodes": nodes, "tensors": tensors}


def test_the_graph_in_an_error_of_onnx_runtime():
    workload = read(sample("frontend_graph.txt"))
    expected = pycudnn.Problem((2, 12, 40, 40), (20, 12, 3, 3), dtype="float32", stride=2, padding=[(0, 1)] * 2)
    assert (workload.kind, counts(workload), workload.warnings) == ("cudnn-frontend graph", {expected: 1}, ())


@pytest.mark.parametrize("version", [dict, as_version_2])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("direction", NODES)
def test_each_pass_in_each_version(direction, layout, version):
    problem = replace(LAYER, direction=direction, layout=layout)
    workload = read(json.dumps(version(graph(problem))))
    assert (counts(workload), workload.warnings) == ({problem: 1}, ())


ONE_LINE, INDENTED = json.dumps(graph()), json.dumps(graph(), indent=4)
PRINTED = {
    "indented": f"[cudnn_frontend] INFO: {INDENTED}\ndone\n",
    "prefixed": "".join(f"12:00:01 [rank0]: {line}\n" for line in f"failed: {INDENTED}".split("\n")),
    "quoted": json.dumps({"message": f"failed:\n{INDENTED}"}),
    "wrapped": "\n".join(ONE_LINE[start : start + 80] for start in range(0, len(ONE_LINE), 80)),
    "repeated": f"{ONE_LINE} again: {ONE_LINE}\n",
    "listed": f"[{ONE_LINE}]",
    "other order": json.dumps(dict(reversed(graph().items()))),
    "a tensor named context": json.dumps(graph()).replace('"x"', '"context"'),
    "not validated": json.dumps(graph(x={"data_type": None}, y={"data_type": None, "dim": [], "stride": []})),
}


@pytest.mark.parametrize("name", PRINTED)
def test_the_way_a_graph_is_printed_changes_nothing(name):
    workload = read(PRINTED[name])
    assert (counts(workload), workload.warnings) == ({LAYER: 1}, ())


def test_a_graph_may_span_two_blocks(monkeypatch):
    monkeypatch.setattr(reading, "_HEAD", 50)
    monkeypatch.setattr(source, "_READ_BYTES", 1000)
    for lines in range(0, 1000, 99):
        assert counts(read("\n" * lines + "failed: " + INDENTED)) == {LAYER: 1}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("virtual", ["x", "y", "xy"])
def test_a_fused_convolution_has_the_type_and_layout_of_its_stored_tensors(virtual, layout):
    problem = replace(LAYER, layout=layout)
    tensors = graph()["tensors"]
    fused = graph(problem, **{name: tensors[name] | {"is_virtual": True, "data_type": "FLOAT"} for name in virtual})
    fused["nodes"].append({"inputs": {"IN_0": "y"}, "mode": "RELU_FWD", "tag": "POINTWISE"})
    workload = read(json.dumps(fused))
    assert (counts(workload), workload.warnings) == ({problem: 1}, (f"line 1: {FUSED}",))


def test_alignment_a_flipped_filter_and_narrow_sums():
    node = {"math_mode": "CONVOLUTION", "compute_data_type": "HALF"}
    workload = read(json.dumps(graph(node=node, x={"alignment": 4})))
    assert counts(workload) == {replace(LAYER, alignment=4): 1}
    assert workload.warnings == (f"line 1: {FLIPPED}", f"line 1: {HALF_SUMS}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE_LINE[:-9], "the JSON is cut off"),
        (ONE_LINE[150:], "its beginning is missing"),
        (ONE_LINE.replace("HALF", "INT8"), "dtype='INT8'"),
        (ONE_LINE.replace("pre_padding", "other"), "lacks 'pre_padding'"),
        (ONE_LINE.replace('"W": "w"', '"W": "x"'), "the same name"),
        (json.dumps(graph(y={"dim": [2, 8, 1, 1]})), "its output is (2, 8, 1, 1)"),
        (json.dumps(graph(w={"reordering_type": "F16x16"})), "reordering_type F16x16"),
    ],
    ids=lambda value: value[:20],
)
def test_a_graph_that_cannot_be_counted_is_refused_with_its_cause(text, cause):
    assert cause in refusal(text)
