"""Makes a `Call` from an operation and its arguments: it chooses the program, and adds the copies that this needs."""

import logging
from collections.abc import Container, Iterable, Mapping

from pycudnn._core.cache import Cache
from pycudnn._core.operands import Operands, Strided
from pycudnn._engine import tiering
from pycudnn._engine.calls.arguments import Arguments
from pycudnn._engine.calls.call import Call, DeferredCall, GpuCall, new_testbed
from pycudnn._engine.calls.host import HostCall
from pycudnn._engine.operation import Operation
from pycudnn._engine.search import may_read_in_place, verify_copies
from pycudnn._gpu.gpu import gpu
from pycudnn._gpu.launch.copying import through_workspace
from pycudnn._gpu.launch.in_place import reading_in_place
from pycudnn.errors import ArgumentError, NotSupportedError
from pycudnn.options import Options
from pycudnn.problem import LAYOUTS

# All functions share this cache. No two have the same keywords, so their keys never collide.
CALLS = Cache[Call](4096, "calls")


def bind(operation: Operation, arguments: Arguments, results: Operands, may_defer: bool = False) -> Call:
    """Returns the call. `results` are the outputs as the caller gets them, which may be computed in another layout.

    With `may_defer`, a `DeferredCall` is returned while our kernels are being compiled.
    """
    options, device, operands = arguments.options, arguments.device, operation.operands
    arguments.check(operands)
    if device is None:
        if options.algorithm is not None:
            raise NotSupportedError(f"algorithm={options.algorithm!r} does not apply to arrays in host memory")
        return HostCall(operation, arguments, results)

    faults = mismatches(operation, arguments, results)
    forms = {name: arguments.given.get(name) or results[name].strided for name in faults}
    # Only the kernels for packed operands are ever verified.
    slices = {} if options.verify else operation.slices(forms)
    _copied(faults, slices, options)  # What is sure to be refused is refused before the search.
    stream = arguments.kind.current_stream(device) if arguments.stream is None else arguments.stream
    target = gpu(device, stream)
    testbed = new_testbed(arguments.kind, options, target, stream)
    if arguments.is_warm and testbed.is_captured:
        choice, upgrade = tiering.choose_for_capture(operation, options, testbed), None
    else:
        ready, upgrade = tiering.choose_for_call(operation, slices, options, testbed, arguments.upgrade, may_defer)
        if ready is None:
            return DeferredCall(arguments, target, upgrade)
        choice = ready
    program, in_place = reading_in_place(choice.program, slices) if slices and not upgrade else (choice.program, ())

    def changes_of(names: Iterable[str]) -> dict[str, tuple[Strided, Strided]]:
        return {name: (forms[name], operands[name].strided) for name in names}

    if in_place and not may_read_in_place(program, choice.program, operation, changes_of(in_place), testbed):
        program, in_place = choice.program, ()
    copied = _copied(faults, in_place, options)
    if reasons := "; ".join(copied.values()):
        logging.getLogger("pycudnn").info("a copy is made: %s", reasons)
    complete = through_workspace(program, operands, changes_of(copied), target) if copied else program
    if copied and complete.verdict_keys:
        verify_copies(operands, changes_of(copied), testbed)
    call = GpuCall.of(operation, arguments, results, target, complete)
    call.choice, call.upgrade = choice, upgrade
    if reasons and options.copy == "warn":
        call.copy_warning = f"a copy is made: {reasons}"
    # Another algorithm would give other bits.
    if program.workspace_bytes and not options.deterministic:
        call.fallback_limit = program.workspace_bytes // 2
    return call


def _copied(faults: Mapping[str, str], in_place: Container[str], options: Options) -> dict[str, str]:
    copied = {name: fault for name, fault in faults.items() if name not in in_place}
    if copied and options.copy == "error":
        raise ArgumentError(f"copy='error', but a copy is needed: {'; '.join(copied.values())}")
    return copied


def mismatches(operation: Operation, arguments: Arguments, results: Operands) -> dict[str, str]:
    """Returns the arrays that do not lie in memory as the operation wants them, each with what is wrong."""
    found = {}
    for name, operand in operation.operands.items():
        if operand.in_place or not operand.access:
            continue
        form = arguments.given.get(name) or results[name].strided
        label = arguments.labels[name] if name in arguments.given else name
        if not form.is_packed(operand.channels_last):
            layout = LAYOUTS[operand.channels_last]
            found[name] = f"{label} has shape={form.shape} and strides={form.strides}, which is not packed {layout}"
        elif operand.aligned and form.alignment < operation.alignment:
            found[name] = f"{label} is aligned to {form.alignment} bytes, not {operation.alignment}"
    return found
