"""Trains MobileNetV2 in Flax, once with lax's convolution and once with pycudnn's, and compares losses and times.

The two models differ only in the `conv_general_dilated` that `nn.Conv` is given, so they share their parameters.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import pycudnn.jax

# Each stage has its expansion, its channels, its number of blocks and its first stride.
STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
CLASSES = 1000
ROUNDS, STEPS = 7, 20
OPTIMIZER = optax.sgd(0.002, momentum=0.9)


class MobileNetV2(nn.Module):
    convolve: Callable

    @nn.compact
    def __call__(self, x):
        conv = partial(nn.Conv, use_bias=False, dtype=jnp.bfloat16, conv_general_dilated=self.convolve)
        norm = partial(nn.BatchNorm, use_running_average=False, momentum=0.9, dtype=jnp.bfloat16)

        def layer(x, channels, size=1, stride=1, groups=1):
            return norm()(conv(channels, (size, size), stride, feature_group_count=groups)(x))

        x = nn.relu6(layer(x, 32, size=3, stride=2))
        for expansion, channels, blocks, stride in STAGES:
            for block in range(blocks):
                wide = x.shape[-1] * expansion
                y = x if expansion == 1 else nn.relu6(layer(x, wide))
                y = nn.relu6(layer(y, wide, size=3, stride=1 if block else stride, groups=wide))
                x = x + layer(y, channels) if block else layer(y, channels)
        return nn.Dense(CLASSES)(nn.relu6(layer(x, 1280)).mean((1, 2)))


def initial_state(images):
    variables = MobileNetV2(jax.lax.conv_general_dilated).init(jax.random.key(0), images)
    return variables["params"], variables["batch_stats"], OPTIMIZER.init(variables["params"])


def training_step(model, state, images, labels):
    params, batch_stats, momenta = state

    def loss_of(params):
        logits, updated = model.apply({"params": params, "batch_stats": batch_stats}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated["batch_stats"]

    (loss, batch_stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, momenta = OPTIMIZER.update(gradients, momenta)
    return (optax.apply_updates(params, updates), batch_stats, momenta), loss


def train(convolve, state, images, labels):
    """Yields, for each round of steps, their losses and the mean seconds of one."""
    step = jax.jit(partial(training_step, MobileNetV2(convolve)), donate_argnums=0)
    state = jax.tree.map(jnp.copy, state)
    while True:
        losses, start = [], time.perf_counter()
        for _ in range(STEPS):
            state, loss = step(state, images, labels)
            losses.append(loss)
        jax.block_until_ready(state)
        seconds = (time.perf_counter() - start) / STEPS
        yield np.array(losses), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=224)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    images = jnp.asarray(rng.standard_normal((arguments.batch, arguments.size, arguments.size, 3), np.float32))
    labels = jnp.asarray(rng.integers(CLASSES, size=arguments.batch))
    state = jax.jit(initial_state)(images)

    convolutions = {"lax": jax.lax.conv_general_dilated, "pycudnn": pycudnn.jax.conv_general_dilated}
    runs = {name: train(convolve, state, images, labels) for name, convolve in convolutions.items()}
    # The first round compiles. In the others the two take turns, since a host's speed drifts.
    losses = {name: next(run)[0][:5] for name, run in runs.items()}
    rounds = [{name: next(run)[1] for name, run in runs.items()} for _ in range(ROUNDS)]
    for name in runs:
        seconds = statistics.median(each[name] for each in rounds)
        print(f"{name:8} {seconds * 1e3:6.2f} ms a step; losses {np.array2string(losses[name], precision=3)}")
    speed_up = statistics.median(each["lax"] / each["pycudnn"] for each in rounds)
    print(f"{speed_up:.2f} times as fast on {jax.devices()[0].device_kind}")
    # Sums are rounded in another order, and training in bfloat16 magnifies that from step to step.
    np.testing.assert_allclose(losses["pycudnn"], losses["lax"], rtol=0.03)


if __name__ == "__main__":
    main()
