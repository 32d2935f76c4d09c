"""`explain` on CPU tensors: with no times, and on the host's kernels with a made-up clock."""

import copy
import html
import json
import random
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils.checkpoint import checkpoint

import pycudnn.torch
from pycudnn import _workloads
from pycudnn._engine.candidate import Choice
from pycudnn._gpu.launch.program import Program
from pycudnn.errors import ArgumentError, ArgumentTypeError, Error
from pycudnn.torch import explain
from pycudnn.torch._explain import measuring
from pycudnn.torch._state import STATE
from tests.support.command import command
from tests.support.explaining import UNet, assert_names_the_planted_copy
from tests.support.frontend import serving
from tests.support.torch_on_host import on_the_host_device


def small_net():
    return nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Dropout(), nn.GroupNorm(4, 16))


def image():
    return torch.randn(2, 16, 6, 6)


class Calling(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.net, self.function, self.steps, self.seen, self.total = small_net(), forward, 0, [], torch.zeros(())

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


class MadeUpClock:
    """torch takes 100 us for any operator, and 2 ms for a step."""

    name = "a made-up card"

    def __init__(self, enabled_us):
        self.enabled_us = enabled_us

    def on_device(self, work):
        us = 40.0 if STATE.settings.is_enabled else 100.0
        return work(), lambda: us

    def wall_us(self, work):
        work()
        return self.enabled_us if STATE.settings.is_enabled else 2000.0

    def bytes_per_us(self):
        return 1000.0

    def flops_per_us(self, dtype):
        return 1000.0


def with_the_clock(enabled_us=1000.0):
    return mock.patch.multiple(measuring, clock_for=lambda _: MadeUpClock(enabled_us), _MOST_STEPS=1)


MADE_UP_CHOICE = Choice("made:up,tile=4", Program())


def timed(model, x, enabled_us=1000.0, choice=MADE_UP_CHOICE):
    """The reference computes what the kernels would."""
    with serving("cpu"), with_the_clock(enabled_us), mock.patch.object(measuring, "_choice_for", return_value=choice):
        return explain(model, x)


def depthwise_net():
    return nn.Sequential(nn.Conv2d(4, 4, 3, groups=4, bias=False), nn.BatchNorm2d(4))


@pytest.fixture(scope="module")
def measured():
    return timed(depthwise_net(), torch.randn(2, 4, 8, 8))


def test_each_layer_has_both_times_and_the_floor(measured):
    conv, norm = measured.layers
    assert conv[:6] == ("0", "convolution", "2x4x8x8 * 4x1x3x3 groups 4 float32", 1, 200, 80)
    assert norm[:6] == ("1", "batch norm", "2x4x6x6 float32", 1, 200, 80)
    # Forward and filter gradient, of 2 * 288 * 9 operations each; and five times the 1,152 bytes of x.
    assert (conv.floor_us, norm.floor_us) == pytest.approx((2 * 5.184, 5 * 1.152))


def _check_algorithms():
    with on_the_host_device(), with_the_clock():
        measured = explain(depthwise_net(), torch.randn(2, 4, 8, 8))
        with torch.backends.cudnn.flags(enabled=False):
            assert {each.algorithm for each in explain(depthwise_net(), torch.randn(2, 4, 8, 8)).layers} == {"torch"}
    families = [name.partition(":")[0] for each in measured.layers for name in each[-2:]]
    assert families == ["depthwise", "depthwise", "norm", "norm"]


def test_the_algorithms_are_those_that_ran(sanitized):
    sanitized(_check_algorithms)


def test_the_text_ends_with_the_whole_step_and_the_line_to_type(measured):
    assert (measured.eager_us, measured.enabled_us, measured.untouched_share) == (2000, 1000, 0.8)
    text = str(measured)
    assert "Whole step: eager 2000.0 us, under enable() 1000.0 us, 2.00x\npycudnn does not touch 80%" in text
    assert "To save 1000.0 us in each step, as measured here:\n  pycudnn.torch.enable()" in text
    assert text.endswith('not measured here:\n  model = torch.compile(model, backend="pycudnn")')


def test_the_chart_is_to_scale(measured):
    page = measured._repr_html_()
    assert page.count('class="baseline" style="width:85.00%"') == page.count('class="best" style="width:34.00%"') == 2


@pytest.mark.parametrize("enabled_us", [1990.0, 2500.0])
def test_it_says_so_if_the_step_is_no_faster(enabled_us):
    text = str(timed(depthwise_net(), torch.randn(2, 4, 8, 8), enabled_us))
    assert "Nothing would be gained from enable()" in text
    assert "pycudnn.torch.enable()" not in text


def test_a_load_that_begins_halfway_is_reported_and_hides_no_gain():
    wall_us, slowdown = MadeUpClock.wall_us, [1]

    def loaded(self, work):
        slowdown[0] = 3 if STATE.settings.is_enabled else slowdown[0]
        return slowdown[0] * wall_us(self, work)

    with mock.patch.object(MadeUpClock, "wall_us", loaded), mock.patch.object(measuring, "native"):
        report = timed(depthwise_net(), torch.randn(2, 4, 8, 8))
    assert (report.eager_us, report.enabled_us) == (6000, 3000)
    assert "unsteady: the eager step took 2000.0 us at first, and 6000.0 us later" in str(report)


def test_layers_that_are_left_to_torch_count_as_untouched():
    report = timed(depthwise_net(), torch.randn(2, 4, 8, 8), choice=None)
    assert (report.layers[0].algorithm, report.untouched_share) == ("torch", 1)
    assert "Nothing would be gained from enable()" in str(report)


def test_a_model_without_such_layers_gains_nothing(tmp_path):
    report = explain(nn.Linear(3, 3), torch.randn(2, 3))
    assert (report.layers, str(report).splitlines()[-1]) == ([], "Nothing would be gained.")
    with pytest.raises(ArgumentError, match="no convolution"):
        report.save(tmp_path / "step.json")
    assert not list(tmp_path.iterdir())


def test_without_a_gpu_it_lists_the_choices_for_an_h100():
    report = explain(small_net(), image())
    assert [each[:2] for each in report.layers] == [("0", "convolution"), ("1", "batch norm"), ("3", "group norm")]
    assert {each[4:7] for each in report.layers} == {(None, None, None)}
    problem = pycudnn.Problem((2, 16, 6, 6), (16, 16, 1, 1), dtype="float32", bias=True)
    best = pycudnn.search(problem, pycudnn.Options(allow_tf32=True), device="described-h100")[0]
    assert report.layers[0].algorithm == best.name
    assert "Nothing was timed" in str(report)
    assert " us" not in str(report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, None])
