"""fuse's backend for Dynamo. Its graphs take the weights as inputs, so one may serve many modules and models."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from pycudnn._core.torch_private import compiler, storage_address
from pycudnn.torch import _override
from pycudnn.torch._fusion.constants import Program
from pycudnn.torch._fusion.derived import derived, is_capturing
from pycudnn.torch._fusion.folding import Weights
from pycudnn.torch._fusion.layer import OPERATOR
from pycudnn.torch._fusion.refolding import Refold
from pycudnn.torch._fusion.report import Fusion, Skipped
from pycudnn.torch._fusion.rewriting import Outcome, rewrite
from pycudnn.torch._graphs.convolutions import is_convolution
from pycudnn.torch._override import Tensor
from pycudnn.torch._routing import is_observed
from pycudnn.torch._state import STATE

_OUT_OF_RANGE = "its dtype cannot hold the folded weights, which would overflow or lose digits"

# A graph's inputs by their positions. Folding reads only those that are weights.
Inputs = Sequence[Any] | Mapping[int, Any]


class Run(NamedTuple):
    """What one run of a graph fused."""

    rows: Sequence[Fusion | Skipped]
    weights: Sequence[Tensor | None]
    # If a CUDA graph captured the run, these bring the weights that it reads up to date.
    refolds: Mapping[Hashable, Refold]

    def named_by_weight(self) -> Iterator[tuple[Fusion | Skipped, Tensor | None]]:
        return zip(self.rows, self.weights, strict=True)


# The runs so far in this thread's call of a fused model.
RUNS: ContextVar[list[Run]] = ContextVar("runs")


def backend(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    nodes = module.graph.nodes
    # Forward-mode AD has no rule for our operator.
    if any(map(compiler.begins_forward_mode, nodes)) or not any(map(is_convolution, nodes)):
        return module.forward  # type: ignore[no-any-return]
    is_ours = any(isinstance(each, torch.Tensor) and each.device.type == STATE.device_type for each in inputs)
    return _FusedGraph(module, is_ours)


class _Prepared(NamedTuple):
    functions: list[Callable[..., Tensor] | None]
    rows: list[Fusion | Skipped]


class _Layers:
    """Some of a graph's convolutions, whose weights are checked for changes together."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self._outcomes = outcomes
        self._watched = sorted({at for each in outcomes if each.program for at in each.program.inputs})
        # The weights would keep the layers themselves alive.
        self._name = object()
        self._fixed = None if self._watched else self._prepare(())

    def prepared(self, inputs: Inputs) -> _Prepared:
        return self._fixed or derived(self._name, [inputs[at] for at in self._watched], lambda _: self._prepare(inputs))

    def refolds(self, inputs: Sequence[Any]) -> dict[Hashable, Refold]:
        """Returns one entry, whose key is the same whenever these layers are captured with these weights."""
        weights = {at: inputs[at] for at in self._watched}
        return {(self._name, *map(storage_address, weights.values())): Refold(self.prepared, weights)}

    def _prepare(self, inputs: Inputs) -> _Prepared:
        pairs = [_prepared(outcome, inputs) for outcome in self._outcomes]
        return _Prepared([function for function, _ in pairs], [row for _, row in pairs])


class _FusedGraph:
    def __init__(self, module: Any, is_ours: bool) -> None:
        self._unfused, self._is_ours = module, is_ours
        outcomes = rewrite(graph := copy.deepcopy(module.graph))
        self._forward = torch.fx.GraphModule(module, graph).forward
        self._first, self._others = _Layers(outcomes[:1]), _Layers(outcomes[1:])
        self._naming = [each.weight for each in outcomes]

    def __call__(self, *inputs: Any) -> Any:
        if is_observed():
            return self._unfused(*inputs)
        if self._is_ours:
            _override.register(OPERATOR)
        first = self._first.prepared(inputs)

        def all_functions() -> list[Callable[..., Tensor] | None]:
            """The graph calls this once the GPU is busy with the first layer."""
            others = self._others.prepared(inputs)
            weights = [None if at is None else inputs[at] for at in self._naming]
            refolds = self._first.refolds(inputs) | self._others.refolds(inputs) if is_capturing() else {}
            RUNS.get([]).append(Run(first.rows + others.rows, weights, refolds))
            return first.functions + others.functions

        return self._forward(first.functions, all_functions, *inputs)


def _prepared(outcome: Outcome, inputs: Inputs) -> tuple[Callable[..., Tensor] | None, Fusion | Skipped]:
    row, _, layer, program = outcome
    if layer is None or program is None:
        return layer and layer.unbound(), row
    weights = _folded(program, [inputs[at] for at in program.inputs])
    return layer.bound(weights), Skipped(row.layer, _OUT_OF_RANGE) if weights.unfolded else row


def _folded(program: Program, tensors: Sequence[Tensor]) -> Weights:
    """The graphs that Dynamo traces for other sizes and modes share the result."""

    def compute(old: Weights | None) -> Weights:
        # Autograd could not save tensors that were made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            new: Weights = program.run(tensors)
            if old is None or old.unfolded or new.unfolded:
                return new
            # A CUDA graph may have captured their addresses.
            for target, source in zip(old[:2], new[:2], strict=True):
                if target is not None:
                    target.copy_(source)
            if old.w.is_cuda:
                # The next call may come on another stream.
                torch.cuda.current_stream(old.w.device).synchronize()
            return old

    return derived(program.text, tensors, compute)
