"""Backend descriptors: the one kind of object behind cuDNN's graph API (cuDNN 8 and later)."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int64, c_void_p
from functools import partial
from typing import Any

from pycudnn.cudnn._abi import Attribute, AttributeType, DescriptorType
from pycudnn.cudnn._library import library
from pycudnn.cudnn._resource import Resource

# Every other attribute type is an enum.
_ELEMENTS: dict[AttributeType, Any] = {
    AttributeType.INT64: c_int64,
    AttributeType.FLOAT: ctypes.c_float,
    AttributeType.DOUBLE: ctypes.c_double,
    AttributeType.BOOLEAN: ctypes.c_bool,
    AttributeType.CHAR: ctypes.c_char,
    AttributeType.HANDLE: c_void_p,
    AttributeType.VOID_PTR: c_void_p,
    AttributeType.BACKEND_DESCRIPTOR: c_void_p,
}
_MOST_VALUES = 64


class Descriptor(Resource):
    """A backend descriptor. It keeps alive the descriptors that it was given, since cuDNN may refer to them."""

    def __init__(self, kind: DescriptorType) -> None:
        cudnn = library()
        super().__init__(partial(cudnn.cudnnBackendCreateDescriptor, kind), cudnn.cudnnBackendDestroyDescriptor)
        self._kept: tuple[Resource, ...] = ()

    def set(self, attribute: Attribute, kind: AttributeType, *values: float) -> None:
        array = (_ELEMENTS.get(kind, ctypes.c_int) * len(values))(*values)
        library().cudnnBackendSetAttribute(self, attribute, kind, len(values), array)

    def set_integers(self, attribute: Attribute, *values: int) -> None:
        self.set(attribute, AttributeType.INT64, *values)

    def set_object(self, attribute: Attribute, *values: Resource) -> None:
        self._kept += values
        kind = AttributeType.BACKEND_DESCRIPTOR if isinstance(values[0], Descriptor) else AttributeType.HANDLE
        self.set(attribute, kind, *(value._address for value in values))

    def finalize(self) -> "Descriptor":
        library().cudnnBackendFinalize(self)
        return self

    def get(self, attribute: Attribute, kind: AttributeType = AttributeType.INT64) -> list[int]:
        array = (_ELEMENTS.get(kind, ctypes.c_int) * _MOST_VALUES)()
        return list(array[: self._read(attribute, kind, array)])

    def get_one(self, attribute: Attribute, kind: AttributeType = AttributeType.INT64) -> int:
        array = (_ELEMENTS.get(kind, ctypes.c_int) * 1)()
        self._read(attribute, kind, array)
        return int(array[0])

    def get_objects(self, attribute: Attribute, kind: DescriptorType, most: int | None = None) -> list["Descriptor"]:
        """cuDNN fills descriptors that its caller creates. They are copies, which outlive this one."""
        if most is None:
            most = self._read(attribute, AttributeType.BACKEND_DESCRIPTOR, ())
        objects = [Descriptor(kind) for _ in range(most)]
        array = (c_void_p * most)(*(each._address for each in objects))
        return objects[: self._read(attribute, AttributeType.BACKEND_DESCRIPTOR, array)] if most else []

    def _read(self, attribute: Attribute, kind: AttributeType, array: Sequence[Any] | ctypes.Array[Any]) -> int:
        count = c_int64()
        library().cudnnBackendGetAttribute(self, attribute, kind, len(array), byref(count), array or None)
        return count.value
