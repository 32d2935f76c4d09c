"""Says which of a fused model's weights are exclusive, so that `derived` need not read them at every call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from pycudnn.torch._fusion.derived import is_capturing, is_exclusive, make_exclusive
from pycudnn.torch._fusion.report import named_tensors
from pycudnn.torch._override import Tensor
from pycudnn.torch._routing import is_strided_tensor


def storages_of(model: Any) -> WeakSet[Any]:
    return WeakSet(each.untyped_storage() for each in _weights_of(model))


def make_weights_exclusive(model: Any, excluding: WeakSet[Any]) -> None:
    """Takes a model that was just copied or cast. `excluding` has the storages that were there before."""
    if not is_capturing():
        make_exclusive(each for each in _weights_of(model) if each.untyped_storage() not in excluding)


@contextmanager
def keeping_weights_exclusive(model: Any) -> Iterator[None]:
    """Surrounds writes that give no address away, unless a CUDA graph captures them."""
    # A weight may be given other memory meanwhile. Its alias keeps the memory that it has now.
    aliases = [] if is_capturing() else [each.detach() for each in _weights_of(model) if is_exclusive(each)]
    yield
    make_exclusive(aliases)


def _weights_of(model: Any) -> Iterator[Tensor]:
    return (each for _, each in named_tensors(model) if is_strided_tensor(each))
