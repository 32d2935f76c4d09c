"""CPU tensors pass for those of a GPU, which the host plays."""

from contextlib import contextmanager
from unittest import mock

import pycudnn.torch
from pycudnn._arrays import torch_kind
from pycudnn.torch._conv import kernels
from tests.support.frontend import serving
from tests.support.host_device import host_device


@contextmanager
def on_the_host_device():
    """Yields a mock that counts the calls which reach Python."""
    host_device()
    describe, empty = torch_kind.TorchKind.describe, torch_kind._empty
    pycudnn.clear_caches()
    with (
        serving("cpu"),
        mock.patch.object(torch_kind.TorchKind, "describe", lambda *given: describe(*given)._replace(device=0)),
        mock.patch.object(torch_kind.TorchKind, "current_stream", return_value=0),
        mock.patch.object(torch_kind.TorchKind, "stream_reader", return_value=lambda: 0),
        mock.patch.object(torch_kind, "_empty", lambda *given: empty(*given[:3], None, None)),
        mock.patch.object(kernels, "_run", wraps=kernels._run) as in_python,
    ):
        yield in_python
    pycudnn.clear_caches()
