"""Graphs of each of the thin layer's operations, with their definitions in torch.

A case returns its graphs and a reference. That is given a float64 value for each tensor that no graph writes. It adds
the results, and may replace an input. Only the references need torch.
"""

from functools import partial

from pycudnn import cudnn
from pycudnn.cudnn import Convolution, Graph, Matmul, Normalization, Pointwise, Reduction, Resample, Statistics
from tests.support.graphs import tensor

IMAGES = (4, 32, 10, 12)
CHANNELS = (1, 32, 1, 1)
# Far from the defaults, so that it shows if cuDNN does not get them.
EPS, MOMENTUM = 0.5, 0.25


def hidden(like, dtype="float32"):
    return tensor(like.shape, dtype, like.channels_last, virtual=True)


def gradients(torch, function, dy, *inputs):
    return torch.autograd.functional.vjp(function, inputs, dy)[1]


def normalization(direction, mode, dtype="float16", channels_last=True, shape=IMAGES, running=False, relu=False):
    spatial = tuple(range(2, len(shape)))
    axes = {"batch": (0, *spatial), "instance": spatial}.get(mode, (1, *spatial) if shape[2:] == (1, 1) else (1,))
    data = partial(tensor, shape, dtype, channels_last)
    parameter = partial(tensor, (1, shape[1], *(1 for _ in spatial)), "float32", channels_last)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    x, y, dx, weight, bias, dweight, dbias = data(), data(), data(), *(parameter() for _ in range(4))
    mean, inv_std, *moving = (tensor(kept, "float32", channels_last) for _ in range(6))
    named = {"mean": mean, "inv_std": inv_std} if direction != "inference" else {}
    if direction == "backward":
        named |= {"dy": y, "dx": dx, "dweight": dweight, "dbias": dbias}
    else:
        named |= {"y": hidden(y) if relu else y, "bias": bias}
    if mode == "rms":
        named |= dict.fromkeys(("mean", "bias", "dbias"))
    if running:
        named |= zip(("running_mean", "running_var", "new_running_mean", "new_running_var"), moving, strict=True)
    operation = Normalization(direction, mode, x=x, weight=weight, eps=EPS, momentum=MOMENTUM, **named)

    def reference(torch, of):
        def normalized(values, scale, shift):
            of[mean] = values.mean(axes, keepdim=True) * (mode != "rms")
            of[inv_std] = ((values - of[mean]).square().mean(axes, keepdim=True) + EPS).rsqrt()
            return (values - of[mean]) * of[inv_std] * scale + shift

        inputs = of[x], of[weight], of.get(bias, torch.zeros(bias.shape).double())
        if direction == "backward":
            of[dx], of[dweight], of[dbias] = gradients(torch, normalized, of[y], *inputs)
        else:
            of[y] = normalized(*inputs).clamp(min=0 if relu else -torch.inf)
        if running:
            of[moving[2]] = of[moving[0]].lerp(of[mean], MOMENTUM)
            of[moving[3]] = of[moving[1]].lerp(of[x].var(axes, keepdim=True), MOMENTUM)

    return [Graph([operation, Pointwise("relu", [operation.result], y)] if relu else [operation])], reference


