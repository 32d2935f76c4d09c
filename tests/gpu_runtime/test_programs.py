"""Programs as values, and the two replays making the same library calls from them."""

import ctypes
import struct
from ctypes import c_int, c_void_p
from types import SimpleNamespace
from unittest import mock

import pytest

import pycudnn
from pycudnn._conv.operation import Convolution
from pycudnn._engine.search import choose
from pycudnn._gpu import native
from pycudnn._gpu.device import described_h100
from pycudnn._gpu.launch import replay, routines
from pycudnn._gpu.launch.program import ALPHA, BETA, WORKSPACE, Program, Slot
from pycudnn._gpu.launch.replay import Replay
from tests.support.host_device import host_device


def arguments(launches):
    return [[str(argument) for argument in launch.arguments] for launch in launches]


def test_names_are_replaced_at_once_and_offsets_add_up():
    program = Program.of("f", "x", Slot("y", 8), ALPHA, 0).bound(x="y", y=Slot("x", 16), alpha=2.0)
    assert arguments(program.launches) == [["y", "x+24", "2.0", "0"]]


def test_steps_share_the_workspace_and_temporaries_lie_behind_it():
    first, second = Program.of("f", WORKSPACE, "a", workspace_bytes=300), Program.of("g", "a", "b", workspace_bytes=9)
    program = (first + second).allocating(a=10, b=5)
    assert arguments(program.launches) == [["workspace", "workspace+512"], ["workspace+512", "workspace+768"]]
    assert program.workspace_bytes == 773


def test_a_fast_path_survives_joining_and_renaming_but_not_other_scales():
    program = (Program.of("f", "y") + Program.of("scale", "y", ALPHA, BETA)).with_fast_path(Program.of("f", "y"))
    assert arguments((program.bound(y="z") + Program.of("g", "z")).plain_launches) == [["z"], ["z"]]
    assert arguments(program.bound(beta=1.0).plain_launches) == [["y"], ["y", "alpha", "1.0"]]


def test_a_program_prints_its_launches():
    problem = pycudnn.Problem((8, 16, 9, 9), (16, 16, 3, 3), dtype="float32", accumulate=True)
    lines = str(choose(Convolution(problem), pycudnn.Options(), described_h100(), None).program).splitlines()
    assert [line.partition("<")[0].partition(":")[0] for line in lines] == [
        "workspace",
        "cudnnBackendExecute",
        "epilogue",
        "or, in a plain call",
        "cudnnBackendExecute",
    ]
    assert lines[-1].endswith("(x, w, y, workspace)")


class MadeUpLibrary:
    """C functions that note their arguments. `layout` has a letter for each: a word, an int, or what it points to."""

    def __init__(self, failing):
        self.calls, self._failing, self._alive = [], failing, []

    def function(self, name, layout):
        def called(*values):
            if name == "create":
                c_void_p.from_address(values[1]).value = 77
            self.calls.append((name, *map(self._read, layout, values, [values] * len(values))))
            return 3000 * (name == self._failing)

        parameters = (c_int if letter == "i" else c_void_p for letter in layout)
        self._alive.append(ctypes.CFUNCTYPE(c_int, *parameters)(called))
        return ctypes.cast(self._alive[-1], c_void_p).value

    @staticmethod
    def _read(letter, value, values):
        if letter == "*":  # As many words as the argument before says.
            return struct.unpack(f"{values[-2]}Q", ctypes.string_at(value, 8 * values[-2]))
        if letter in "fdQ":
            return struct.unpack(letter, ctypes.string_at(value, struct.calcsize(letter)))[0]
        return None if letter == "_" else value or 0


def _library_program(made_up):
    def routine(kind, *words):
        failure = lambda status: pycudnn.CudaError(f"{kind.__name__} returned {status}")  # noqa: E731
        fields = {"kind": kind.kind, "uses_cudnn": kind.uses_cudnn, "call": kind.call}
        return SimpleNamespace(**fields, words=lambda: (words, ()), failure=failure)

    layouts = {"create": "i_", "set": "wiiw*", "finalize": "w", "execute": "www", "destroy": "w"}
    graph = routine(routines.GraphCall, *(made_up.function(*each) for each in layouts.items()), 11, 4)
    fixed = [
        routine(
            routines.FixedFunctionCall, made_up.function("fixed", f"w{s}wwwwwiww{s}ww"), 21, 22, 23, 24, 5, 64, wide
        )
        for wide, s in enumerate("fd")
    ]
    functions = made_up.function("matmul", "wwfwwwwfwwwwwwww"), made_up.function("set bias", "wiQw")
    matmuls = [routine(routines.MatmulCall, *functions, 31, 32, 33, 34, 35, 36, nbytes) for nbytes in (0, 512)]
    return Program.joined(
        [
            Program.of(graph, "x", Slot("w", 32), "b", "y", WORKSPACE),
            *(Program.of(each, "x", "w", "y", WORKSPACE, ALPHA, BETA) for each in fixed),
            Program.of(matmuls[0], "w", "x", "y", 0, Slot("b", 64), WORKSPACE),
            Program.of(matmuls[1], "w", "x", "y", "b", 0, WORKSPACE),
        ]
    )


def _calls_made(in_c, failing):
    device, made_up = host_device(), MadeUpLibrary(failing)
    set_stream = made_up.function("set stream", "ww")
    with (
        mock.patch.object(native, "library", return_value=native.library() if in_c else None),
        mock.patch.object(replay, "library", return_value=SimpleNamespace(address=lambda name: set_stream)),
        mock.patch.dict(replay._queues, clear=True),
    ):
        run = Replay(_library_program(made_up), ("x", "w", "b", "y"), device, False)
    try:
        run((1 << 40, 2 << 40, 3 << 40, 4 << 40), (5 << 40) + 16, 99, 0.1, -2.0, False)
    except pycudnn.CudaError as error:
        made_up.calls.append(str(error))
    first, *others = made_up.calls
    assert first == ("set stream", run.cudnn, 99)
    # C spares a handle the stream that it already has.
    return [call for call in others if call != first]


def test_both_replays_make_the_same_library_calls(sanitized):
    calls = sanitized(_calls_made, True, None)
    assert calls == sanitized(_calls_made, False, None)
    x, w, bias, y, workspace = (*(index << 40 for index in range(1, 5)), (5 << 40) + 16)
    assert [call[-1] for call in calls if call[0] == "set"] == [(1, 2, 3, 4), (x, w + 32, bias, y), (workspace,)]
    assert [call[2] for call in calls if call[0] == "fixed"] == [pytest.approx(0.1, rel=1e-7), 0.1]
    assert calls[-3:] == [
        ("matmul", 31, 32, 1.0, w, 33, x, 34, 1.0, bias + 64, 35, y, 35, 36, 0, 0, 99),
        ("set bias", 32, 8, bias, 8),
        ("matmul", 31, 32, 1.0, w, 33, x, 34, 0.0, y, 35, y, 35, 36, workspace + 240, 512, 99),
    ]


@pytest.mark.parametrize(
    ("failing", "last", "routine"),
    [("set", "destroy", "GraphCall"), ("execute", "destroy", "GraphCall"), ("set bias", "set bias", "MatmulCall")],
)
def test_both_replays_stop_at_a_failure_and_leak_nothing(sanitized, failing, last, routine):
    calls = sanitized(_calls_made, True, failing)
    assert calls == sanitized(_calls_made, False, failing)
    assert (calls[-2][0], calls[-1]) == (last, f"{routine} returned 3000")
