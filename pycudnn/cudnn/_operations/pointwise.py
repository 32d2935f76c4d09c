"""A `Pointwise` is a function of each element in a graph."""

from collections.abc import Mapping, Sequence
from ctypes import c_double

from pycudnn._core import checks
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor, finalized
from pycudnn.cudnn._operations.operation import Operation, broadcast_to, compute_type
from pycudnn.cudnn._tensor import Tensor
from pycudnn.errors import ArgumentError

_UNARY = "identity abs neg ceil floor reciprocal sqrt rsqrt exp log sin cos tan erf logical_not"
_BINARY = "add add_square sub mul div mod pow min max cmp_eq cmp_neq cmp_gt cmp_ge cmp_lt cmp_le logical_and logical_or"
# Each has these parameters, and so has its gradient.
_ACTIVATIONS = {
    "relu": ("lower_clip", "upper_clip", "lower_clip_slope"),
    "elu": ("alpha",),
    "softplus": ("beta",),
    "swish": ("beta",),
    **dict.fromkeys(("sigmoid", "tanh", "gelu", "gelu_approx_tanh"), ()),
}
# mode: (cuDNN's name for it, and those for the inputs and the result)
MODES: dict[str, tuple[str, Sequence[str]]] = {
    **{mode: (mode, "XY") for mode in _UNARY.split()},
    **{mode: (mode, "XBY") for mode in _BINARY.split()},
    **{mode: (f"{mode}_fwd", "XY") for mode in _ACTIVATIONS},
    **{f"{mode}_backward": (f"{mode}_bwd", ("X", "DY", "DX")) for mode in _ACTIVATIONS},
    "binary_select": ("binary_select", "XBTY"),
}


class Pointwise(Operation):
    """Computes result = mode(*inputs), element by element. An input's axes of size 1 are broadcast.

    The gradient of an activation, such as "relu_backward", takes the activation's input and then dy.
    `parameters` are the activation's, such as `upper_clip` for "relu".
    """

    def __init__(self, mode: str, inputs: Sequence[Tensor], result: Tensor, **parameters: float) -> None:
        self._mode = checks.choice("mode", mode, MODES)
        count = len(MODES[mode][1]) - 1
        if not checks.is_sequence(inputs) or len(inputs) != count:
            raise ArgumentError(f"inputs={inputs!r} must be a sequence of {count} for mode={mode!r}")
        super().__init__({f"inputs[{index}]": each for index, each in enumerate(inputs)}, {"result": result})
        if not broadcast_to(result.shape, shapes := [each.shape for each in inputs]):
            raise ArgumentError(f"inputs of shapes {shapes} do not broadcast to result.shape={result.shape}")
        known = _ACTIVATIONS.get(activation := mode.removesuffix("_backward"), ())
        if unknown := parameters.keys() - known:
            raise ArgumentError(f"mode={mode!r} has no parameter {min(unknown)}; it has {', '.join(known) or 'none'}")
        self._parameters = {
            f"{activation}_{name}".upper(): checks.real(name, value) for name, value in parameters.items()
        }

    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        name, roles = MODES[self._mode]
        function = finalized(
            "POINTWISE",
            MODE=getattr(raw, f"CUDNN_POINTWISE_{name.upper()}"),
            MATH_PREC=raw.CUDNN_DATA_BOOLEAN if name.startswith("logical") else compute_type(self._named.values()),
            # Unlike cuDNN's default, this is what PyTorch's ReLU does. Not every engine obeys.
            NAN_PROPAGATION=raw.CUDNN_PROPAGATE_NAN if self._mode == "relu" else None,
            **{attribute: c_double(value) for attribute, value in self._parameters.items()},
        )
        operands = {f"{role}DESC": tensor for role, tensor in zip(roles, tensors.values(), strict=True)}
        return finalized("OPERATION_POINTWISE", PW_DESCRIPTOR=function, **operands)

    def __repr__(self) -> str:
        return f"<Pointwise {self._mode} to {self.result.shape}>"
