"""Makes XLA's CPU client call the real handler, which runs our kernels on the host device. It needs the sanitizer."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import jax

from pycudnn._gpu import native
from pycudnn.jax import _handler, _lowering, _primitive
from tests.support.host_driver import host_driver


@cache
def serve_the_cpu():
    jax.config.update("jax_platforms", "cpu")
    host_driver()
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_name("xla_stream.c"), Path(folder, "xla_stream.so")
        includes = [f"-I{jax.ffi.include_dir()}", f"-I{Path(native.__file__).parent}"]
        subprocess.run(["gcc", "-std=c11", "-shared", "-fPIC", *includes, source, "-o", target], check=True)
        library = ctypes.CDLL(str(target))
    handler = ctypes.cast(native.require().pycudnn_xla_handler, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(library, "handler").value = handler.value
    jax.ffi.register_ffi_target(_handler.TARGET, jax.ffi.pycapsule(library.with_a_stream), platform="cpu")
    _primitive.use_kernels_on("cpu")
    _lowering._devices = lambda: [0]
