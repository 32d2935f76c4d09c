"""Every exception that pycudnn raises derives from `Error`."""

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CaptureError",
    "CopyWarning",
    "CudaError",
    "Error",
    "NotSupportedError",
    "OutOfMemoryError",
    "StoreError",
    "StoreWarning",
    "UnavailableError",
]


class Error(Exception):
    """All of pycudnn's exceptions derive from this one."""


class ArgumentError(Error, ValueError):
    """An argument has a bad value. Nothing was written."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a bad type or dtype. Nothing was written."""


class NotSupportedError(Error):
    """The request is valid, but nothing that the options allow can compute it."""


class UnavailableError(Error):
    """A library, the driver or a GPU is missing."""


class CaptureError(Error):
    """A call needed a new plan while its stream was being captured into a CUDA graph."""


class CudaError(Error):
    """The CUDA driver or NVRTC reported a failure."""


class OutOfMemoryError(Error, MemoryError):
    """Device memory ran out."""


class StoreError(Error):
    """The search store lacks a result that is required, or cannot take one that must be kept."""


class StoreWarning(UserWarning):
    """An entry of the search store was ignored, or could not be written."""


class CopyWarning(UserWarning):
    """An operand had to be repacked, under `Options(copy="warn")`."""
