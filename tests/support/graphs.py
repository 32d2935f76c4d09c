"""Graphs of the thin layer, as a framework would build them."""

from pycudnn import cudnn
from pycudnn._core.strides import packed_strides


def tensor(shape, dtype="float16", channels_last=True, **keywords):
    return cudnn.Tensor(shape, packed_strides(shape, channels_last), dtype, channels_last, **keywords)


def fused_layer(mode="relu", residual=False, **parameters):
    """Returns the graph of y = mode(conv(x, w) + residual + bias), and by name the tensors that need an address."""
    shapes = {"x": (4, 32, 14, 14), "w": (64, 32, 3, 3), "residual": (4, 64, 14, 14), "bias": (1, 64, 1, 1)}
    named = {name: tensor(shape) for name, shape in shapes.items() if residual or name != "residual"}
    named["y"] = y = tensor(shapes["residual"])
    total = tensor(y.shape, "float32", virtual=True)
    operations = [cudnn.Convolution("forward", named["x"], named["w"], total, padding=1)]
    for name in ("residual", "bias")[not residual :]:
        operations.append(cudnn.Pointwise("add", [total, named[name]], tensor(y.shape, "float32", virtual=True)))
        total = operations[-1].result
    return cudnn.Graph([*operations, cudnn.Pointwise(mode, [total], y, **parameters)]), named
