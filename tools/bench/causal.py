"""Measures the causal convolution: bfloat16, width 4, bias and SiLU. docs/performance.md has the results.

python -m tools.bench.causal passes         # forward and backward, in floors; --fla adds fla-core's
python -m tools.bench.causal decode         # the host's and the GPU's time for one step
python -m tools.bench.causal models         # a training step of transformers' models, against their own fallback
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import pycudnn.torch
from tools.bench import measuring
from tools.bench.measuring import Operands
from tools.bench.rivals import Rival, race
from tools.data import results
from tools.data.results import Row

WIDTH = 4
# (batch, tokens, channels)
SHAPES = ((4, 4096, 8192), (8, 2048, 1792))
CASES = ("channels-last", "contiguous", "seq_idx", "cu_seqlens")
_MEAN_PACKED_LENGTH = 500
_TRAINING_SIZES = {"hidden_size": 2048, "num_hidden_layers": 4, "vocab_size": 8192}


def _random(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def operand_sets(shape: tuple[int, int, int], case: str) -> list[Operands]:
    batch, length, channels = (1, shape[0] * shape[1], shape[2]) if case == "cu_seqlens" else shape
    shared = {"weight": _random(channels, WIDTH), "bias": _random(channels)}
    starts = torch.rand(batch, length, device="cuda") < 1 / _MEAN_PACKED_LENGTH
    if case == "seq_idx":
        shared[case] = starts.cumsum(1).int()
    elif case == "cu_seqlens":
        shared[case] = torch.cat([starts.new_zeros(1), starts[0].nonzero()[:, 0], starts.new_ones(1) * length]).int()

    def stream() -> Any:
        return _random(batch, channels, length) if case == "contiguous" else _random(batch, length, channels).mT

    count = 3 * measuring.l2_bytes() // (4 * batch * length * channels) + 1
    return [shared | {"x": stream(), "dy": stream()} for _ in range(count)]


def forward(operands: Operands) -> Any:
    return pycudnn.causal_conv1d(**{name: each for name, each in operands.items() if name != "dy"}, activation="silu")


def backward(operands: Operands) -> Any:
    return pycudnn.causal_conv1d_backward(**operands, activation="silu")


def floors(sets: list[Operands]) -> tuple[float, float]:
    """The times of elementwise kernels that move as many bytes as the two passes."""
    moves: tuple[Callable[[Operands], Any], ...] = (lambda t: -t["x"], lambda t: t["x"] + t["dy"])
    one, two = (measuring.device_time(move, sets) for move in moves)
    return one, two


def _fla_times(sets: list[Operands]) -> tuple[float, float]:
    from fla.modules.causal_conv1d import causal_conv1d

    def call(operands: Operands, with_gradients: bool) -> Any:
        leaves = [each.detach().requires_grad_() for each in (operands["x"].mT, operands["weight"], operands["bias"])]
        y, _ = causal_conv1d(*leaves, activation="silu")
        return torch.autograd.grad(y, leaves, operands["dy"].mT) if with_gradients else y

    alone, both = (measuring.device_time(partial(call, with_gradients=each), sets) for each in (False, True))
    return alone, both - alone


def passes(with_fla: bool) -> Iterator[Row]:
    for shape in SHAPES:
        for case in CASES:
            sets = operand_sets(shape, case)
            times = {"pycudnn": (measuring.device_time(forward, sets), measuring.device_time(backward, sets))}
            times |= {"fla-core": _fla_times(sets)} if with_fla and case == CASES[0] else {}
            least = floors(sets)
            for name, (forward_us, backward_us) in times.items():
                ratios = {"forward": forward_us / least[0], "backward": backward_us / least[1]}
                yield {"shape": shape, "case": case, "library": name, **ratios}
            measuring.free_old_graphs()


def decode() -> Iterator[Row]:
    image, filters, channels = _random(2, 16, 8, 8), _random(16, 16, 3, 3), 8192
    weight, bias = _random(channels, WIDTH), _random(channels)

    def step(t: Operands) -> Any:
        return pycudnn.torch.causal_conv1d_update(t["x"], t["state"], weight, bias, "silu")

    # transformers keeps a column more than the step needs.
    for batch, columns in ((1, WIDTH), (128, WIDTH), (128, WIDTH - 1)):
        sets = [{"x": _random(batch, channels, 1), "state": _random(batch, channels, columns)} for _ in range(16)]
        rivals = {
            "torch": Rival(partial(torch.nn.functional.conv2d, image, filters)),
            "step": Rival(partial(step, sets[0])),
        }
        host = {
            f"{name}_host_us": 1e6 * each.seconds for name, each in race(rivals, 21, 0.004, wait_for_gpu=False).items()
        }
        # The state and the token are each read once and written once.
        whole = [{"both": torch.cat([each["state"], each["x"]], 2)} for each in sets]
        copy_us = measuring.device_time(lambda t: t["both"].neg_(), whole)
        yield {
            "batch": batch,
            "channels": channels,
            "columns": columns,
            "us": measuring.device_time(step, sets),
            "copy_us": copy_us,
            **host,
        }


def language_model(name: str, hidden_size: int, **sizes: int) -> Any:
    """With random weights."""
    import transformers

    heads = {"num_attention_heads": max(hidden_size // 128, 2), "num_key_value_heads": 2}
    layers = sizes["num_hidden_layers"] - 1
    own: dict[str, Any] = {
        "mamba": {},
        "lfm2": {**heads, "intermediate_size": 4 * hidden_size, "layer_types": ["conv"] * layers + ["full_attention"]},
        "qwen3_next": {
            **heads,
            "intermediate_size": 2 * hidden_size,
            "num_experts": 0,
            "linear_num_key_heads": max(hidden_size // 128, 1),
            "linear_num_value_heads": max(hidden_size // 64, 1),
            "layer_types": ["linear_attention"] * layers + ["full_attention"],
        },
    }[name]
    config = transformers.AutoConfig.for_model(name, hidden_size=hidden_size, **sizes, **own)
    return transformers.AutoModelForCausalLM.from_config(config)


def training_rivals(names: list[str]) -> dict[str, dict[str, Rival]]:
    tokens = torch.randint(_TRAINING_SIZES["vocab_size"], (4, 2048), device="cuda")
    with torch.device("cuda"):
        models = {name: language_model(name, **_TRAINING_SIZES).bfloat16() for name in names}
    modules = {name: sys.modules[type(model).__module__] for name, model in models.items()}
    fallbacks = {name: module.causal_conv1d_fn for name, module in modules.items()}
    pycudnn.torch.install_causal_conv1d(force=True)

    def step(model: Any) -> None:
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    return {
        name: {
            "torch": Rival(
                partial(step, model), partial(mock.patch.object, modules[name], "causal_conv1d_fn", fallbacks[name])
            ),
            "pycudnn": Rival(partial(step, model)),
        }
        for name, model in models.items()
    }


def models() -> Iterator[Row]:
    for name, pair in training_rivals(["lfm2", "qwen3_next"]).items():
        timings = race(pair, 5, 0.05)
        yield {"model": name, "torch_ms": 1e3 * timings["torch"].seconds, "speed_up": timings["pycudnn"].speed_up}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["passes", "decode", "models"])
    parser.add_argument("--fla", action="store_true", help="also time fla-core")
    results.add_flag(parser)
    arguments = parser.parse_args()
    measured = {"passes": passes(arguments.fla), "decode": decode(), "models": models()}[arguments.kind]
    rows = results.printed(measured)
    if arguments.record:
        results.record(f"causal {arguments.kind}", rows)


if __name__ == "__main__":
    main()
