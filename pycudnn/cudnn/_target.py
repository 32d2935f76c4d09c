"""A target is what plans are made for: the device of a handle, or one that is known only from a description."""

from contextlib import AbstractContextManager, nullcontext

from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._handle import Handle
from pycudnn.cudnn._library import library
from pycudnn.errors import NotSupportedError

Target = Handle | Descriptor


def describe_device(json: str) -> Descriptor:
    """Returns a device that cuDNN can plan for without a GPU."""
    if library().version < (9, 11):
        raise NotSupportedError(f"planning without a GPU needs cuDNN 9.11; this is {library()}")
    device = Descriptor(raw.CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
    device.set(raw.CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, raw.CUDNN_TYPE_CHAR, *json.encode(), 0)
    return device.finalize()


def alone_with(target: Target) -> AbstractContextManager[object]:
    """Returns the lock of a handle. Planning uses the handle, and cuDNN forbids that from two threads at once."""
    target._require_open("handle")
    return target._lock if isinstance(target, Handle) else nullcontext()
