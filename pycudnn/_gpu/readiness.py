"""Runs code that may use what is in the caches, but must not wait for a kernel to be compiled or ranked."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

Result = TypeVar("Result")

_may_compile = ContextVar("may_compile", default=True)


class NotReady(Exception):
    """The disk cache lacks something that takes long to make. It is no `Error`, so no search catches it."""

    def __init__(self, key: str) -> None:
        self.key = key


def without_compiling(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a function, which raises `NotReady` where it would have to compile."""
    return _call(False, function, arguments)


def with_compiling(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a function that may compile, even within `without_compiling`."""
    return _call(True, function, arguments)


def check_may_compile(key: str) -> None:
    """Raises `NotReady` within `without_compiling`. `key` is that of the entry which the disk cache lacks."""
    if not _may_compile.get():
        raise NotReady(key)


def _call(may_compile: bool, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    # Ctrl-C could interrupt the end of a `with` statement, but `Context.run` always restores the context.
    context = copy_context()
    context.run(_may_compile.set, may_compile)
    return context.run(function, *arguments)
