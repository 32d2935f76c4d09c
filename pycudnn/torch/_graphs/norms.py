"""The pass that makes one call of each norm, its residual and its activation."""

from typing import Any, NamedTuple

import torch

from pycudnn.torch._graphs.calls import Node, call_of, hint_of, is_dense, readers_of, value_of
from pycudnn.torch._graphs.convolutions import UnsupportedError, is_convolution
from pycudnn.torch._graphs.epilogues import Epilogue, epilogue_after, replace
from pycudnn.torch._graphs.layouts import packed_layout
from pycudnn.torch._graphs.memory import Memory
from pycudnn.torch._norm.functions import normalize, normalize_instances
from pycudnn.torch._norm.operators import ACTIVATION_CODES, Inputs
from pycudnn.torch._override import Tensor
from pycudnn.torch._state import STATE

_KINDS = ("batch_norm", "group_norm", "instance_norm")
_RUNNING = ("running_mean", "running_var")


class NormOutcome(NamedTuple):
    node: str
    kind: str
    # Why it stays torch's, if it does.
    reason: str | None = None
    residual: bool = False
    activation: str | None = None


def is_norm(node: Node) -> bool:
    return call_of(node).name in _KINDS


def fuse_norms(graph: Any) -> list[NormOutcome]:
    memory, taken, outcomes = Memory(graph), set[Node](), []
    fusions: list[tuple[Epilogue, Any, bool]] = []
    # Of two norms that are added up, the later takes the sum.
    for node in reversed([each for each in graph.nodes if is_norm(each)]):
        kind = call_of(node).name
        try:
            _check(node)
            epilogue = epilogue_after([node], memory, taken)
            if not _can_run_at(node, epilogue.place, memory):
                epilogue = epilogue_after([node], memory, node.users)
            if (channels_last := packed_layout(value_of(epilogue.chain[-1]))) is None:
                raise UnsupportedError("its result is neither contiguous nor channels-last")
        except UnsupportedError as error:
            outcomes.append(NormOutcome(node.name, kind, str(error)))
            continue
        taken.update(epilogue.chain)
        fusions.append((epilogue, _dtype_for(epilogue), channels_last))
        outcomes.append(NormOutcome(node.name, kind, None, epilogue.residual is not None, epilogue.activation))
    for fusion in sorted(fusions, key=lambda each: memory.position(each[0].place), reverse=True):
        _replace(*fusion)
    return outcomes[::-1]


def _check(node: Node) -> None:
    given = call_of(node).arguments
    x, y = value_of(given.get("input")), value_of(node)
    if not (is_dense(x) and x.is_floating_point() and x.device.type == STATE.device_type and x.dim() <= 5):
        raise UnsupportedError("its input is not a plain floating-point tensor on a GPU, of up to five axes")
    if not all(map(hint_of, x.shape)):
        raise UnsupportedError("its input is empty, or its size depends on data")
    dtypes = y.dtype, torch.promote_types(y.dtype, torch.float32)
    for names in (("weight", "bias"), _RUNNING):
        pair = [value_of(given[name]) for name in names if given.get(name) is not None]
        fits = (is_dense(each) and each.dim() == 1 and each.device == x.device for each in pair)
        if not all(fits) or any(each.dtype != pair[0].dtype or each.dtype not in dtypes for each in pair):
            raise UnsupportedError(f"its {' and '.join(names)} are not vectors of a dtype that goes with its input")
    if (given.get("running_mean") is None) != (given.get("running_var") is None):
        raise UnsupportedError("it has only one of the running statistics")


def _can_run_at(node: Node, place: Node, memory: Memory) -> bool:
    """A norm that runs later updates its running statistics later, so nothing else may be using those."""
    running = filter(None, map(call_of(node).arguments.get, _RUNNING))
    is_next = memory.position(place) <= memory.position(node) + 1
    return is_next or all(each.op == "placeholder" and len(each.users) == 1 for each in running)


def _dtype_for(epilogue: Epilogue) -> Any:
    """Autocast gives a group norm float32. If only convolutions read that, which round it back, 16 bits do as well."""
    x, result = value_of(call_of(epilogue.chain[0]).arguments["input"]), epilogue.chain[-1]
    rounds_back = (is_convolution(each) and value_of(each).dtype == x.dtype for each in readers_of(result))
    return x.dtype if epilogue.residual is None and all(rounds_back) else value_of(result).dtype


def _replace(epilogue: Epilogue, dtype: Any, channels_last: bool) -> None:
    kind, given, _ = call_of(epilogue.chain[0])
    tensors = given["input"], given["weight"], given["bias"], epilogue.residual, *map(given.get, _RUNNING)
    training = given.get("training", given.get("use_input_stats", True))
    layer = given.get("momentum", 1.0), given["eps"], given.get("num_groups", 0), training
    activation = ACTIVATION_CODES.index(epilogue.activation), epilogue.negative_slope
    arguments = kind == "instance_norm" and training, dtype, *tensors, *layer, *activation, channels_last
    replace(epilogue, lambda: epilogue.place.graph.call_function(fused_norm, arguments))


def fused_norm(per_instance: bool, dtype: Any, x: Tensor, *others: Any) -> Tensor:
    given = Inputs(x.to(dtype), *others)
    return normalize_instances(given) if per_instance else normalize(given)[0]
