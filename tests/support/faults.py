"""Candidates that are wrong on purpose, each in one way, ahead of a right one."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import pycudnn
from pycudnn._conv import families
from pycudnn._conv.families.depthwise import general
from pycudnn._core.operands import Operand
from pycudnn._engine.candidate import Candidate
from pycudnn._engine.family import Family
from pycudnn._gpu.launch.elementwise import epilogue, scaled_zero
from pycudnn._gpu.launch.program import WORKSPACE, Program, Slot

PROBLEM = pycudnn.Problem((3, 4, 40, 50), (4, 1, 3, 3), dtype="float32", padding=1, groups=4, accumulate=True)
REPORTS = {
    "depthwise:idle": "left unwritten",
    "depthwise:last_corner": "checked elements of y are wrong",
    "depthwise:past_the_end": "wrote outside y",
    "depthwise:past_the_workspace": "wrote outside its workspace",
    "depthwise:changes_input": "changed an input",
    "depthwise:ignores_beta": "checked elements of y are wrong",
    "depthwise:unrepeatable": "different bits",
}


_COUNTERS = []


def _faulty(task, device):
    right, end = general.build(task, device) + Program((), 64), task.y.nbytes
    cell = Operand("cell", (1,), "float32")

    def zeroing(slot):
        return right + scaled_zero(cell, device).bound(cell=slot, beta=0.0)

    # Every run grows a number, and adds a trace of it to y.
    _COUNTERS.append(counter := device.memory.allocate(4, 0))
    device.write(counter.ptr, np.ones(1, np.float32), 0)
    growing = scaled_zero(cell, device).bound(cell=counter.ptr, beta=1.5)
    adding = epilogue(cell, 4, device, "counter").bound(cell="y", counter=counter.ptr, alpha=2.0**-22, beta=1.0)
    programs = {
        "idle": Program(),
        "last_corner": zeroing(Slot("y", end - 4)),
        "past_the_end": zeroing(Slot("y", end)),
        "past_the_workspace": zeroing(WORKSPACE._replace(offset=64)),
        "changes_input": right + scaled_zero(cell, device).bound(cell=Slot("x", 400), beta=1.0 + 2.0**-20),
        "ignores_beta": right.bound(beta=0.0),
        "unrepeatable": right + growing + adding,
        "right": right,
    }
    return [Candidate(f"depthwise:{name}", lambda program=program: program) for name, program in programs.items()]


@contextmanager
def faulty_candidates():
    pycudnn.clear_caches()
    with mock.patch.object(families, "ORDER", [Family("depthwise", _faulty, version=1)]):
        yield
    pycudnn.clear_caches()


def check_faults_are_caught(search):
    options = pycudnn.Options(verify=True, search=search)
    with faulty_candidates():
        best, *others = pycudnn.search(PROBLEM, options, device=0)
        assert pycudnn.Plan(PROBLEM, options, device=0).algorithm == "depthwise:right"
        assert pycudnn.Plan(PROBLEM, device=0).algorithm == "depthwise:idle"
    assert (best.name, best.status) == ("depthwise:right", "ok")
    assert {result.name: (result.status, result.time_us) for result in others} == dict.fromkeys(
        REPORTS, ("wrong", None)
    )
    assert [result for result in others if REPORTS[result.name] not in result.reason] == []
