"""TensorFlow's conventions: NHWC images, HWIO weights and "same" padding.

pycudnn orders axes N, C, H, W and reads the layout from the strides, so transposing views is all that it takes.
"""

import cupy
import numpy as np

import pycudnn


def conv2d(images, weights, stride):
    y = pycudnn.conv(images.transpose(0, 3, 1, 2), weights.transpose(3, 2, 0, 1), stride=stride, padding="same")
    return y.transpose(0, 2, 3, 1)


def weight_gradient(images, errors, weights_shape, stride):
    gradient = cupy.empty(weights_shape, images.dtype)
    x, dy, dw = images.transpose(0, 3, 1, 2), errors.transpose(0, 3, 1, 2), gradient.transpose(3, 2, 0, 1)
    pycudnn.conv_backward_filter(x, dy, dw.shape, stride=stride, padding="same", out=dw)
    return gradient


rng = np.random.default_rng(0)
images, weights = (rng.standard_normal(shape, np.float32) for shape in ((2, 10, 10, 8), (3, 3, 8, 16)))
features = conv2d(cupy.asarray(images), cupy.asarray(weights), stride=2)
gradient = weight_gradient(cupy.asarray(images), features, weights.shape, stride=2)
assert features.flags.c_contiguous  # NHWC in, NHWC out.

# At stride 2, "same" pads these images by one, at the end only.
padded = np.pad(images.astype(np.float64), ((0, 0), (0, 1), (0, 1), (0, 0)))
windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]
expected = np.einsum("npqihw,hwio->npqo", windows, weights)
np.testing.assert_allclose(cupy.asnumpy(features), expected, atol=1e-3)
np.testing.assert_allclose(cupy.asnumpy(gradient), np.einsum("npqihw,npqo->hwio", windows, expected), atol=1e-2)
print(f"images {images.shape} and weights {weights.shape} give features {features.shape}")