def test_there_is_no_backward_pass_in_evaluation_or_without_gradients(mode):
    with (mode or torch.enable_grad)():
        report = explain(small_net().train(mode is not None), image())
    assert [(each.name, each.backward_algorithm) for each in report.layers] == [("0", None), ("1", None), ("3", None)]


def test_under_autocast_the_layers_have_its_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        conv = explain(small_net(), image()).layers[0]
    assert (conv.shape.split()[-1], bool(conv.backward_algorithm)) == ("bfloat16", True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_has_one_row_with_two_calls(reentrant):
    model = Calling(lambda self, x: checkpoint(self.net, x, use_reentrant=reentrant))
    conv, *others = explain(model, image().requires_grad_()).layers
    assert (conv.name, conv.calls, bool(conv.backward_algorithm), len(others)) == ("net.0", 2, True, 2)


def test_inputs_may_be_lists_and_keywords_and_only_a_loss_is_differentiated():
    def forward(self, images, *, model):
        return {"other": self.net[3](images[1]), "loss": model * self.net[0](images[0]).sum()}

    report = explain(Calling(forward), [image(), image()], model=2)
    assert {each.name: bool(each.backward_algorithm) for each in report.layers} == {"net.3": False, "net.0": True}


def test_it_names_the_module_that_changes_the_layout():
    x = image().contiguous(memory_format=torch.channels_last)
    assert explain(UNet(16, is_planted=False).eval(), x).layout_changes == []
    assert_names_the_planted_copy(explain(UNet(16, is_planted=True), x))


def meddling(self, x, notes):
    self.steps += 1
    self.seen.append(random.random() + np.random.rand())
    self.total += 1
    self.cache = x.mul_(2)
    notes.append(1)
    self.net[0].weight.data.add_(1)
    return self.net(x)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("is_enabled", [False, True])
def test_it_leaves_everything_as_it_was(error, is_enabled):
    def forward(self, *inputs):
        y = meddling(self, *inputs)
        if error and STATE.settings.is_enabled:
            y.register_hook(mock.Mock(side_effect=error))
        return y

    def random_state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]

    model, x, notes, hook = Calling(forward), image(), [], mock.Mock(return_value=None)
    weight = model.net[0].weight
    weight.grad = torch.ones_like(weight)
    weight.register_hook(hook)
    pending = model.net(x).sum()
    with serving("cpu"), with_the_clock():
        if is_enabled:
            pycudnn.torch.enable(only=bool)
        before = copy.deepcopy((model.state_dict(), x, model.total))
        state, settings, parameters = random_state(), STATE.settings, list(map(id, model.parameters()))
        if error:
            with pytest.raises(error):
                explain(model, x, notes)
        else:
            explain(model, x, notes)
        assert (random_state(), STATE.settings, list(map(id, model.parameters()))) == (state, settings, parameters)
    torch.testing.assert_close((model.state_dict(), x, model.total), before, rtol=0, atol=0)
    assert (model.steps, model.seen, notes, hasattr(model, "cache"), hook.called) == (0, [], [], False, False)
    assert [each.grad is None or bool(each.grad.eq(1).all()) for each in model.parameters()] == [True] * 6
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    pending.backward()
    assert hook.called


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_keeps_its_gradients_and_statistics():
    model = nn.Sequential(torch.jit.script(small_net()))
    model(image()).sum().backward()
    before = copy.deepcopy((model.state_dict(), [each.grad for each in model.parameters()]))
    explain(model, image())
    torch.testing.assert_close((model.state_dict(), [each.grad for each in model.parameters()]), before, rtol=0, atol=0)


