"""Times norm layers of real models against the memory floor and against PyTorch, with default options on both sides.

    python -m tools.bench.norms                          # every layer, in four formats
    python -m tools.bench.norms --layer 128x256 --format bfloat16-channels_last

The floor is a copy of three times x for the forward pass, and of five times x for the backward pass.
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch.nn import functional

# Measure this checkout, whatever is installed.
import pycudnn.torch
from tools.bench import measuring
from tools.data import results
from tools.data.results import Row

FORMATS = ("bfloat16-channels_last", "bfloat16-contiguous", "float16-channels_last", "float32-contiguous")
# From this many bytes of x on, a layer is large: several times the L2 cache passes in each direction.
LARGE_BYTES = 64 << 20


class Layer(NamedTuple):
    model: str
    kind: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.kind} {'x'.join(map(str, self.shape))}"


def _layers(model: str, kind: str, batch: int, *sizes: Sequence[int]) -> list[Layer]:
    return [Layer(model, kind, (batch, *each)) for each in sizes]


_RESNET = (64, 112, 112), (256, 56, 56), (128, 28, 28), (1024, 14, 14), (256, 14, 14), (512, 7, 7)
LAYERS = (
    *_layers("resnet50", "batch", 128, *_RESNET, (64, 56, 56), (512, 28, 28), (2048, 7, 7)),
    *_layers("resnet50", "batch", 16, *_RESNET),
    *_layers("mobilenetv2", "batch", 128, (96, 112, 112), (144, 56, 56), (24, 56, 56), (576, 14, 14), (64, 14, 14)),
    *_layers("inception_v3", "batch", 128, (32, 149, 149), (192, 17, 17)),
    *_layers("shufflenet_v2", "batch", 256, (58, 28, 28)),
    *_layers("detector", "batch", 2, (256, 200, 334), (1024, 50, 84)),
    *_layers("mlp", "batch", 512, (2048,)),
    *_layers("decoder", "group", 1, (128, 1024, 1024), (512, 256, 256), (512, 64, 64)),
    *_layers("diffusion_unet", "group", 2, (320, 64, 64), (1280, 16, 16)),
    *_layers("diffusion_unet", "group", 32, (320, 64, 64), (640, 32, 32), (1280, 8, 8)),
    *_layers("unet3d", "instance", 2, (32, 128, 128, 128), (128, 32, 32, 32), (256, 16, 16, 16)),
)


def _enabled(name: str) -> AbstractContextManager[Any]:
    return pycudnn.torch.enable() if name == "us" else nullcontext()


def _normalized(name: str, layer: Layer, given: dict[str, Any]) -> Any:
    """A batch norm is torch's function under `enable`. The others are ours, since torch's would change the layout."""
    x, weight, bias = given["x"], given["weight"], given["bias"]
    namespace = pycudnn.torch if name == "us" else functional
    if layer.kind == "group":
        return namespace.group_norm(x, 32, weight, bias)
    if layer.kind == "instance":
        return namespace.instance_norm(x, None, None, weight, bias)
    with _enabled(name):
        return functional.batch_norm(x, given["running_mean"], given["running_var"], weight, bias, training=True)


def _operand_sets(layer: Layer, dtype: Any, layout: str) -> list[dict[str, Any]]:
    """torch's group norm wants its parameters in the dtype of x. Its other norms get float32, as under autocast."""
    count = min(3 * measuring.l2_bytes() // (2 * math.prod(layer.shape) * dtype.itemsize) + 1, measuring.MOST_SETS)
    vectors = torch.rand(4, layer.shape[1], device="cuda").to(dtype if layer.kind == "group" else torch.float32)
    shared = dict(zip(("weight", "bias", "running_mean", "running_var"), map(torch.clone, vectors), strict=True))
    shared["weight"].requires_grad_(), shared["bias"].requires_grad_()

    def image() -> Any:
        axis = -1 if layout == "channels_last" else 1
        return torch.randn(layer.shape, dtype=dtype, device="cuda").movedim(1, axis).contiguous().movedim(axis, 1)

    return [{"x": image().requires_grad_(), "dy": image(), **shared} for _ in range(count)]


def _gradients(name: str, given: dict[str, Any]) -> Any:
    inputs = given["x"], given["weight"], given["bias"]
    with _enabled(name):
        return torch.autograd.grad(given[name], inputs, given["dy"], retain_graph=True)


def measured(layer: Layer, format_name: str) -> Row:
    dtype, layout = format_name.split("-")
    names = "us", "torch_us"
    # A backward pass runs on the stream of its forward pass.
    with torch.cuda.stream(measuring.side_stream()):
        sets = _operand_sets(layer, getattr(torch, dtype), layout)
        forwards = {name: partial(_normalized, name, layer) for name in names}
        _gradients("us", sets[0] | {"us": forwards["us"](sets[0])})
        pycudnn.wait_for_builds()
        for given in sets:
            given |= {name: forward(given) for name, forward in forwards.items()}
        ours, theirs = ((sets[0][name], *_gradients(name, sets[0])) for name in names)
        difference = max(
            float((a - b).detach().float().norm() / b.detach().float().norm())
            for a, b in zip(ours, theirs, strict=True)
        )
    with torch.no_grad():
        passes = {"forward": measuring.device_times(forwards, sets)}
    passes["backward"] = measuring.device_times({name: partial(_gradients, name) for name in names}, sets)
    x = sets[0]["x"]
    row: Row = {"layer": str(layer), "format": format_name, "is_large": x.nbytes >= LARGE_BYTES}
    for (name, times), moves in zip(passes.items(), (3, 5), strict=True):
        times["floor_us"] = measuring.copy_time([{str(at): x for at in range(moves)}] * len(sets))
        row |= {f"{name}_{key}": time for key, time in times.items()}
    ours_us, torch_us, floor_us = (row[f"forward_{key}"] + row[f"backward_{key}"] for key in (*names, "floor_us"))
    measuring.free_old_graphs()
    return row | {"floors": ours_us / floor_us, "speed_up": torch_us / ours_us, "difference": difference}


def summary(rows: Sequence[Row]) -> Iterator[str]:
    for format_name in dict.fromkeys(row["format"] for row in rows):
        speed_ups = [row["speed_up"] for row in rows if row["format"] == format_name]
        yield f"{format_name}: mean speed-up {geometric_mean(speed_ups):.2f}x, least {min(speed_ups):.2f}x"
        if floors := [row["floors"] for row in rows if row["format"] == format_name and row["is_large"]]:
            yield f"{format_name}: large layers take {geometric_mean(floors):.2f} floors, at most {max(floors):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer", default="", help="only those whose name or model has this text")
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    results.add_flag(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU and a CUDA build of torch")
    if not (layers := [each for each in LAYERS if arguments.layer in f"{each.model} {each}"]):
        parser.error(f"no layer matches {arguments.layer!r}")
    print(results.setting(), flush=True)
    rows = results.printed(measured(layer, name) for name in arguments.format for layer in layers)
    print(*summary(rows), sep="\n")
    if wrong := sum(not row["difference"] < 0.02 for row in rows):
        sys.exit(f"{wrong} layers differ from PyTorch")
    if arguments.record:
        results.record("norms", rows)


if __name__ == "__main__":
    main()
