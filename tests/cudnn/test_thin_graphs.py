"""The graph API of the thin layer, with the real cuDNN planning for a described H100."""

import copy
import ctypes
import re
import threading
from unittest import mock

import pytest

import pycudnn
from pycudnn import cudnn
from pycudnn._gpu.device import described_h100
from pycudnn.cudnn import Convolution, Graph, Pointwise, Tensor, _engines, raw
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._library import library
from pycudnn.cudnn._operations.pointwise import MODES
from tests.support.graphs import fused_layer, tensor

X, W, Y = tensor((2, 8, 6, 6)), tensor((16, 8, 3, 3)), tensor((2, 16, 4, 4))
HIDDEN = tensor(Y.shape, virtual=True)


@pytest.fixture
def target():
    return described_h100().planning_target()


def precompiled(graph, target):
    return next(each for each in graph.engines(target) if "runtime_compilation" not in each.notes)


def test_size_one_strides_are_fixed_on_a_copy():
    strides = [7, 1, 3, 8]
    assert Tensor([1, 8, 1, 5], strides, "float32", channels_last=True).strides == (40, 1, 40, 8)
    assert strides == [7, 1, 3, 8]


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_filter"])
@pytest.mark.parametrize("groups", [1, 4])
def test_each_convolution_gets_the_engines_that_the_search_lists(target, direction, groups):
    problem = pycudnn.Problem(
        (4, 32, 9, 9), (64, 32 // groups, 3, 3), dtype="bfloat16", layout="channels_last", direction=direction,
        groups=groups, stride=2, padding=1,
    )  # fmt: skip
    x, w, y = (tensor(shape, "bfloat16") for shape in (problem.x_shape, problem.w_shape, problem.y_shape))
    operation = Convolution(direction, x, w, y, stride=2, padding=1)
    assert operation.result is {"forward": y, "backward_data": x, "backward_filter": w}[direction]
    engine = precompiled(Graph([operation]), target)
    name = f"graph:engine{engine.index}" + "".join(f",k{knob}={value}" for knob, value in engine.knobs.items())
    assert pycudnn.search(problem, pycudnn.Options(algorithm=name), device="described-h100")[0].name == name


@pytest.mark.parametrize("residual", [False, True])
def test_a_fused_layer_is_planned(target, residual):
    graph, named = fused_layer(residual=residual)
    assert graph.tensors == tuple(named.values())
    engine = precompiled(graph, target)
    assert "tensor_core" in engine.notes
    assert all(value in engine.knob_ranges[knob] for knob, value in engine.knobs.items() if knob in engine.knob_ranges)
    again = graph.engine(target, engine.index, engine.knobs)
    assert (again.index, again.knobs, again.notes) == (engine.index, engine.knobs, engine.notes)
    with cudnn.Plan(again) as plan:
        assert plan.workspace_bytes == cudnn.Plan(engine).workspace_bytes
        with pytest.raises(TypeError, match="one owner"):
            copy.copy(plan)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_engines_that_are_fetched_one_by_one_are_those_that_are_fetched_at_once(target, dtype):
    x, w = tensor((32, 64, 28, 28), dtype), tensor((64, 64, 3, 3), dtype)
    graph = Graph([Convolution("forward", x, w, tensor(x.shape, dtype), padding=1)])
    with mock.patch.multiple(_engines, _RESULTS_FETCHED=(None,), _KNOBS_FETCHED=(32,)):
        at_once = list(map(repr, graph.engines(target)))
    with mock.patch.object(_engines, "_KNOBS_FETCHED", (2, 32)):
        assert list(map(repr, graph.iter_engines(target))) == at_once
    ranked = list(map(repr, graph.iter_engines(target, fallbacks=False)))
    assert 4 < len(ranked) < len(at_once)
    assert ranked == at_once[: len(ranked)]


def test_a_parameter_reaches_cudnn(target):
    plain, clipped = ({each.index for each in fused_layer(**how)[0].engines(target)} for how in ({}, {"upper_clip": 6}))
    assert plain - clipped


@pytest.mark.parametrize("mode", MODES)
def test_cudnn_accepts_the_operands_of_every_mode(target, mode):
    operation = Pointwise(mode, [HIDDEN, tensor(Y.shape), tensor(Y.shape, "bool")][: len(MODES[mode][1]) - 1], Y)
    assert Graph([Convolution("forward", X, W, HIDDEN), operation])._described(target).descriptor._address


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tensor((2, 2), (2, 1), "float32"), "3 to 8 axes"),
        (lambda: Tensor((2, 2, 2), (4, -2, 1), "float32"), "strides[1]=-2"),
        (lambda: Tensor((2, 2, 2), (2**62, 2, 1), "float32"), "64-bit offsets"),
        (lambda: Tensor((2, 2, 2), (4, 2, 1), "float32", alignment=3), "alignment=3"),
        (lambda: Convolution("sideways", X, W, Y), "direction='sideways'"),
        (lambda: Convolution("forward", X, (16, 8, 3, 3), Y), "w=(16, 8, 3, 3) must be a cudnn.Tensor"),
        (lambda: Convolution("forward", X, W, Y, padding=1), "must be (2, 16, 6, 6)"),
        (lambda: Convolution("forward", X, tensor((16, 3, 3, 3)), Y), "groups"),
        (lambda: Convolution("forward", X, W, Tensor(Y.shape, (1, 1, 1, 1), "float16")), "overlaps itself"),
        (lambda: Pointwise("rectify", [X], Y), "mode='rectify'"),
        (lambda: Pointwise("add", [HIDDEN], Y), "a sequence of 2"),
        (lambda: Pointwise("add", [HIDDEN, X], Y), "do not broadcast"),
        (lambda: Pointwise("relu", [HIDDEN], Y, beta=1), "no parameter beta"),
        (lambda: Graph([]), "at least one"),
        (lambda: Graph(Convolution("forward", X, W, Y)), "must be a sequence"),
        (lambda: Graph([Convolution("forward", X, W, HIDDEN)]), "no operation reads it"),
        (lambda: Graph([Pointwise("relu", [HIDDEN], Y)]), "no operation before it writes"),
        (lambda: Graph([Pointwise("relu", [Y], Y)]), "use a new Tensor"),
        (lambda: fused_layer()[0].engines(0), "handle=0"),
        (lambda: cudnn.Plan(5), "engine=5"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises((pycudnn.ArgumentError, pycudnn.ArgumentTypeError), match=re.escape(message)):
        make()


def test_an_engine_that_does_not_exist_is_an_error_of_cudnns(target):
    with pytest.raises(cudnn.CudnnError):
        fused_layer()[0].engine(target, 10**6)
    with pytest.raises(pycudnn.ArgumentError, match="index="):
        fused_layer()[0].engine(target, 2**40)


def test_run_checks_its_arguments_and_gives_each_tensor_its_address(target):
    graph, named = fused_layer(residual=True)
    plan, executed = cudnn.Plan(precompiled(graph, target)), []
    plan.workspace_bytes, plan._target = 64, cudnn.Handle.__new__(cudnn.Handle)
    vars(plan._target).update(_as_parameter_=ctypes.c_void_p(1), _lock=threading.Lock())
    pointers = {each: 256 * number for number, each in enumerate(reversed(named.values()), 1)}
    good = {"pointers": pointers, "workspace": (4096, 64), "stream": 5}

    def record(pack, attribute, kind, *values):
        given[attribute] = values
        set_attribute(pack, attribute, kind, *values)

    def execute(*_):
        uids, addresses = (
            given[raw.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS],
            given[raw.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS],
        )
        executed.append(dict(zip(uids, addresses, strict=True)))

    # cuDNN does not let a variant pack be read back.
    given, set_attribute = {}, Descriptor.set
    functions = {"cudnnBackendExecute": execute, "cudnnSetStream": mock.Mock()}
    with mock.patch.multiple(library(), **functions), mock.patch.object(Descriptor, "set", record):
        for change, message in [
            ({"pointers": list(pointers.values())}, "must map each Tensor"),
            ({"pointers": pointers | {X: 256}}, "virtual or not in the graph"),
            ({"pointers": dict(list(pointers.items())[1:])}, "pointers lacks"),
            ({"pointers": pointers | {named["x"]: 0}}, "an address in pointers=0"),
            ({"pointers": pointers | {named["x"]: 264}}, "not aligned"),
            ({"workspace": (4096, 8)}, "64 bytes"),
            ({"stream": "default"}, "stream='default'"),
        ]:
            with pytest.raises(pycudnn.Error, match=re.escape(message)):
                plan.run(**(good | change))
        plan.run(**good)
        plan.close()
        with pytest.raises(pycudnn.ArgumentError, match="closed"):
            plan.run(**good)
    functions["cudnnSetStream"].assert_called_once_with(plan._target, 5)
    assert executed == [dict(enumerate(map(pointers.get, graph.tensors), 1))]
