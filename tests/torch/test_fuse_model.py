"""A fused model in the place of its original: arguments, attributes, hooks, modes and other compilers."""

import copy
import inspect
import io
import threading
import warnings
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.testing import assert_close

import pycudnn.torch
from pycudnn import ArgumentError
from pycudnn.torch._fusion import backend, tracing
from tests.support.frontend import counting, only_pycudnn
from tests.support.fusion import Block, Wired, assert_same, fuse, images, listed, prepared
from tests.support.torch_on_host import on_the_host_device


@pytest.fixture
def block(device):
    """Gives a model, an input, and the fused model."""
    model, x = prepared(Block(nn.ReLU()), device), images(device)
    return model, x, fuse(model, x)


@pytest.fixture
def traces():
    """Gives a mock that is called for each graph with a convolution."""
    with mock.patch.object(backend, "rewrite", wraps=backend.rewrite) as rewrite:
        yield rewrite


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_it_has_the_models_class_attributes_and_state(device):
    class Model(Block):
        def forward(self, pixels, twice=False, *, mask=None):
            y = super().forward(pixels) * (2 if twice else 1)
            return y if mask is None else y * mask

        def generate(self, pixels):
            return self(self(pixels))

    model, x = prepared(Model(nn.ReLU()), device), images(device)
    model.config = {"crop": 0.95}
    fused = fuse(model, pixels=x)
    assert isinstance(fused, Model)
    assert (fused.config, inspect.signature(fused.forward)) == (model.config, inspect.signature(model.forward))
    assert_close(fused.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [name for name, _ in fused.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert_same(fused, model, x, twice=True, mask=x > 0)
    with only_pycudnn(), torch.no_grad():
        assert_close(fused.generate(x), model.generate(x))


def test_fusing_changes_neither_the_model_nor_the_examples_nor_the_random_numbers(device):
    def wiring(s, x):
        s.calls += 1
        return s.m(s.a(x.mul_(2))) * torch.rand_like(x)

    model, x = prepared(Wired(wiring), device), images(device, (1, 8, 6, 6))
    before = copy.deepcopy((model.state_dict(), x))
    torch.manual_seed(1)
    fused, drawn = fuse(model, x), torch.rand(3, device=device)
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand(3, device=device))
    assert fused.calls == 0
    fused.half().a.weight.zero_()
    assert_close((model.state_dict(), x), before, rtol=0, atol=0)
    assert all(each.requires_grad for each in model.parameters())


def test_examples_inside_other_objects_are_not_changed_either():
    def wiring(s, batch, cache, _lock):
        cache.frames.append(batch.pop("x").mul_(2))
        return s.m(s.a(cache.frames[-1]))

    x = images("cpu")
    batch, cache = UserDict(x=x.clone()), SimpleNamespace(frames=[x])
    fused = fuse(prepared(Wired(wiring), "cpu"), batch, cache, threading.Lock())
    assert (len(fused.fusions), len(cache.frames)) == (1, 1)
    assert torch.equal(batch["x"], x)


def test_the_model_may_lose_a_parametrization_after_fusing():
    model, x = Wired(lambda s, x: s.m(s.a(x))), images("cpu")
    nn.utils.parametrizations.weight_norm(model.a)
    fused = fuse(prepared(model, "cpu"), x)
    nn.utils.parametrize.remove_parametrizations(model.a, "weight")
    assert_same(fused, model, x)
    assert listed(fused) == ["a: conv + batch norm"]


def test_a_failed_assertion_is_an_assertion_error():
    # pytest would rewrite the statement.
    exec("def wiring(s, x):\n    assert x.max() < 50, 'too large'\n    return s.m(s.a(x))", names := {})
    fused = fuse(prepared(Wired(names["wiring"]), "cpu"), images("cpu"))
    with pytest.raises(AssertionError, match="too large"), torch.no_grad():
        fused(images("cpu") + 100)


def test_printing_gives_totals_and_reasons(device):
    model = prepared(nn.Sequential(Block(nn.ReLU()), nn.Conv2d(8, 8, 1), nn.Tanh()), device)
    assert str(fuse(model, images(device))).splitlines() == [
        "FusedModel with 2 fusions: 2 batch norms, 1 residual, 2 activations",
        "  0.depthwise: conv + batch norm + relu",
        "  0.project.0: conv + batch norm + residual + relu",
        "1 convolution left alone",
        "  1: the tanh that follows it cannot be fused",
    ]


def test_a_hook_on_a_part_runs_whenever_it_is_added(block):
    model, x, fused = block
    handles = [each.depthwise.register_forward_hook(lambda _, __, y: y.abs()) for each in (model, fused)]
    assert_same(fused, model, x)
    assert [each.layer for each in fused.skipped] == ["depthwise"]
    for handle in handles:
        handle.remove()
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        assert_same(fused, model, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hooks_and_closures_work_on_the_copy_and_report_to_the_outside(device):
    class Recorder:
        def keep(self, _module, _inputs, y):
            self.latest = y

    model, x, recorder = prepared(Wired(None), device), images(device), Recorder()
    model.a.register_forward_hook(lambda _, __, y: setattr(model, "kept", y))
    model.wiring = lambda s, x: s.m(s.a(x)) * s.kept + s.n(model.b(x))
    model.register_forward_hook(recorder.keep)
    nn.utils.weight_norm(model.b)
    fused = fuse(model, x)
    expected = model(2 * x)
    model.b.bias.data.zero_(), model(x)
    y = fused(2 * x)
    assert recorder.latest is y
    assert_close(y, expected)


def test_a_function_that_reaches_the_model_by_a_global_name_is_refused():
    model = prepared(Wired(None), "cpu")
    model.wiring = eval("lambda _, x: net.a(x)", {"net": model})
    with pytest.raises(ArgumentError, match="through the global name 'net'"):
        fuse(model, images("cpu"))


def test_a_forward_method_that_was_replaced_on_the_instance_is_the_one_that_runs(device):
    model, x = prepared(Wired(None), device), images(device)
    model.m.forward = nn.Identity().forward
    model.forward = partial(lambda s, x: s.m(s.a(x)).relu(), model)
    fused = fuse(model, x)
    assert listed(fused) == ["a: conv + relu"]
    assert_same(fused, model, x)


@pytest.mark.parametrize(
    "change",
    [
        lambda each: setattr(each.norm, "forward", nn.Identity().forward),
        lambda each: setattr(each.norm, "eps", 0.5),
        lambda each: setattr(each, "activation", nn.Tanh()),
        lambda each: each.project.append(nn.Tanh()),
        lambda each: each.norm.train(),
    ],
    ids=["forward", "number", "module", "appended", "training"],
)
def test_a_part_may_be_changed_after_fusing(block, change):
    model, x, fused = block
    assert_same(fused, model, x)
    change(fused), change(model)
    assert_same(fused, model, x)


def test_mistakes_are_named(block):
    model, x, fused = block
    with pytest.raises(ArgumentError, match="cannot be trained"):
        fused.train()
    with pytest.raises(ArgumentError, match="example inputs"):
        fuse(model)
    with pytest.raises(TypeError, match="not a method"):
        fuse(model.forward, x)
    with pytest.raises(ArgumentError, match="TorchScript"):
        fuse(torch.jit.ScriptModule(), x)
    model.lock = threading.Lock()
    with pytest.raises(ArgumentError, match="a copy of the model"):
        fuse(model, x)
    model.project[1].train()
    with pytest.raises(ArgumentError, match=r"model\.project\.1 is in training mode"):
        fuse(model, x)


def test_a_bad_input_raises_the_models_error_and_fusing_goes_on(block):
    model, x, fused = block
    for each in (fused, partial(fuse, model)):
        with pytest.raises(RuntimeError, match=r"^Given groups=8.* but got 3 channels"):
            each(x[:, :3])
    assert_same(fused, model, x[:1])
    assert len(fused.fusions) == 2


@pytest.mark.quick_when(device="cuda")
def test_new_sizes_and_inference_mode_need_no_trace(device, traces):
    layers = nn.Conv2d(8, 8, 3, 2, 1), nn.MaxPool2d(3, 2, 1), Block(nn.ReLU())
    model, x = prepared(nn.Sequential(*layers), device, torch.float32), images(device, (1, 8, 16, 16), torch.float32)
    fused = fuse(model, x)
    assert traces.call_count == 2
    for mode in (torch.no_grad, torch.inference_mode):
        for given in (x, *((batch, 8, 9 + batch, 30 - batch) for batch in (1, 2, 3, 20))):
            with mode():
                given = given if given is x else images(device, given, torch.float32)
                assert_close(fused(given), model(given), rtol=1e-4, atol=1e-4)
    assert traces.call_count == 2


def test_numbers_that_keep_changing_soon_need_no_trace(device, traces):
    def wiring(s, x, share):
        s.count += 1
        return s.m(s.a(x)).relu() * s.count + share

    model, x = prepared(Wired(wiring), device), images(device)
    model.count = 0
    fused = fuse(model, x, 0.5)
    for share in range(10):
        assert_same(fused, model, x, share=share / 8)
    assert (listed(fused), traces.call_count <= 7) == (["a: conv + batch norm + relu"], True)


def test_a_function_that_has_no_weights_is_not_traced_for_each_result(device):
    def positives(y):
        return [each * 2 for each in y.flatten()[:20].tolist() if each > 0]

    model = prepared(Wired(lambda s, x: positives(s.m(s.a(x)))), device)
    fused = fuse(model, images(device))
    with mock.patch.object(tracing, "MOST_TRACES", 1), warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            assert_same(fused, model, images(device))
    assert listed(fused) == ["a: conv + batch norm"]


def test_the_limit_on_traces_is_not_shared_with_torch_compile_and_warns():
    class Model(Block):
        def forward(self, x, name):
            y = super().forward(x) * len(name)
            return y if y.sum() > 0 else -y

    model, x, graphs = prepared(Model(nn.ReLU()), "cpu"), images("cpu"), []
    compiled = torch.no_grad()(torch.compile(model, backend=lambda module, _: graphs.append(module) or module))
    with torch._dynamo.config.patch(recompile_limit=2), mock.patch.object(tracing, "MOST_TRACES", 4):
        fused = fuse(model, x, "a")
        for name in ("bb", "ccc"):
            assert_same(fused, model, x, name=name)
        compiled(x, "a")
        assert graphs
        compiled(x, "bb"), compiled(x, "ccc")
        assert_same(fused, model, x, name="dddd")
        assert len(fused.fusions) == 2
        with pytest.warns(RuntimeWarning, match="has been traced 4 times"):
            assert_same(fused, model, x, name="eeeee")
        assert len(fuse(model, x, "eeeee").fusions) == 2


def test_threads_may_call_it_while_it_is_traced(block):
    model, x, fused = block
    inputs = [x, x[:1], x[..., :1], x.transpose(2, 3)] * 2
    with ThreadPoolExecutor(4) as pool:
        ours, theirs = pool.map(fused, inputs), pool.map(model, inputs)
    assert_close(list(ours), list(theirs))


def test_it_can_be_saved_copied_and_fused_again(device):
    model, x = prepared(nn.Sequential(Block(nn.SiLU()), nn.Tanh()), device), images(device)
    with torch.inference_mode():
        fused = fuse(model, x.clone())
    for each in (reloaded(fused), copy.deepcopy(fused).eval(), fuse(fused, x)):
        assert each.fusions == fused.fusions
        with only_pycudnn():
            assert_same(each, model, x)
    assert_same(fused[:1], model[:1], x)


def test_a_graph_module_is_fused_too(device):
    model, x = torch.fx.symbolic_trace(prepared(Block(nn.SiLU()), device)).eval(), images(device)
    fused = fuse(model, x)
    assert (len(fused.fusions), fused.code) == (2, model.code)
    assert_close(fused.state_dict(), model.state_dict())
    assert_same(copy.deepcopy(fused), model, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_can_be_compiled_exported_and_transformed(block):
    model, x, fused = block
    assert_same(torch.compile(fused, backend="eager", fullgraph=True), model, x)
    assert_same(torch.export.export(fused, (x,)).module(), model, x)
    assert_same(torch.jit.trace(fused, x, check_trace=False), model, x)
    assert_close(*(torch.func.jvp(each, (x,), (x,)) for each in (fused, model)))


def test_torch_fx_can_trace_it():
    model, x = prepared(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), "cpu"), images("cpu")
    assert_same(torch.fx.symbolic_trace(fuse(model, x)), model, x)


def test_a_tensor_subclass_keeps_its_meaning(block):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is torch.conv2d else result

    model, x, fused = block
    assert_same(fused, model, x.as_subclass(Doubling))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_transformer_gives_the_same_at_padded_positions(device):
    model = Wired(lambda s, x, padding: s.encoder(s.a(x).relu().mean(3).mT, src_key_padding_mask=padding))
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    inputs = images(device, dtype=torch.float32), torch.arange(12, device=device).view(2, 6) > 9
    fused = fuse(prepared(model, device, torch.float32), *inputs)
    with torch.inference_mode():
        assert_close(fused(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    assert listed(fused) == ["a: conv + relu"]


def test_gradients_pass_through_it(block):
    model, x, fused = block
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (fused, model)))
    fused.norm.weight.requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).sum(), each.norm.weight) for each in (fused, model)))


def test_under_autocast_it_is_as_near_float32_as_the_model_is(device):
    model, x = prepared(Block(nn.ReLU()), device, torch.float32), images(device, dtype=torch.float32)
    fused, exact = fuse(model, x), model(x)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        ours, theirs = fused(x), model(x)
    assert (ours.dtype, len(fused.fusions)) == (theirs.dtype, 2)
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


def test_it_follows_enable(block):
    model, x, fused = block
    with pycudnn.torch.enable(only=lambda problem: problem.groups > 1), counting() as counts, torch.no_grad():
        y = fused(x)
    assert counts == {"pycudnn": 1, "torch": 1}
    assert_close(y, model(x))


def _check_repeats():
    model, x = prepared(Block(nn.LeakyReLU(0.3)), "cpu", torch.float32), images("cpu", dtype=torch.float32)
    with on_the_host_device() as in_python, torch.no_grad():
        fused = fuse(model, x)
        with counting() as counts:
            assert_close([fused(x), fused(-x)], [model(x), model(-x)])
        assert (counts, in_python.call_count) == ({"pycudnn": 4, "torch": 0}, 2)


def test_a_repeated_layer_stays_in_c(sanitized):
    sanitized(_check_repeats)
