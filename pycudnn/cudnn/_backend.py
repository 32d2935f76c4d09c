"""Wraps backend descriptors, which are the one kind of object behind the graph API of cuDNN 8 and later."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int64, c_void_p
from functools import partial
from typing import Any

from pycudnn.cudnn import raw
from pycudnn.cudnn._library import library
from pycudnn.cudnn._resource import GpuResource, Resource

# This maps the name of a Python type to cuDNN's attribute type.
_ATTRIBUTE_TYPES = {
    "int": raw.CUDNN_TYPE_INT64,
    "bool": raw.CUDNN_TYPE_BOOLEAN,
    "c_float": raw.CUDNN_TYPE_FLOAT,
    "c_double": raw.CUDNN_TYPE_DOUBLE,
    "cudnnFraction_t": raw.CUDNN_TYPE_FRACTION,
    "cudnnDataType_t": raw.CUDNN_TYPE_DATA_TYPE,
    "cudnnConvolutionMode_t": raw.CUDNN_TYPE_CONVOLUTION_MODE,
    "cudnnPointwiseMode_t": raw.CUDNN_TYPE_POINTWISE_MODE,
    "cudnnNanPropagation_t": raw.CUDNN_TYPE_NAN_PROPOGATION,
    "cudnnReduceTensorOp_t": raw.CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    "cudnnGenStatsMode_t": raw.CUDNN_TYPE_GENSTATS_MODE,
    "cudnnResampleMode_t": raw.CUDNN_TYPE_RESAMPLE_MODE,
    "cudnnPaddingMode_t": raw.CUDNN_TYPE_PADDING_MODE,
    "cudnnBackendNormMode_t": raw.CUDNN_TYPE_NORM_MODE,
    "cudnnBackendNormFwdPhase_t": raw.CUDNN_TYPE_NORM_FWD_PHASE,
}
# A descriptor's attributes begin with the name of its kind, but for these.
_ATTRIBUTE_PREFIXES = {
    "OPERATION_CONVOLUTION_BACKWARD_DATA": "OPERATION_CONVOLUTION_BWD_DATA",
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": "OPERATION_CONVOLUTION_BWD_FILTER",
    "OPERATION_GEN_STATS": "OPERATION_GENSTATS",
    "OPERATION_NORM_FORWARD": "OPERATION_NORM_FWD",
    "OPERATION_NORM_BACKWARD": "OPERATION_NORM_BWD",
}
# Every other attribute type is an enum.
_ELEMENTS: dict[int, Any] = {
    raw.CUDNN_TYPE_INT64: c_int64,
    raw.CUDNN_TYPE_FLOAT: ctypes.c_float,
    raw.CUDNN_TYPE_DOUBLE: ctypes.c_double,
    raw.CUDNN_TYPE_BOOLEAN: ctypes.c_bool,
    raw.CUDNN_TYPE_FRACTION: raw.cudnnFraction_t,
    raw.CUDNN_TYPE_CHAR: ctypes.c_char,
    raw.CUDNN_TYPE_HANDLE: c_void_p,
    raw.CUDNN_TYPE_VOID_PTR: c_void_p,
    raw.CUDNN_TYPE_BACKEND_DESCRIPTOR: c_void_p,
}
_MOST_VALUES = 64


class Descriptor(GpuResource):
    """Owns a backend descriptor. It keeps alive the descriptors that it was given, since cuDNN may refer to them."""

    def __init__(self, kind: int) -> None:
        cudnn = library()
        super().__init__(partial(cudnn.cudnnBackendCreateDescriptor, kind), cudnn.cudnnBackendDestroyDescriptor)
        self._kept: tuple[Resource, ...] = ()

    def set(self, attribute: int, kind: int, *values: Any) -> None:
        array = (_ELEMENTS.get(kind, ctypes.c_int) * len(values))(*values)
        library().cudnnBackendSetAttribute(self, attribute, kind, len(values), array)

    def set_integers(self, attribute: int, *values: int) -> None:
        self.set(attribute, raw.CUDNN_TYPE_INT64, *values)

    def set_object(self, attribute: int, *values: Resource) -> None:
        self._kept += values
        kind = raw.CUDNN_TYPE_BACKEND_DESCRIPTOR if isinstance(values[0], Descriptor) else raw.CUDNN_TYPE_HANDLE
        self.set(attribute, kind, *(value._address for value in values))

    def finalize(self) -> "Descriptor":
        library().cudnnBackendFinalize(self)
        return self

    def get(self, attribute: int, kind: int = raw.CUDNN_TYPE_INT64) -> list[int]:
        array = (_ELEMENTS.get(kind, ctypes.c_int) * _MOST_VALUES)()
        return list(array[: self._read(attribute, kind, array)])

    def get_one(self, attribute: int, kind: int = raw.CUDNN_TYPE_INT64) -> int:
        array = (_ELEMENTS.get(kind, ctypes.c_int) * 1)()
        self._read(attribute, kind, array)
        return int(array[0])

    def get_objects(self, attribute: int, kind: int, most: int | None = None) -> list["Descriptor"]:
        """Returns the descriptors in an attribute. They are copies, which outlive this one."""
        if most is None:
            most = self._read(attribute, raw.CUDNN_TYPE_BACKEND_DESCRIPTOR, ())
        objects = [Descriptor(kind) for _ in range(most)]
        array = (c_void_p * most)(*(each._address for each in objects))
        return objects[: self._read(attribute, raw.CUDNN_TYPE_BACKEND_DESCRIPTOR, array)] if most else []

    def _read(self, attribute: int, kind: int, array: Sequence[Any] | ctypes.Array[Any]) -> int:
        count = c_int64()
        library().cudnnBackendGetAttribute(self, attribute, kind, len(array), byref(count), array or None)
        return count.value


def finalized(kind: str, **attributes: Any) -> Descriptor:
    """Returns a CUDNN_BACKEND_{kind}_DESCRIPTOR, given each CUDNN_ATTR_{kind}_{attribute}.

    A value's Python type gives its attribute type. A tuple is several values, and None leaves cuDNN's default.
    """
    descriptor = Descriptor(getattr(raw, f"CUDNN_BACKEND_{kind}_DESCRIPTOR"))
    prefix = _ATTRIBUTE_PREFIXES.get(kind, kind)
    for name, value in attributes.items():
        attribute = getattr(raw, f"CUDNN_ATTR_{prefix}_{name}")
        if isinstance(value, Descriptor):
            descriptor.set_object(attribute, value)
        elif value is not None:
            values = value if isinstance(value, tuple) else (value,)
            descriptor.set(attribute, _ATTRIBUTE_TYPES[type(values[0]).__name__], *values)
    return descriptor.finalize()
