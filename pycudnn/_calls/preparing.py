"""From a binding to a `Call`: chooses the algorithms, and adds the copies that they need."""

from collections.abc import Callable
from functools import partial

from pycudnn import _search
from pycudnn._cache import Cache
from pycudnn._calls import host
from pycudnn._calls.binding import Binding, common_device
from pycudnn._calls.call import Call, GpuCall, bench_for
from pycudnn._calls.dispatch import Site, require_outputs_for_beta
from pycudnn._calls.repacking import announce_copies, with_repacking
from pycudnn._runtime.device import Device
from pycudnn._runtime.gpu import gpu
from pycudnn._steps.executable import Executable
from pycudnn.errors import NotSupportedError
from pycudnn.problem import Problem

# Of every function. Their requests differ, so their keys do.
CALLS = Cache[Call](4096, "calls")

Choose = Callable[[Problem], Executable]


def prepare(
    binding: Binding,
    site: Site,
    evaluate: host.Evaluate | None = None,
    assemble: Callable[[Choose, Device], Executable] | None = None,
) -> Call:
    """A call of several passes brings how they combine: `evaluate` on the host, and `assemble` on a GPU."""
    options, device = site.options, common_device(site.arguments)
    require_outputs_for_beta(tuple(binding.results), site)
    if device is None:
        if options.algorithm is not None:
            raise NotSupportedError(f"algorithm={options.algorithm!r} does not apply to arrays in host memory")
        return host.HostCall(binding, site.names, site.kind, evaluate or partial(host.evaluate, binding.problem))

    warning = announce_copies(binding, options.copy)
    target = gpu(device)
    stream = site.kind.current_stream(device) if site.stream is None else site.stream
    bench = bench_for(site.kind, options, target, stream)

    def choose(problem: Problem) -> Executable:
        return _search.choose(problem, options, target, bench).executable

    executable = assemble(choose, target) if assemble else choose(binding.problem)
    call = GpuCall(binding, site.names, site.kind, target, with_repacking(executable, binding, target), warning)
    # Another algorithm would give other bits.
    call.yielding_workspace_bytes = 0 if options.deterministic else executable.workspace_bytes
    return call
