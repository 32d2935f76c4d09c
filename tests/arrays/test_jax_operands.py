"""JAX arrays beside those of another library."""

import numpy as np
import pytest

import pycudnn

pytestmark = pytest.mark.gpu


@pytest.mark.quick
def test_a_call_is_done_with_a_jax_input_when_it_returns(torch):
    jax = pytest.importorskip("jax")
    x, w = torch.ones(2, 4, 7, device="cuda"), jax.numpy.asarray(np.ones((6, 4, 3), np.float32))
    pycudnn.conv(x, w)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = pycudnn.conv(x, w)
    assert side.query()
    torch.testing.assert_close(y, torch.full_like(y, 12))
