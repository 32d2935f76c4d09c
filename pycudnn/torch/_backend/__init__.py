"""The backend of `torch.compile(model, backend="pycudnn")`. See docs/internals/frameworks.md.

A graph goes through three stages. On Dynamo's graph, the passes of `_graphs` fuse what autograd must see as one
operator. AOTAutograd then gives one pure graph of both passes, in which layouts are chosen and more is fused. Each
half of that runs as straight Python, whose calls of our operators C repeats.
"""

from pycudnn.torch._backend.compiling import compile_graph

__all__ = ["compile_graph"]
