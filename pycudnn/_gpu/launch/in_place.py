"""Changes a program so that it reads slices in place, which spares repacking them."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from pycudnn._core.slices import Slice
from pycudnn._gpu.launch.program import Launch, Program, Slot
from pycudnn.errors import Error


def reading_in_place(program: Program, slices: Mapping[str, Slice]) -> tuple[Program, set[str]]:
    """Returns the program, which gives the same bits, and the slots that it now takes as slices. It may compile."""
    names = set(slices)
    for launch in (*program.launches, *program.plain_launches):
        if launch.routine.for_slices is None:
            names -= set(_slots(launch))

    def adapted(launch: Launch) -> Launch:
        given = [slices[name] if name in names else None for name in _slots(launch)]
        adapt = launch.routine.for_slices
        return launch._replace(routine=adapt(given)) if adapt and any(given) else launch

    try:
        fast_path = program.fast_path and tuple(map(adapted, program.fast_path))
        return replace(program, launches=tuple(map(adapted, program.launches)), fast_path=fast_path), names
    except Error as error:
        logging.getLogger("pycudnn").debug("%s cannot be read in place: %s", " and ".join(sorted(names)), error)
        return program, set()


def _slots(launch: Launch) -> list[str]:
    """Returns the name of each argument's slot, which is empty for a constant."""
    return [argument.name if isinstance(argument, Slot) else "" for argument in launch.arguments]
