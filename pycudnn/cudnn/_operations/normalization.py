"""A `Normalization` is a batch, instance, layer or RMS norm in a graph, or its gradients."""

import math
from collections.abc import Mapping

from pycudnn._core import checks
from pycudnn._core.strides import Shape
from pycudnn.cudnn import raw
from pycudnn.cudnn._backend import Descriptor, finalized
from pycudnn.cudnn._operations.operation import Operands, Operation, broadcast_to, per_channel
from pycudnn.cudnn._tensor import Scalar, Tensor
from pycudnn.errors import ArgumentError, ArgumentTypeError, NotSupportedError

MODES = ("batch", "instance", "layer", "rms")
_STATISTICS = ("mean", "inv_std")
_RUNNING = ("running_mean", "running_var")
_NEW_RUNNING = ("new_running_mean", "new_running_var")
_ROLES = {
    "x": "XDESC",
    "y": "YDESC",
    "dx": "DXDESC",
    "dy": "DYDESC",
    "weight": "SCALE_DESC",
    "bias": "BIAS_DESC",
    "dweight": "DSCALE_DESC",
    "dbias": "DBIAS_DESC",
    "mean": "MEAN_DESC",
    "inv_std": "INV_VARIANCE_DESC",
    "running_mean": "INPUT_RUNNING_MEAN_DESC",
    "running_var": "INPUT_RUNNING_VAR_DESC",
    "new_running_mean": "OUTPUT_RUNNING_MEAN_DESC",
    "new_running_var": "OUTPUT_RUNNING_VAR_DESC",
    "eps": "EPSILON_DESC",
    "momentum": "EXP_AVG_FACTOR_DESC",
}


class Normalization(Operation):
    """Computes y = (x - mean) * inv_std * weight + bias, or its gradients. The tensors are keywords.

    "forward" reads x, weight and bias, and writes y, mean and inv_std. For "batch" it may also read running_mean and
    running_var, and write new_running_mean and new_running_var, as `pycudnn.batch_norm` would update them.
    "inference" writes only y. cuDNN does not have it for "batch".
    "backward" reads dy, x, weight, mean and inv_std, and writes dx, dweight and dbias.

    "layer" and "rms" normalise over the axes on which weight is longer than 1. "rms" has no mean, and needs no bias.
    """

    def __init__(
        self, direction: str, mode: str, *, eps: float = 1e-5, momentum: float = 0.1, **tensors: Tensor | None
    ) -> None:
        self._direction = checks.choice("direction", direction, ("forward", "inference", "backward"))
        self._mode = checks.choice("mode", mode, MODES)
        if (direction, mode) == ("inference", "batch"):
            raise NotSupportedError("cuDNN's graphs have no batch norm for inference: use Pointwise 'mul' and 'add'")
        super().__init__(*_operands(direction, mode).split(f"direction={direction!r} with mode={mode!r}", tensors))
        running = [name in self._named for name in _RUNNING + _NEW_RUNNING]
        if any(running) != all(running):
            raise ArgumentTypeError(f"give all of {', '.join(_RUNNING + _NEW_RUNNING)}, or none")

        shape = self._named["x"].shape
        parameters, statistics = _shapes(mode, shape, self._named["weight"].shape)
        self._require_shape(shape, "y", "dy", "dx")
        self._require_shape(parameters, "weight", "bias", "dweight", "dbias")
        self._require_shape(statistics, *_STATISTICS, *_RUNNING, *_NEW_RUNNING)

        numbers = {"eps": checks.real("eps", eps), "momentum": checks.real("momentum", momentum)}
        for name, number in numbers.items():
            if not 0 <= number < math.inf:
                raise ArgumentError(f"{name}={number} must be finite, and not negative")
        is_used = {"eps": direction != "backward", "momentum": any(running)}
        self._scalars = {name: Scalar(number, len(shape)) for name, number in numbers.items() if is_used[name]}

    def _describe(self, tensors: Mapping[str, Descriptor]) -> Descriptor:
        mode = getattr(raw, f"CUDNN_{self._mode.upper()}_NORM")
        operands = {_ROLES[name]: tensor for name, tensor in tensors.items()}
        if self._direction == "backward":
            return finalized("OPERATION_NORM_BACKWARD", MODE=mode, **operands)
        phase = raw.CUDNN_NORM_FWD_TRAINING if self._direction == "forward" else raw.CUDNN_NORM_FWD_INFERENCE
        return finalized("OPERATION_NORM_FORWARD", MODE=mode, PHASE=phase, **operands)

    def __repr__(self) -> str:
        return f"<Normalization {self._direction} {self._mode} of {self.result.shape}>"


def _operands(direction: str, mode: str) -> Operands:
    statistics, optional = (("inv_std",), ("bias", "dbias")) if mode == "rms" else (_STATISTICS, ())
    inputs = ("x", "weight", "bias")
    match direction, mode:
        case "backward", _:
            return Operands(("dy", "x", "weight", *statistics), ("dx", "dweight", "dbias"), optional)
        case "forward", "batch":
            return Operands(inputs + _RUNNING, ("y", *statistics, *_NEW_RUNNING), _RUNNING + _NEW_RUNNING)
        case "forward", _:
            return Operands(inputs, ("y", *statistics), optional)
    return Operands(inputs, ("y",), optional)


def _shapes(mode: str, x: Shape, weight: Shape) -> tuple[Shape, Shape]:
    """Returns the shape of the parameters, and that of the statistics."""
    if mode in ("batch", "instance"):
        return per_channel(x), (x[0] if mode == "instance" else 1, *per_channel(x)[1:])
    if weight[0] != 1 or not broadcast_to(x, [x, weight]):
        raise ArgumentError(f"weight.shape={weight} must be x.shape={x}, with 1 on axis 0 and any other that is kept")
    return weight, tuple(size if length == 1 else 1 for size, length in zip(x, weight, strict=True))
