"""Controls the background builds. By default a test has none, so that its first call already runs our kernels."""

from unittest import mock

from pycudnn._engine.builder import Builder

_ENQUEUE = Builder._enqueue


def without_a_builder():
    """Every build counts as done at once, so the call that needs it compiles."""

    def give_up(_, build):
        build.is_done = True
        return build

    return mock.patch.object(Builder, "_enqueue", give_up)


def with_the_builder():
    return mock.patch.object(Builder, "_enqueue", _ENQUEUE)
