"""Passes over the norms of a pure graph, for their running statistics and for the bias before them."""

import operator
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy

from pycudnn.torch._backend.nodes import add_before, aten, calling, evaluate, replace, results_of
from pycudnn.torch._graphs.calls import Node, value_of
from pycudnn.torch._norm.operators import NORM, NORM_BACKWARD, BackwardInputs, Inputs

# These are places: of a convolution's bias, of a norm's arguments, and of its results.
_BIAS = 2
_RUNNING_MEAN, _RUNNING_VAR = 4, 5
_MEAN, NEW_MEAN, NEW_VAR = 1, 3, 4


def save_old_statistics(graph: Any) -> None:
    """A checkpointed norm gets copies of its running statistics, which may change before the backward pass."""
    for node in calling(graph, NORM):
        if "recompute" in node.meta and Inputs(*node.args).updates:
            for at in (_RUNNING_MEAN, _RUNNING_VAR):
                node.update_arg(at, old := add_before(node, aten.clone.default, node.args[at]))
                old.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def fold_biases(graph: Any) -> None:
    """A norm with a mean for each channel needs no bias added to its input. Only its running mean shows that bias.

    Moving the running mean takes small launches, so a convolution keeps a bias that it may add at no cost.
    """
    for node in calling(graph, NORM):
        given, results = Inputs(*node.args), results_of(node)
        if given.x.target is not aten.convolution.default or not _has_mean_per_channel(given):
            continue
        _, _, bias, _, _, _, transposed, *_ = given.x.args
        is_hidden = all(_is_private(each, node) for each in (given.x, results.get(_MEAN)) if each)
        if bias is None or not is_hidden or not (transposed or given.running_mean is None):
            continue
        given.x.update_arg(_BIAS, None)
        if not given.training:
            node.update_arg(_RUNNING_MEAN, add_before(node, aten.sub.Tensor, given.running_mean, bias))
        elif new := results.get(NEW_MEAN):
            moved = add_before(new.next, aten.add.Tensor, new, bias, alpha=given.momentum, like=new)
            for user in new.users.keys() - {moved}:
                user.replace_input_with(new, moved)


def drop_cancelled_gradients(graph: Any) -> None:
    """A norm that takes out each channel's mean cancels the bias before it, whose gradient is therefore zero."""
    for node in calling(graph, aten.convolution_backward.default):
        dy, bias_gradient, mask = node.args[0], results_of(node).get(_BIAS), node.args[-1]
        if not (bias_gradient and mask[_BIAS] and _sums_to_zero(dy)):
            continue
        channels = value_of(bias_gradient).shape[0]
        if isinstance(channels, int):
            replace(bias_gradient, add_before(node, aten.new_zeros.default, dy, [channels]))
            node.update_arg(len(node.args) - 1, [*mask[:_BIAS], False])
            evaluate(node)


def _has_mean_per_channel(given: Inputs | BackwardInputs) -> bool:
    return str(given.groups) in ("0", str(value_of(given.x).shape[1]))


def _is_private(value: Node, norm: Node) -> bool:
    """Returns whether only this norm and its backward pass read the value, and not as their residual."""

    def is_own(user: Node) -> bool:
        if user.target is NORM_BACKWARD:
            return norm in BackwardInputs(*user.args).mean.all_input_nodes
        return user is norm or user.target is aten.sym_size.int

    return all(map(is_own, value.users)) and Inputs(*norm.args).residual is not value


def _sums_to_zero(gradient: Node) -> bool:
    if gradient.target is not operator.getitem or gradient.args[1] != 0 or gradient.args[0].target is not NORM_BACKWARD:
        return False
    given = BackwardInputs(*gradient.args[0].args)
    return bool(given.training and _has_mean_per_channel(given))
