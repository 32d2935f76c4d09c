"""Takes a graph of Dynamo's through the passes and AOTAutograd."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from pycudnn._core import torch_private as private
from pycudnn._core.torch_private import compiler
from pycudnn.errors import ArgumentError, NotSupportedError
from pycudnn.torch import _override
from pycudnn.torch._backend import convolutions, gradients, layout, norms, running
from pycudnn.torch._backend.interpolation import keep_interpolations_whole
from pycudnn.torch._backend.nodes import remove_aliases
from pycudnn.torch._fusion.layer import OPERATOR
from pycudnn.torch._graphs.calls import is_dense, value_of
from pycudnn.torch._graphs.convolutions import is_convolution
from pycudnn.torch._graphs.norms import fuse_norms, is_norm
from pycudnn.torch._graphs.tidying import tidy
from pycudnn.torch._graphs.upsampling import fold_upsampling
from pycudnn.torch._state import STATE

Compiled = Callable[..., Any]

_log = logging.getLogger("pycudnn")


def compile_graph(
    module: Any, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Compiled:
    rest = _rest_of(options or {}, mode)
    modules = list(_with_checkpointed_parts(module))
    nodes = [node for each in modules for node in each.graph.nodes]
    if (
        not any(map(_is_ours, nodes))
        or not all(map(_is_plain, inputs))
        or any(map(compiler.begins_forward_mode, nodes))
    ):
        _log.info("the backend leaves a graph alone: it has no convolution or norm of plain tensors on a GPU")
        return module.forward if rest is None else rest(module, inputs)  # type: ignore[no-any-return]

    returned = {node for node in module.graph.output_node().all_input_nodes if len(node.users) == 1}
    for each in modules:
        _fuse(each.graph)
        if rest is None:
            keep_interpolations_whole(each.graph, returned)
        each.recompile()
    compile_half = partial(_compile_half, rest)
    return compiler.with_aot_autograd(
        module,
        inputs,
        fw_compiler=partial(compile_half, False),
        bw_compiler=partial(compile_half, True),
        inference_compiler=lambda whole, examples: compile_half(False, _optimized(whole), examples),
        partition_fn=lambda joint, *more, **keywords: compiler.partition(_optimized(joint), *more, **keywords),
    )


def _rest_of(options: Mapping[str, Any], mode: str | None) -> Compiled | None:
    if mode is not None:
        raise ArgumentError(f"mode={mode!r} is inductor's. The pycudnn backend has no modes")
    if unknown := options.keys() - {"rest"}:
        raise ArgumentError(f"options has {', '.join(map(repr, unknown))}, but the pycudnn backend knows only 'rest'")
    return None if options.get("rest") is None else compiler.backend_named(options["rest"])


def _with_checkpointed_parts(module: Any) -> Iterator[Any]:
    yield module
    for node in filter(compiler.is_checkpoint, module.graph.nodes):
        yield from _with_checkpointed_parts(getattr(module, node.args[0].target))


def _is_ours(node: Any) -> bool:
    value = value_of(node)
    return is_dense(value) and value.device.type == STATE.device_type and (is_convolution(node) or is_norm(node))


def _is_plain(given: Any) -> bool:
    """A subclass may give operators another meaning."""
    return not isinstance(given, torch.Tensor) or type(given) in (torch.Tensor, torch.nn.Parameter, private.FakeTensor)


def _fuse(graph: Any) -> None:
    tidy(graph)
    for name in fold_upsampling(graph, at_every_call=True):
        _log.info("the backend folds a nearest doubling into %s", name)
    fused = Counter[str]()
    for node, kind, reason, residual, activation in fuse_norms(graph):
        if reason:
            _log.info("the backend leaves %s to torch, since %s", node, reason)
        else:
            fused[" + ".join(filter(None, (kind, "residual" * residual, activation)))] += 1
    for what, count in fused.items():
        _log.info("the backend fuses %s, %d times", what, count)


def _optimized(module: Any) -> Any:
    """Takes a pure graph of aten's operators and ours."""
    graph = module.graph
    with torch.no_grad(), torch.autocast(STATE.device_type, enabled=False):
        remove_aliases(graph)
        norms.save_old_statistics(graph)
        norms.fold_biases(graph)
        norms.drop_cancelled_gradients(graph)
        gradients.add_inside_norms(graph)
        moved, kept = layout.choose_layouts(graph)
        gradients.add_inside_products(graph)
        gradients.forget_pooled_inputs(graph)
        epilogues = convolutions.fuse_epilogues(graph)
    _log.info("the backend makes %d convolutions channels-last, and leaves %d contiguous", moved, kept)
    _log.info("the backend fuses a residual or an activation into %d convolutions", epilogues)
    module.recompile()
    return module


def _compile_half(rest: Compiled | None, is_backward: bool, module: Any, examples: Sequence[Any]) -> Compiled:
    if not is_backward:
        compiler.donate_nothing()
    convolutions.use_our_operators(module.graph)
    function = running.as_python(module, is_backward) if rest is None else running.by_backend(module, rest)

    def run(inputs: list[Any]) -> Any:
        # torch 2.11 notices this only if it saved an input of the graph. Otherwise the gradients would be constants.
        if is_backward and torch.is_grad_enabled():
            raise NotSupportedError("a compiled graph has no second derivative, which create_graph=True asks for")
        _override.register(OPERATOR)
        return function(inputs)

    return compiler.boxed(run)