def pooling(direction, mode, dtype="float16", channels_last=True, shape=IMAGES, padding=1, window=None):
    rank = len(shape) - 2
    window, stride = window or (2, 3, 2)[-rank:], (1, 2, 2)[-rank:]
    pairs = [(padding, padding)] * rank if isinstance(padding, int) else padding
    sizes = [(size + sum(pair) - w) // s + 1 for size, pair, w, s in zip(shape[2:], pairs, window, stride, strict=True)]
    x, dx = (tensor(shape, dtype, channels_last) for _ in range(2))
    y, dy, where = (tensor((*shape[:2], *sizes), each, channels_last) for each in (dtype, dtype, "int8"))
    index = (direction, mode, channels_last) == ("backward", "max", True)
    pool = partial(Resample, mode=mode, window=window, stride=stride, padding=padding, index=where if index else None)
    operations = [pool("forward", x=x, y=y)] if direction == "forward" or index else []
    if direction == "backward":
        operations.append(pool("backward", dy=dy, dx=dx, **({"x": x, "y": y} if not channels_last else {})))

    def reference(torch, of):
        def windows(values, filling):
            values = torch.nn.functional.pad(values, [each for pair in pairs[::-1] for each in pair], value=filling)
            for axis in range(rank):
                values = values.unfold(2 + axis, window[axis], stride[axis])
            return values.flatten(-rank)

        def pooled(values):
            if mode == "max":
                return windows(values, -torch.inf).amax(-1)
            counted = windows(torch.ones_like(values), mode == "average")
            return windows(values, 0).sum(-1) / counted.sum(-1)

        # No two of a plane are equal, and most are below a padding of zeros.
        of[x] = torch.rand(shape).flatten(2).argsort().reshape(shape).double() - 100
        of[y] = pooled(of[x])
        if direction == "backward":
            (of[dx],) = gradients(torch, pooled, of[dy], of[x])

    return [Graph([each]) for each in operations], reference


REDUCTIONS = {
    "add": lambda values: values.sum(-1),
    "min": lambda values: values.amin(-1),
    "max": lambda values: values.amax(-1),
    "amax": lambda values: values.abs().amax(-1),
}


def reduction(mode, after_relu=False, shape=CHANNELS):
    x, y = tensor((2, 32, 3, 4)), tensor(shape, "float32")
    operations = [Pointwise("relu", [x], hidden(x))] if after_relu else []
    operations.append(Reduction(mode, operations[0].result if after_relu else x, y))

    def reference(torch, of):
        # Some channels are all negative and some all positive, which shows a wrong starting value.
        of[x] = of[x] + torch.arange(32).reshape(CHANNELS) % 3 * 2.25 - 2.25
        values = (of[x].relu() if after_relu else of[x]).transpose(0, 1).reshape(shape[1], -1)
        of[y] = REDUCTIONS[mode](values).reshape(shape)

    return [Graph(operations)], reference


def product_of_rows():
    a, b, y = (
        tensor((1, 32, 8), "float16", False),
        tensor((1, 8, 8), "float16", False),
        tensor((1, 32, 1), "float32", False),
    )
    product = Matmul(a, b, hidden(a))

    def reference(torch, of):
        of[y] = (of[a] @ of[b]).prod(-1, keepdim=True)

    return [Graph([product, Reduction("mul", product.result, y)])], reference


def matmul(dtype, result_dtype=None, batch_of_b=3, bias=False):
    a = tensor((3, 48, 64), dtype, False)
    b = cudnn.Tensor((batch_of_b, 64, 32), (64 * 32, 1, 64), dtype)
    c, shift = (tensor(shape, result_dtype or dtype, False) for shape in ((3, 48, 32), (1, 1, 32)))
    product = Matmul(a, b, hidden(c) if bias else c)

    def reference(torch, of):
        of[c] = of[a] @ of[b] + of.get(shift, 0)

    return [Graph([product, Pointwise("add", [product.result, shift], c)] if bias else [product])], reference


def convolution(dtype, result_dtype=None, statistics=False, scaled=False, bias_dtype=None):
    x, w, y = tensor(IMAGES, dtype), tensor((32, 32, 3, 3), dtype), tensor(IMAGES, result_dtype or dtype)
    total, squares, scale = (tensor(shape, "float32") for shape in (CHANNELS, CHANNELS, (1, 1, 1, 1)))
    bias, sums = tensor(CHANNELS, bias_dtype or dtype), hidden(y, "int32" if dtype == "int8" else "float32")
    operations = [Convolution("forward", x, w, sums if scaled or bias_dtype else y, padding=1)]
    if bias_dtype:
        operations.append(Pointwise("add", [sums, bias], y))
    if scaled:
        operations.append(Pointwise("mul", [sums, scale], y))
    if statistics:
        operations.append(Statistics(y, total, squares))

    def reference(torch, of):
        # Then y needs no rounding, so it does not matter whether the statistics are taken before or after that.
        of[x], of[w], of[scale] = of[x].sign(), of[w].sign(), torch.tensor(0.375).double().reshape(scale.shape)
        if bias_dtype:
            of[bias] = of[bias].round()
        of[y] = torch.nn.functional.conv2d(of[x], of[w], padding=1) * (of[scale] if scaled else 1) + of.get(bias, 0)
        of[total], of[squares] = (of[y].pow(power).sum((0, 2, 3), keepdim=True) for power in (1, 2))

    return [Graph(operations)], reference


def copied_sums():
    x, w, y = tensor(IMAGES, "int8"), tensor((32, 32, 3, 3), "int8"), tensor(IMAGES, "int32")
    sums = hidden(y, "int32")

    def reference(torch, of):
        of[y] = torch.nn.functional.conv2d(of[x], of[w], padding=1)

    return [Graph([Convolution("forward", x, w, sums, padding=1), Pointwise("identity", [sums], y)])], reference


def selection(comparison, logic=None):
    """Takes a where the condition holds, and c elsewhere."""
    a, b, c, y = (tensor(IMAGES) for _ in range(4))
    operations = [Pointwise(comparison, [a, b], hidden(y, "bool"))]
    if logic in ("logical_and", "logical_or"):
        operations.append(Pointwise("cmp_gt", [a, c], hidden(y, "bool")))
    if logic:
        operations.append(Pointwise(logic, [each.result for each in operations], hidden(y, "bool")))
    operations.append(Pointwise("binary_select", [a, c, operations[-1].result], y))

    def reference(torch, of):
        holds = getattr(torch, comparison.removeprefix("cmp_").replace("neq", "ne"))(of[a], of[b])
        if logic:
            holds = getattr(torch, logic)(holds, *([of[a] > of[c]] if c in operations[1].inputs else []))
        of[y] = of[a].where(holds, of[c])

    return [Graph(operations)], reference


def mask():
    a, b, y = tensor(IMAGES), tensor(IMAGES), tensor(IMAGES, "bool")

    def reference(torch, of):
        of[y] = (of[a] > of[b]).double()

    return [Graph([Pointwise("cmp_gt", [a, b], y)])], reference


ROWS, VOLUMES = (24, 64, 1, 1), (2, 16, 4, 5, 6)
POOLINGS = [
    (mode, direction, suffix, form)
    for mode in ("max", "average", "average_exclude_padding")
    for direction in ("forward", "backward")
    for suffix, form in {"": (), "_contiguous": ("float32", False)}.items()
]
CASES = {
    **{
        f"{mode}_norm_{direction}": partial(normalization, direction, mode, shape=shape)
        for mode, shape in {"batch": IMAGES, "instance": IMAGES, "layer": ROWS, "rms": ROWS}.items()
        for direction in ("forward", "inference", "backward")
        if (mode, direction) != ("batch", "inference")
    },
    "batch_norm_running": partial(normalization, "forward", "batch", running=True),
    "batch_norm_running_contiguous": partial(normalization, "forward", "batch", "float32", False, running=True),
    "batch_norm_backward_contiguous": partial(normalization, "backward", "batch", "float32", False),
    "batch_norm_relu": partial(normalization, "forward", "batch", "bfloat16", relu=True),
    "layer_norm_of_pixels": partial(normalization, "forward", "layer", "bfloat16"),
    **{
        f"{mode}_{direction}{suffix}": partial(pooling, direction, mode, *form)
        for mode, direction, suffix, form in POOLINGS
    },
    "max_of_the_largest_window": partial(pooling, "backward", "max", shape=(4, 32, 8, 16), padding=0, window=(8, 16)),
    "max_float64": partial(pooling, "backward", "max", "float64", False),
    "max_int8": partial(pooling, "forward", "max", "int8"),
    "max_of_volumes": partial(pooling, "forward", "max", "bfloat16", shape=VOLUMES),
    "max_int8_contiguous": partial(pooling, "forward", "max", "int8", False),
    **{
        f"uneven_{mode}_{direction}{suffix}": partial(pooling, direction, mode, *form, padding=((2, 0), (0, 1)))
        for mode, direction, suffix, form in POOLINGS
        if (mode, suffix) != ("average", "_contiguous")
    },
    **{f"reduce_{mode}": partial(reduction, mode) for mode in REDUCTIONS},
    "reduce_to_one_element": partial(reduction, "amax", shape=(1, 1, 1, 1)),
    "reduce_after_relu": partial(reduction, "add", after_relu=True),
    "reduce_mul_after_matmul": product_of_rows,
    **{f"matmul_{dtype}": partial(matmul, dtype) for dtype in ("float16", "bfloat16", "float32")},
    "matmul_broadcast": partial(matmul, "float16", batch_of_b=1),
    "matmul_bias": partial(matmul, "bfloat16", bias=True),
    "matmul_int8": partial(matmul, "int8", "int32"),
    **{f"matmul_{dtype}": partial(matmul, dtype, "bfloat16") for dtype in ("float8_e4m3fn", "float8_e5m2")},
    "statistics": partial(convolution, "float16", statistics=True),
    "statistics_bfloat16": partial(convolution, "bfloat16", statistics=True),
    **{f"convolution_int8_to_{dtype}": partial(convolution, "int8", dtype) for dtype in ("int8", "int32", "float32")},
    "convolution_int8_bias_to_int8": partial(convolution, "int8", bias_dtype="float32"),
    "convolution_int8_bias_to_int32": partial(convolution, "int8", "int32", bias_dtype="int32"),
    "convolution_int8_identity": copied_sums,
    "convolution_int8_scaled": partial(convolution, "int8", "float16", scaled=True),
    "convolution_float8": partial(convolution, "float8_e4m3fn", scaled=True),
    **{f"select_{each}": partial(selection, f"cmp_{each}") for each in ("eq", "neq", "ge", "lt")},
    "select_and": partial(selection, "cmp_le", "logical_and"),
    "select_or": partial(selection, "cmp_gt", "logical_or"),
    "select_not": partial(selection, "cmp_gt", "logical_not"),
    "mask": mask,
}
