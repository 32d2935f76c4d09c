"""Copies for operands whose strides or alignment the algorithm does not take."""

import logging

from pycudnn._calls.binding import BIASES, Binding
from pycudnn._runtime.device import Device
from pycudnn._steps.elementwise import Strided, through_workspace
from pycudnn._steps.executable import Executable
from pycudnn._strides import is_packed
from pycudnn._task import MAX_ALIGNMENT
from pycudnn.errors import ArgumentError
from pycudnn.problem import LAYOUTS


def mismatches(binding: Binding) -> dict[str, str]:
    """The operands that do not lie in memory as the problem says, each with what is wrong."""
    problem, found = binding.problem, {}
    inputs, outputs = binding.operands
    for name, (shape, strides, _) in binding.memory_forms().items():
        if name in binding.unused:
            continue
        argument, channels_last = binding.arguments.get(name), (inputs | outputs)[name].channels_last
        label = argument.label if argument else name
        if not is_packed(shape, strides, channels_last):
            found[name] = (
                f"{label} has shape={shape} and strides={strides}, which is not packed {LAYOUTS[channels_last]}"
            )
        elif argument and name not in BIASES and argument.alignment < min(problem.alignment, MAX_ALIGNMENT):
            found[name] = (
                f"{label} is aligned to {argument.alignment} bytes, not {min(problem.alignment, MAX_ALIGNMENT)}"
            )
    return found


def announce_copies(binding: Binding, policy: str) -> str | None:
    """Applies `Options.copy`, and returns the warning that each call is to give."""
    if not (reasons := "; ".join(mismatches(binding).values())):
        return None
    if policy == "error":
        raise ArgumentError(f"copy='error', but a copy is needed: {reasons}")
    logging.getLogger("pycudnn").info("a copy is made: %s", reasons)
    return f"a copy is made: {reasons}" if policy == "warn" else None


def with_repacking(executable: Executable, binding: Binding, device: Device) -> Executable:
    inputs, outputs = binding.operands
    strided, mismatched = binding.memory_forms(), mismatches(binding)
    changes = {
        slot: (strided[name], Strided.of(tensor))
        for slot, (name, tensor) in enumerate((inputs | outputs).items())
        if name in mismatched
    }
    return through_workspace(executable, len(inputs), len(outputs), changes, binding.problem.accumulate, device)
