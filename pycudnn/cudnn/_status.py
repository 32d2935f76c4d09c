"""Turns cuDNN's status codes into exceptions."""

from typing import Any

from pycudnn.errors import ArgumentError, Error, NotSupportedError, OutOfMemoryError


class CudnnError(Error):
    """A cuDNN call failed.

    Depending on the status it is also an `ArgumentError`, `NotSupportedError` or `OutOfMemoryError`.

    Attributes:
        call: the C function.
        status: its result, in the numbering of the loaded cuDNN.
        status_name: such as "CUDNN_STATUS_BAD_PARAM".
        reason: cuDNN's own explanation; empty before cuDNN 9 and for some failures.
    """

    def __init__(self, call: str, status: int, status_name: str, reason: str) -> None:
        super().__init__(f"{call} returned {status_name} ({status})" + (f": {reason}" if reason else ""))
        self.call = call
        self.status = status
        self.status_name = status_name
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.call, self.status, self.status_name, self.reason)


class CudnnArgumentError(CudnnError, ArgumentError):
    pass


class CudnnNotSupportedError(CudnnError, NotSupportedError):
    pass


class CudnnMemoryError(CudnnError, OutOfMemoryError):
    pass


def error_class(status: int) -> type[CudnnError]:
    """Returns a status's exception. cuDNN 9 numbers its categories in thousands, and earlier versions below 15."""
    if status == 3 or status // 1000 == 2:
        return CudnnArgumentError
    if status in (6, 9, 11) or status // 1000 == 3:
        return CudnnNotSupportedError
    if status in (2, 4003, 4004):
        return CudnnMemoryError
    return CudnnError
