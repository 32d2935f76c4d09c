import pytest

jax = pytest.importorskip("jax")
pytest.importorskip("flax")

from flax import linen, nnx

from tests.support import jax_calls as calls

LAYER = {"kernel_size": (3, 3), "strides": 2, "feature_group_count": 4}


def _with_linen(convolve, x, w):
    conv = linen.Conv(4, use_bias=False, conv_general_dilated=convolve, **LAYER)
    return jax.value_and_grad(lambda x, w: (conv.apply({"params": {"kernel": w}}, x) ** 2).sum(), (0, 1))(x, w)


def _with_nnx(convolve, x, w):
    conv = nnx.Conv(4, 4, kernel_init=lambda *_: w, conv_general_dilated=convolve, rngs=nnx.Rngs(0), **LAYER)
    return nnx.value_and_grad(lambda conv, x: (conv(x) ** 2).sum(), argnums=(0, 1))(conv, x)


@pytest.mark.parametrize("gradients", [_with_linen, _with_nnx])
def test_a_flax_layer_takes_it(served, gradients):
    calls.assert_like_lax(gradients, *calls.whole_numbers((2, 6, 6, 4), (3, 3, 1, 4)))
    assert [each.direction for each in served] == ["forward", "backward"]
