"""Checks of activations and residuals that run alike on the host and on a GPU."""

import numpy as np

import pycudnn
from pycudnn import Options, Problem, View, reference
from pycudnn._core.activations import ACTIVATIONS


def check_extreme_values(algorithm, memory):
    """Through a filter of one tap, each activation meets its kinks, its tails, the infinities and a NaN."""
    tails = [sign * size for size in (3, 6, 20, 88, 100, 1e4, 1e20, 3e38, np.inf) for sign in (1, -1)]
    x = np.array([0, np.nan, *tails, *np.linspace(-8, 8, 108)], np.float32).reshape(1, 1, -1)
    arrays = x, np.ones((1, 1, 1), np.float32), np.zeros_like(x)
    uploads = [memory.upload(each.reshape(-1).view(np.uint8)) for each in arrays]
    x_view, w_view, out = (View(at, each.shape, "float32") for (at, _), each in zip(uploads, arrays, strict=True))
    for activation in ACTIVATIONS:
        keywords = {"activation": activation, "negative_slope": 0.2 if activation == "leaky_relu" else 0.01}
        pycudnn.conv(x_view, w_view, **keywords, out=out, options=Options(algorithm=algorithm))
        with np.errstate(all="ignore"):
            expected = reference.conv(*arrays[:2], **keywords).ravel()
        actual = memory.download(uploads[2][1]).view(np.float32)
        np.testing.assert_allclose(actual, expected, rtol=2.0**-21, atol=2.0**-21, err_msg=activation)


def layer(family, activation, residual, dtype, layout):
    """Returns a small layer that the family takes."""
    groups = {"depthwise": 16, "loop": 2}.get(family.partition(":")[0], 1)
    taps = 1 if family == "matmul" else 3
    shapes = (3, 16, 9, 12), (16, 16 // groups, taps, taps)
    epilogue = {"bias": True, "activation": activation, "residual": residual}
    return Problem(*shapes, dtype=dtype, layout=layout, padding="same", groups=groups, **epilogue)
