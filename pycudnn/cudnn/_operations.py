"""What a `Graph` is made of: tensors, convolutions and pointwise operations. They are values, and own nothing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pycudnn._core import checks
from pycudnn._core.dtypes import ITEMSIZE, accumulator, dtype_name
from pycudnn._core.strides import Shape, byte_span, fix_size_one_dim_stride, is_packed, overlaps_itself
from pycudnn.cudnn._abi import Attribute, AttributeType, ConvolutionMode, DescriptorType, NanPropagation, PointwiseMode
from pycudnn.cudnn._backend import Descriptor
from pycudnn.cudnn._descriptors import DATA_TYPES, MAX_RANK
from pycudnn.errors import ArgumentError, ArgumentTypeError
from pycudnn.problem import PASSES, Padding, PerAxis, Problem, checked_alignment

# The two inputs and the result.
_OPERANDS = {"forward": ("x", "w", "y"), "backward_data": ("y", "w", "x"), "backward_filter": ("x", "y", "w")}
# direction: (cuDNN's operation, the stem of its attributes, and what it calls those three)
_CONVOLUTIONS = {
    "forward": (DescriptorType.OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, "FORWARD", ("X", "W", "Y")),
    "backward_data": (DescriptorType.OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, "BWD_DATA", ("DY", "W", "DX")),
    "backward_filter": (
        DescriptorType.OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        "BWD_FILTER",
        ("X", "DY", "DW"),
    ),
}
# "relu" is RELU_FWD, and "relu_backward" is RELU_BWD.
_MODES = {mode.name.lower().removesuffix("_fwd").replace("_bwd", "_backward"): mode for mode in PointwiseMode}
_BINARY_MODES = ("add", "add_square", "div", "max", "min", "mod", "mul", "pow", "sub")
# By mode, without "_backward".
_PARAMETERS = {
    "relu": ("lower_clip", "upper_clip", "lower_clip_slope"),
    "elu": ("alpha",),
    "softplus": ("beta",),
    "swish": ("beta",),
}


@dataclass(frozen=True, init=False, eq=False)
class Tensor:
    """An operand of a graph. It equals only itself, so two tensors of one form stay two.

    Args:
        strides: in elements. Those of size-1 axes are fixed on a copy, for the layout that `channels_last` names.
        virtual: whether it only passes from one operation to the next, and has no memory.
        alignment: in bytes, a promise about its address.
    """

    shape: Shape
    strides: Shape
    dtype: str
    channels_last: bool
    virtual: bool
    alignment: int

    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: Any,
        channels_last: bool = False,
        *,
        virtual: bool = False,
        alignment: int = 16,
    ) -> None:
        sizes, dtype = checks.integers("shape", shape, low=1), dtype_name("dtype", dtype)
        if not 3 <= len(sizes) <= MAX_RANK:
            raise ArgumentError(f"shape={sizes} must have 3 to {MAX_RANK} axes")
        vars(self).update(
            shape=sizes,
            strides=checks.integers("strides", fix_size_one_dim_stride(sizes, strides, channels_last), low=1),
            dtype=dtype,
            channels_last=checks.flag("channels_last", channels_last),
            virtual=checks.flag("virtual", virtual),
            alignment=checked_alignment(alignment, dtype),
        )
        if byte_span(sizes, self.strides, ITEMSIZE[dtype])[1] > checks.INT64_MAX:
            raise ArgumentError(f"shape={sizes} with strides={self.strides} reaches past 64-bit offsets")

    def _describe(self, uid: int) -> Descriptor:
        tensor = Descriptor(DescriptorType.TENSOR_DESCRIPTOR)
        tensor.set(Attribute.TENSOR_DATA_TYPE, AttributeType.DATA_TYPE, DATA_TYPES[self.dtype])
        tensor.set_integers(Attribute.TENSOR_DIMENSIONS, *self.shape)
        tensor.set_integers(Attribute.TENSOR_STRIDES, *self.strides)
        tensor.set_integers(Attribute.TENSOR_UNIQUE_ID, uid)
        tensor.set_integers(Attribute.TENSOR_BYTE_ALIGNMENT, self.alignment)
        if self.virtual:
            tensor.set(Attribute.TENSOR_IS_VIRTUAL, AttributeType.BOOLEAN, True)
        return tensor.finalize()


class Operation(ABC):
    """It reads `inputs` and writes `result`."""

    def __init__(self, inputs: Mapping[str, Any], result: tuple[str, Any]) -> None:
        for name, tensor in (*inputs.items(), result):
            if not isinstance(tensor, Tensor):
                raise ArgumentTypeError(f"{name}={tensor!r} must be a cudnn.Tensor")
        self._inputs: tuple[Tensor, ...] = tuple(inputs.values())
        self._result: Tensor = result[1]
        form = self.result.shape, self.result.strides
        if not is_packed(*form, self.result.channels_last) and overlaps_itself(*form):
            raise ArgumentError(f"the result {self.result!r} overlaps itself")

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._inputs

    @property
    def result(self) -> Tensor:
        return self._result

    @abstractmethod
    def _describe(self, tensors: Sequence[Descriptor]) -> Descriptor:
        """Given the descriptors of the inputs and the result."""


class Convolution(Operation):
    """One pass of a cross-correlation. x, w and y stand for their gradients where the direction has those.

    The result is y for "forward", x for "backward_data" and w for "backward_filter". The groups follow from the
    channels of x and w. `stride`, `padding` and `dilation` are as for `pycudnn.conv`.
    """

    def __init__(
        self,
        direction: str,
        x: Tensor,
        w: Tensor,
        y: Tensor,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
    ) -> None:
        self._direction = checks.choice("direction", direction, PASSES)
        *inputs, result = _OPERANDS[direction]
        named = {"x": x, "w": w, "y": y}
        super().__init__({name: named[name] for name in inputs}, (result, named[result]))
        # cuDNN's own check lets through filters that the groups do not divide.
        geometry: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        problem = Problem(x.shape, w.shape, dtype=x.dtype, groups=x.shape[1] // w.shape[1] or 1, **geometry)
        if y.shape != problem.y_shape:
            raise ArgumentError(f"y.shape={y.shape} must be {problem.y_shape}")
        self._problem = problem

    def _describe(self, tensors: Sequence[Descriptor]) -> Descriptor:
        kind, stem, roles = _CONVOLUTIONS[self._direction]
        compute_dtype = accumulator(self.inputs[0].dtype)
        scale_type = AttributeType.DOUBLE if compute_dtype == "float64" else AttributeType.FLOAT
        operation = Descriptor(kind)
        for role, part in zip((*roles, "CONV_DESC"), (*tensors, self._geometry(compute_dtype)), strict=True):
            operation.set_object(Attribute[f"OPERATION_CONVOLUTION_{stem}_{role}"], part)
        operation.set(Attribute[f"OPERATION_CONVOLUTION_{stem}_ALPHA"], scale_type, 1.0)
        operation.set(Attribute[f"OPERATION_CONVOLUTION_{stem}_BETA"], scale_type, 0.0)
        return operation.finalize()

    def _geometry(self, compute_dtype: str) -> Descriptor:
        before, after = zip(*self._problem.padding, strict=True)
        geometry = Descriptor(DescriptorType.CONVOLUTION_DESCRIPTOR)
        geometry.set(Attribute.CONVOLUTION_COMP_TYPE, AttributeType.DATA_TYPE, DATA_TYPES[compute_dtype])
        geometry.set(Attribute.CONVOLUTION_CONV_MODE, AttributeType.CONVOLUTION_MODE, ConvolutionMode.CROSS_CORRELATION)
        geometry.set_integers(Attribute.CONVOLUTION_SPATIAL_DIMS, len(before))
        geometry.set_integers(Attribute.CONVOLUTION_PRE_PADDINGS, *before)
        geometry.set_integers(Attribute.CONVOLUTION_POST_PADDINGS, *after)
        geometry.set_integers(Attribute.CONVOLUTION_FILTER_STRIDES, *self._problem.stride)
        geometry.set_integers(Attribute.CONVOLUTION_DILATIONS, *self._problem.dilation)
        return geometry.finalize()

    def __repr__(self) -> str:
        return f"<Convolution {self._direction} of {self.inputs[0].shape} and {self.inputs[1].shape}>"


class Pointwise(Operation):
    """result = mode(*inputs), element by element. An input's axes of size 1 are broadcast.

    The gradient of an activation, such as "relu_backward", takes the activation's input and then dy.
    `parameters` are the activation's, such as `upper_clip` for "relu".
    """

    def __init__(self, mode: str, inputs: Sequence[Tensor], result: Tensor, **parameters: float) -> None:
        self._mode = checks.choice("mode", mode, _MODES)
        self._activation = mode.removesuffix("_backward")
        self._roles = ("X", "DY", "DX") if mode != self._activation else "XBY" if mode in _BINARY_MODES else "XY"
        if not checks.is_sequence(inputs) or len(inputs) != len(self._roles) - 1:
            raise ArgumentError(f"inputs={inputs!r} must be a sequence of {len(self._roles) - 1} for mode={mode!r}")
        super().__init__({f"inputs[{index}]": each for index, each in enumerate(inputs)}, ("result", result))
        if not _broadcast_to(result.shape, shapes := [each.shape for each in inputs]):
            raise ArgumentError(f"inputs of shapes {shapes} do not broadcast to result.shape={result.shape}")
        known = _PARAMETERS.get(self._activation, ())
        if unknown := parameters.keys() - known:
            raise ArgumentError(f"mode={mode!r} has no parameter {min(unknown)}; it has {', '.join(known) or 'none'}")
        self._parameters = {name: checks.real(name, value) for name, value in parameters.items()}

    def _describe(self, tensors: Sequence[Descriptor]) -> Descriptor:
        function = Descriptor(DescriptorType.POINTWISE_DESCRIPTOR)
        function.set(Attribute.POINTWISE_MODE, AttributeType.POINTWISE_MODE, _MODES[self._mode])
        function.set(Attribute.POINTWISE_MATH_PREC, AttributeType.DATA_TYPE, DATA_TYPES[accumulator(self.result.dtype)])
        if self._mode == "relu":
            # Unlike cuDNN's default, this is what PyTorch's ReLU does. Not every engine obeys.
            function.set(
                Attribute.POINTWISE_NAN_PROPAGATION, AttributeType.NAN_PROPOGATION, NanPropagation.PROPAGATE_NAN
            )
        for name, value in self._parameters.items():
            function.set(Attribute[f"POINTWISE_{self._activation}_{name}".upper()], AttributeType.DOUBLE, value)
        operation = Descriptor(DescriptorType.OPERATION_POINTWISE_DESCRIPTOR)
        operation.set_object(Attribute.OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalize())
        for role, tensor in zip(self._roles, tensors, strict=True):
            operation.set_object(Attribute[f"OPERATION_POINTWISE_{role}DESC"], tensor)
        return operation.finalize()

    def __repr__(self) -> str:
        return f"<Pointwise {self._mode} to {self.result.shape}>"


def _broadcast_to(shape: Shape, shapes: Sequence[Shape]) -> bool:
    """Unlike NumPy, cuDNN adds no axes."""
    if any(len(each) != len(shape) for each in shapes):
        return False
    return all({*sizes} - {1} == {size} - {1} for size, *sizes in zip(shape, *shapes, strict=True))
