"""The norms in every kind of storage that the stride suite has."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import pycudnn
from pycudnn.testing._backends import backend_named
from pycudnn.testing._cases import storage_mixes
from pycudnn.testing._operand import Operand
from pycudnn.testing._storage import Storage
from tests.support.torch_on_host import on_the_host_device

SHAPES = {"image": (2, 8, 3, 4), "1x1 image": (3, 8, 1, 1), "one channel": (2, 1, 5, 6), "one row": (1, 4, 1, 7)}


def both_passes(groups, x, residual, dy, out, weight, *running):
    name, layer = ("group_norm", {"groups": groups}) if groups else ("batch_norm", {"training": True})
    shared = {"x": x, "weight": weight, "bias": weight, "residual": residual, "activation": "silu", **layer}
    statistics = dict(zip(("running_mean", "running_var"), running, strict=True)) if not groups else {}
    y, mean, inv_std = getattr(pycudnn, name)(**shared, **statistics, eps=0.5, out=out)
    return y, *getattr(pycudnn, f"{name}_backward")(dy, mean=mean, inv_std=inv_std, **shared), *running


def check_storages(shape, groups, every=1):
    """Each result equals that for packed NumPy arrays, and nothing else changes. The vectors have gaps too."""
    backend, rng = backend_named("torch"), np.random.default_rng(0)
    mixes = storage_mixes(dict.fromkeys(("x", "residual", "dy"), shape), {"out": shape})
    vectors = dict.fromkeys(("weight", "running_mean", "running_var"), Storage(shape[1:2], (2,), 1))
    for name, storages in [each for each in mixes if all(min(s.strides) >= 0 for s in each[1].values())][::every]:
        given = {
            key: Operand(backend, storage, "float32", None if key == "out" else rng)
            for key, storage in (storages | vectors).items()
        }
        order = ("x", "residual", "dy", "out", *vectors)
        expected = both_passes(groups, *(None if key == "out" else given[key].values.astype(float) for key in order))
        actual = both_passes(groups, *(given[key].array if key in given else None for key in order))
        for one, other in zip(actual, expected, strict=True):
            np.testing.assert_allclose(one.cpu().numpy(), other, rtol=1e-4, atol=1e-4, err_msg=name)
        assert not any(each.change(key in ("out", "running_mean", "running_var")) for key, each in given.items()), name


def _on_the_host(*arguments):
    with on_the_host_device():
        check_storages(*arguments)


def test_the_kernels_on_the_host(sanitized):
    sanitized(_on_the_host, SHAPES["image"], None, 17)


@pytest.mark.gpu
@pytest.mark.usefixtures("torch")
@pytest.mark.quick_when(shape="image", groups=None)
@pytest.mark.quick_when(shape="1x1 image", groups=1)
@pytest.mark.parametrize("groups", [None, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_on_a_gpu(shape, groups):
    check_storages(SHAPES[shape], groups)