def test_tensors_outside_the_model_get_no_gradient():
    outside, x = torch.ones((), requires_grad=True), image().requires_grad_()
    explain(Calling(lambda self, x: self.net(x.relu_()) * outside), x * 2)
    assert (outside.grad, x.grad) == (None, None)


def test_a_compiled_model_is_run_eagerly():
    backend = mock.Mock(side_effect=AssertionError)
    assert len(explain(torch.compile(small_net(), backend=lambda *given: backend()), image()).layers) == 3


def test_what_it_cannot_run_is_refused():
    with pytest.raises(ArgumentTypeError, match="Module, not a function"):
        explain(image)
    with pytest.raises(ArgumentError, match="call it once"):
        explain(nn.LazyConv2d(4, 1), image())


def test_module_names_stay_text(tmp_path):
    name = "<b>[red]\x1b[2J{{ 1 }}&"
    model = nn.Sequential()
    model.add_module(name, depthwise_net())
    report = timed(model, torch.randn(2, 4, 8, 8))
    shown = name.replace("\x1b", "\\x1b") + ".0"
    assert report.layers[0].name == f"{name}.0"
    assert shown in str(report)
    assert report._repr_html_().count(html.escape(shown)) == 2
    report.save(tmp_path / "step.json")
    assert _workloads.read(str(tmp_path / "step.json")).items[0].label == shown


def test_search_reads_what_is_saved(tmp_path):
    conv = nn.Conv2d(16, 16, 1)
    explain(nn.Sequential(conv, conv), image()).save(path := tmp_path / "step.json")
    items = _workloads.read(str(path)).items
    passes = [(each.problem.direction, each.problem.need[0], each.count, each.label) for each in items]
    assert passes == [("forward", True, 2, "0"), ("backward", True, 1, "0"), ("backward", False, 1, "0")]
    finished = command("search", path, "--json", "--allow-tf32")
    assert (finished.status, len(finished.data["searches"])) == (0, 3)


def test_diff_compares_the_times_of_two_saved_steps(measured, tmp_path):
    measured.save(before := tmp_path / "before.json")
    data = json.loads(before.read_text())
    data["searches"][0]["ran"]["time_us"] *= 2
    (after := tmp_path / "after.json").write_text(json.dumps(data))
    assert command("diff", before, before).status == 0
    assert [each["kind"] for each in command("diff", before, after, "--json").data["changes"]] == ["slower"]
    with pytest.raises(Error, match="was not written"):
        measured.save(tmp_path / "missing" / "step.json")
