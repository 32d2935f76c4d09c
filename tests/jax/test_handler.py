"""The real handler and the real kernels, called by XLA's CPU client."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from pycudnn.jax._handler import TARGET
from tests.support import jax_calls as calls
from tests.support.jax_on_host import serve_the_cpu


def _calls_made(case):
    serve_the_cpu()
    return calls.check_case(case)


def test_xla_runs_the_three_passes_with_its_own_workspace(sanitized):
    assert sanitized(_calls_made, calls.layer((2, 7, 6, 8), (3, 3, 1, 8), stride=2)) == 2


def _error_of_a_call(attributes):
    serve_the_cpu()
    x = np.ones(4, np.float32)
    with pytest.raises(Exception, match="pycudnn") as caught:
        jax.block_until_ready(
            jax.ffi.ffi_call(TARGET, (jax.ShapeDtypeStruct(x.shape, x.dtype),) * 2)(x, x, **attributes)
        )
    return str(caught.value)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"algorithm": "depthwise", "key": np.uint64(5)}, "lowered by another process"),
        ({"algorithm": "depthwise", "key": "five"}, "not made by pycudnn.jax"),
        ({}, "not made by pycudnn.jax"),
    ],
)
def test_a_call_without_a_plan_is_an_error(sanitized, attributes, message):
    assert message in sanitized(_error_of_a_call, attributes)
