"""This program runs small random models of transformers, with its own causal convolution and with pycudnn's."""

import inspect
import sys
from contextlib import contextmanager
from unittest import mock

import torch

import pycudnn.torch
from pycudnn.torch._causal import operators
from tests.support.frontend import serving
from tools.bench.causal import language_model

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 101}
MODELS = {
    "mamba": ("mamba", {}),
    "gelu": ("mamba", {"hidden_act": "gelu"}),
    "wide": ("mamba", {"conv_kernel": 33}),
    "qwen3_next": ("qwen3_next", {}),
    "lfm2": ("lfm2", {}),
}


def results(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    greedy = model.generate(tokens[:, :5], max_new_tokens=6, min_new_tokens=6, do_sample=False)
    return output.logits, [each.grad.clone() for each in model.parameters() if each.grad is not None], greedy


@contextmanager
def own_convolution(model):
    """Has a model run the code that transformers falls back on, which its decorator keeps."""
    module = sys.modules[type(model).__module__]
    own = {name: inspect.unwrap(getattr(module, name)) for name in ("causal_conv1d_fn", "causal_conv1d_update")}
    with mock.patch.multiple(module, **own):
        yield


def check(model, tokens, expected, uses_kernels):
    with (
        mock.patch.object(operators.update, "unrecorded", wraps=operators.update.unrecorded) as step,
        mock.patch.object(operators.backward, "unrecorded", wraps=operators.backward.unrecorded) as backward,
    ):
        torch.testing.assert_close(results(model, tokens), expected, rtol=1e-3, atol=1e-4)
    assert step.called == backward.called == uses_kernels


def check_export(model, tokens):
    program = torch.export.export(model, (tokens,), {"use_cache": False})
    assert not [node for node in program.graph.nodes if "pycudnn" in str(node.target)]
    found, expected = (each(tokens, use_cache=False).logits for each in (program.module(), model))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def check_ids_with_a_cache(model, tokens):
    """The model puts zeros before a prompt that is shorter than its filter, and its cache before later tokens."""
    ids = torch.zeros_like(tokens, dtype=torch.int32)
    first = model(tokens[:, :2], seq_idx=ids[:, :2], use_cache=True)
    rest = model(tokens[:, 2:], seq_idx=ids[:, 2:], past_key_values=first.past_key_values, use_cache=True)
    found, expected = torch.cat([first.logits, rest.logits], 1), model(tokens, use_cache=False).logits
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def check_packing(model, device):
    """LFM2's attention sees to packing by the positions, and its convolution by seq_idx."""
    lengths = [7, 2, 11]
    parts = [torch.randint(3, 101, (1, length), device=device) for length in lengths]
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    ids = ((positions == 0).cumsum(1) - 1).int()
    packed = model(torch.cat(parts, 1), position_ids=positions, seq_idx=ids, use_cache=False).logits
    expected = torch.cat([model(part, use_cache=False).logits for part in parts], 1)
    torch.testing.assert_close(packed, expected, rtol=1e-3, atol=1e-5)

    layer = next(each for each in model.modules() if type(each).__name__ == "Lfm2ShortConv")
    hidden = 100 * torch.randn(1, sum(lengths), SMALL["hidden_size"], device=device)
    expected = torch.cat([layer(part) for part in hidden.split(lengths, 1)], 1)
    program = torch.export.export(layer, (hidden,), {"seq_idx": ids})
    assert not [node for node in program.graph.nodes if "pycudnn" in str(node.target)]
    for run in (program.module(), torch.compile(layer, backend="eager", fullgraph=True)):
        torch.testing.assert_close(run(hidden, seq_idx=ids), expected, rtol=1e-3, atol=1e-5)


def main(order, device):
    if order == "package_first":
        assert pycudnn.torch.install_causal_conv1d()
    models = {
        key: language_model(name, **SMALL, **changes).to(device).eval() for key, (name, changes) in MODELS.items()
    }
    tokens, expected = torch.randint(3, 101, (2, 11), device=device), {}
    for key, model in models.items():
        with own_convolution(model):
            expected[key] = results(model, tokens)
    if order == "model_first":
        assert pycudnn.torch.install_causal_conv1d()
    for key, model in models.items():
        check(model, tokens, expected[key], uses_kernels=key != "wide")
    check_export(models["lfm2"], tokens)
    check_ids_with_a_cache(models["lfm2"], tokens)
    check_packing(models["lfm2"], device)


if __name__ == "__main__":
    with serving(sys.argv[2]):
        main(*sys.argv[1:])
