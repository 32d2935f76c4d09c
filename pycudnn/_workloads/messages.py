"""This module makes messages about a file short, safe to print, and exact about the place."""

from collections.abc import Iterator
from contextlib import contextmanager

from pycudnn.errors import ArgumentError, ArgumentTypeError

_LONGEST_MESSAGE = 300


def printable(text: str, limit: int = _LONGEST_MESSAGE) -> str:
    """Returns the text as one short line, with control characters escaped."""
    if len(text) > limit:
        text = f"{text[: limit * 2 // 3]}...{text[-(limit // 3) + 3 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextmanager
def at(place: str) -> Iterator[None]:
    """Puts the place in the file ahead of any error."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise ArgumentError(f"{place}: {error}") from None
