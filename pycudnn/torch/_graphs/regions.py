"""Has what the two layout passes share: how nodes form regions, and what converting one gains and costs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pycudnn.torch._graphs.calls import Node
from pycudnn.torch._graphs.layouts import form_of

# torch's transposing copies take about twice as long as those inside a convolution.
COPY_COST = 2


def regions_of(nodes: Sequence[Node], neighbours_of: Callable[[Node], Iterable[Node]]) -> Iterator[set[Node]]:
    """Yields the connected sets among some nodes, in the order of their first members."""
    left = set(nodes)
    for start in filter(left.__contains__, nodes):
        left.remove(start)
        region = [start]
        for node in region:
            region += (neighbours := left.intersection(neighbours_of(node)))
            left -= neighbours
        yield set(region)


def share_transposed(w: Any, groups: Any) -> float:
    """Returns the share of its contiguous images that a convolution on the tensor cores must transpose.

    Our depthwise kernels take either layout, and a 1x1 is a matrix product either way.
    """
    (_, per_group, *taps), _ = form_of(w)
    return 0 if per_group == 1 and groups != 1 else 0.5 if set(taps) == {1} else 1
