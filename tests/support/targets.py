"""Gives a test the host or the GPU to run our kernels on.

The host's kernels load only under AddressSanitizer. So the body of a test that has the host runs in the process of the
`sanitized` fixture, and its other arguments must be values that can be pickled.
"""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any, NamedTuple

import pytest

from tests.support.host_device import HostDevice, host_device

_WORKER = pytest.StashKey()


class Target(NamedTuple):
    device: Any
    memory: Any

    @property
    def is_gpu(self):
        return not isinstance(self.device, HostDevice)


class InWorker(NamedTuple):
    """Stands for a fixture's value that a generator function makes in the sanitized process."""

    make: Callable


def _host():
    yield Target(host_device(), host_device())


@pytest.fixture
def host(sanitized, request):
    request.node.stash[_WORKER] = sanitized
    return InWorker(_host)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    """The test runs once on the host, and once on the GPU."""
    if request.param == "host":
        return request.getfixturevalue("host")
    return Target(request.getfixturevalue("gpu"), request.getfixturevalue("memory"))


def _call(test, arguments):
    with ExitStack() as stack:
        for name, value in arguments.items():
            if isinstance(value, InWorker):
                arguments[name] = stack.enter_context(contextmanager(value.make)())
        test(**arguments)


def pytest_pyfunc_call(pyfuncitem):
    if _WORKER not in pyfuncitem.stash:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in signature(pyfuncitem.obj).parameters}
    pyfuncitem.stash[_WORKER](_call, pyfuncitem.obj, arguments)
    return True
