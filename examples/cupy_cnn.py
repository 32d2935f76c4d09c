"""Trains a small CNN on CuPy alone. Convolutions and norms are pycudnn's functions, and pooling is a cuDNN graph."""

from functools import cache

import cupy
import numpy as np

import pycudnn
from pycudnn import cudnn

BATCH, SIZE, CLASSES, STEPS, RATE = 64, 16, 4, 60, 0.05
rng, handle = np.random.default_rng(0), cudnn.Handle()


@cache
def pooling_plan(direction, mode, **shapes):
    """Returns a plan for contiguous float32 arrays, and its tensors by name."""
    tensors = {
        name: cudnn.Tensor((n, c, h, w), (c * h * w, h * w, w, 1), "float32") for name, (n, c, h, w) in shapes.items()
    }
    graph = cudnn.Graph([cudnn.Resample(direction, mode, window=2, **tensors)])
    return cudnn.Plan(graph.engines(handle)[0]), tensors


def pool(direction, mode, **arrays):
    plan, tensors = pooling_plan(direction, mode, **{name: array.shape for name, array in arrays.items()})
    workspace = cupy.empty(plan.workspace_bytes, "uint8")
    pointers = {tensors[name]: array.data.ptr for name, array in arrays.items()}
    plan.run(pointers, workspace=workspace.data.ptr, stream=cupy.cuda.get_current_stream().ptr)


# In each layer, `forward` keeps what `backward` needs. That takes a step of gradient descent, and returns dx.
class Convolution:
    def __init__(self, inputs, outputs, size, padding=0):
        w = rng.standard_normal((outputs, inputs, size, size)) / (inputs * size**2) ** 0.5
        self.w, self.padding = cupy.asarray(w, "float32"), padding

    def forward(self, x, training):
        self.x = x
        return pycudnn.conv(x, self.w, padding=self.padding)

    def backward(self, dy):
        dx, dw, _ = pycudnn.conv_backward(dy, self.x, self.w, padding=self.padding, need=(True, True, False))
        self.w -= RATE * dw
        return dx


class BatchNormRelu:
    def __init__(self, channels):
        self.weight, self.running_var = cupy.ones(channels, "float32"), cupy.ones(channels, "float32")
        self.bias, self.running_mean = cupy.zeros(channels, "float32"), cupy.zeros(channels, "float32")

    def forward(self, x, training):
        y, mean, inv_std = pycudnn.batch_norm(
            x, self.weight, self.bias, self.running_mean, self.running_var, training=training, activation="relu"
        )
        self.saved = x, mean, inv_std
        return y

    def backward(self, dy):
        dx, dweight, dbias, _ = pycudnn.batch_norm_backward(
            dy, *self.saved, self.weight, self.bias, training=True, activation="relu"
        )
        self.weight -= RATE * dweight
        self.bias -= RATE * dbias
        return dx


class Pooling:
    def __init__(self, mode):
        self.mode = mode

    def forward(self, x, training):
        n, c, h, w = x.shape
        self.x, self.y = cupy.ascontiguousarray(x), cupy.empty((n, c, h // 2, w // 2), "float32")
        pool("forward", self.mode, x=self.x, y=self.y)
        return self.y

    def backward(self, dy):
        dx = cupy.empty_like(self.x)
        pool("backward", self.mode, dy=cupy.ascontiguousarray(dy), x=self.x, y=self.y, dx=dx)
        return dx


def noisy_stripes():
    """Returns a batch of images, and as their labels the directions of their stripes."""
    labels, (rows, columns) = rng.integers(CLASSES, size=BATCH), np.indices((SIZE, SIZE))
    angles, phases = labels.reshape(-1, 1, 1, 1) * np.pi / CLASSES, rng.uniform(0, 2 * np.pi, (BATCH, 1, 1, 1))
    stripes = np.sin(1.5 * (rows * np.cos(angles) + columns * np.sin(angles)) + phases)
    return cupy.asarray(stripes + rng.standard_normal((BATCH, 3, SIZE, SIZE)), "float32"), labels


def probabilities(x, training):
    for layer in layers:
        x = layer.forward(x, training)
    weights = np.exp(cupy.asnumpy(x).reshape(BATCH, CLASSES))
    return weights / weights.sum(1, keepdims=True)


layers = [
    *(Convolution(3, 16, 3, padding=1), BatchNormRelu(16), Pooling("max")),
    *(Convolution(16, 32, 3, padding=1), BatchNormRelu(32), Pooling("average")),
    Convolution(32, CLASSES, SIZE // 4),
]
losses = []
for _ in range(STEPS):
    images, labels = noisy_stripes()
    predicted = probabilities(images, training=True)
    losses.append(-np.log(predicted[range(BATCH), labels]).mean())
    gradient = cupy.asarray((predicted - np.eye(CLASSES)[labels]).reshape(BATCH, CLASSES, 1, 1) / BATCH, "float32")
    for layer in reversed(layers):
        gradient = layer.backward(gradient)

images, labels = noisy_stripes()
accuracy = (probabilities(images, training=False).argmax(1) == labels).mean()
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, and {accuracy:.0%} of new images are classified right")
assert losses[-1] < losses[0] / 10
assert accuracy > 0.95
