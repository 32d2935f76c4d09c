"""Makes the host a device: the real launch code runs the real .cu files, compiled by g++ with the shim."""

import ctypes
import os
import subprocess
import tempfile
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import pycudnn
from pycudnn._engine import tiering
from pycudnn._gpu import disk_cache, gpu, native
from pycudnn._gpu.device import Device, Kernel, described_h100
from pycudnn._gpu.handles import Handles
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.readiness import check_may_compile
from pycudnn._gpu.source import KERNELS
from tests.support.building import without_a_builder

SHIM = Path(__file__).parent / "shim"
INCLUDES = [f"-I{folder}" for folder in (SHIM, *KERNELS.iterdir())]
SANITIZE = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
# The process has the other libraries loaded, and reading them is most of the linker's work.
LINK = ["-nodefaultlibs", "-lubsan", "-lgcc"]

_compiled = set()


class HostKernel(Kernel):
    def __init__(self, source):
        text = f"{source.text}#define ENTRY {source.name}\n#include <launch.h>\n"
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "kernel.so")
            flags = ["-std=c++17", "-Og", "-fno-strict-aliasing", "-shared", "-fPIC", "-fvisibility-inlines-hidden"]
            command = ["g++", *flags, *SANITIZE, *INCLUDES, "-xc++", "-", *LINK, "-o", target]
            # Under this process's sanitizer, g++ would take twice as long.
            subprocess.run(command, input=text.encode(), check=True, env=os.environ | {"LD_PRELOAD": ""})
            library = ctypes.CDLL(str(target))
        super().__init__(source.name, 64, 0, launcher=ctypes.cast(library.launch, ctypes.c_void_p).value)
        self.argument_bytes = ctypes.c_size_t.in_dll(library, "argument_bytes").value


class HostDevice(Device):
    """It works only in a process with AddressSanitizer loaded; see the `sanitized` fixture."""

    # So few blocks fit that even small problems make each one walk several items.
    limits = replace(described_h100().limits, multiprocessors=2, blocks_per_multiprocessor=2)
    # AddressSanitizer guards the ends of every allocation.
    guard_bytes = 0
    index = verifying_stream = 0

    def is_current_for(self, stream):
        return True

    def hold(self, stream, held):
        """Every launch has run by the time that it returns."""

    def is_capturing(self, stream):
        return False

    @property
    def memory(self):
        return self

    def allocate(self, nbytes, stream):
        address, memory = self.upload(np.full(nbytes, 0xFF, np.uint8))
        return SimpleNamespace(ptr=address, memory=memory)

    def _load(self, source):
        # As on a GPU, a depthwise kernel is not ready until it has been compiled for this cache folder.
        if source.name.startswith("depthwise") and (key := (disk_cache.folder(), source)) not in _compiled:
            check_may_compile(repr(key))
            _compiled.add(key)
        return HostKernel(source)

    @cached_property
    def handles(self):
        return Handles()

    def check_fields(self, program):
        for routine, arguments in (*program.launches, *program.plain_launches):
            if isinstance(routine, KernelCall):
                assert 8 * (len(arguments) + len(routine.words()[1])) == routine.kernel.argument_bytes, routine

    def planning_target(self):
        raise pycudnn.NotSupportedError("the graph API does not run on the host")

    def fill(self, address, byte, nbytes, stream):
        ctypes.memset(address, byte, nbytes)

    def read(self, address, nbytes, stream):
        return np.frombuffer(ctypes.string_at(address, nbytes), np.uint8)

    def write(self, address, data, stream):
        ctypes.memmove(address, data.tobytes(), data.nbytes)

    def upload(self, data):
        memory = np.array(data)
        return memory.ctypes.data, memory

    def download(self, memory):
        return memory


@cache
def host_device():
    """From now on it is also GPU 0, so that the public functions reach it through `pycudnn.View`.

    The C replay is the one that was built with the sanitizers.
    """
    native.FILE = Path(os.environ["PYCUDNN_TEST_REPLAY"])
    native.require()
    # g++ is so slow that every shape would seem to keep coming.
    tiering._PERIOD_NS = 10**14
    without_a_builder().start()
    return gpu._gpus.setdefault(0, HostDevice())
