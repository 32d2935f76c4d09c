"""torch's own samples and error inputs. Importing them changes global settings, so they get a process of their own."""

import importlib.util
import sys
import unittest
import warnings
from contextlib import closing
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import pycudnn.torch
from tests.support.frontend import counting, serving
from tests.support.workers import Worker


def _opinfo(name):
    if "expecttest" not in sys.modules and importlib.util.find_spec("expecttest") is None:
        # torch's test case derives from this one, but nothing here uses it.
        sys.modules["expecttest"] = SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False)
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == f"nn.functional.{name}")


def _outcome(op, sample):
    """The result and its gradients, or the error."""
    try:
        y = op(sample.input, *sample.args, **sample.kwargs)
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error), str(error)
    operands = [each for each in (sample.input, *sample.args) if torch.is_tensor(each) and each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, operands, y.detach())]


def _check(name, device):
    warnings.simplefilter("ignore")
    op = _opinfo(name)
    with serving(device), counting() as counts:
        for sample in op.sample_inputs(device, torch.float64, requires_grad=True):
            expected = _outcome(op, sample)
            with pycudnn.torch.enable():
                actual = _outcome(op, sample)
            assert isinstance(actual, list), actual
            torch.testing.assert_close(actual, expected)
            assert [each.stride() for each in actual] == [each.stride() for each in expected], sample.summary()
        for each in op.error_inputs(device) if op.error_inputs_func else ():
            expected = _outcome(op, each.sample_input)
            with pycudnn.torch.enable():
                assert _outcome(op, each.sample_input) == expected
            assert issubclass(expected[0], each.error_type)
    return counts["pycudnn"]


@pytest.fixture(scope="module")
def worker():
    with closing(Worker()) as process:
        yield process


@pytest.mark.quick_when(stem="conv", rank=1)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("stem", ["conv", "conv_transpose"])
def test_samples_and_errors_behave_as_without_enable(device, worker, stem, rank):
    assert worker(_check, f"{stem}{rank}d", device) > 0
