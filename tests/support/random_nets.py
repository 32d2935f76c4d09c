"""Makes small random networks with branches, views and updates in place, in 2-D or 3-D."""

import random

import torch
from torch import nn
from torch.nn import functional

CHANNELS = 4
ACTIVATIONS = (
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.SiLU(inplace=True), nn.GELU(), nn.GELU("tanh"), nn.Hardswish()),
    *(nn.LeakyReLU(0.2, inplace=True), nn.LeakyReLU(-0.3), nn.Tanh(), nn.Identity()),
)
# Each takes the latest value and an earlier one, and keeps their shape.
MIXES = (
    lambda a, b: a + b,
    lambda a, b: torch.add(b, a, alpha=2),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a * b.mean(tuple(range(2, b.dim())), keepdim=True).sigmoid(),
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b: torch.cat([a.chunk(2, 1)[1], b.split(2, 1)[0]], 1),
    lambda a, b: functional.pad(a[..., 1:], (0, 1)) - b,
    lambda a, b: functional.pad(a[..., 1:], (0, 1, *[0, 0] * (a.dim() - 3)), "replicate") - b,
    lambda a, b: a.contiguous().view(len(a), 2, -1).softmax(1).view(a.shape) + b,
    lambda a, b: a.transpose(-1, -2).cumsum(-1).transpose(-1, -2) * 0.3 + b,
    lambda a, b: a + b[:1],
    lambda a, b: a.clone().index_fill_(1, torch.tensor([1], device=a.device), 0.5) + b,
    lambda a, b: getattr(functional, f"max_pool{a.dim() - 2}d")(a, 3, 1, 1) + b,
    lambda a, b: getattr(functional, f"avg_pool{a.dim() - 2}d")(a, 3, 1, 1) + b,
    lambda a, b: functional.interpolate(a[..., ::2], b.shape[2:], mode={4: "bilinear", 5: "nearest"}[a.dim()]) + b,
)


class RandomNet(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.rank = rng.choice([2, 2, 3])
        self.channels_last = torch.channels_last if self.rank == 2 else torch.channels_last_3d
        inputs = rng.choice([1, 3])
        self.input_shape = rng.choice([1, 2, 3]), inputs, *(rng.randint(3, 5) for _ in range(self.rank))
        self.stem = self._layer("Conv", inputs, CHANNELS, 3, padding=1)
        self.layers = nn.ModuleList(self._random_layer(rng) for _ in range(4))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.4, 0.6)
        # Each step: its layers, how it takes in which earlier value, and its activation. Layers may come twice.
        self.steps = [
            (
                rng.choices(range(4), k=rng.randint(0, 2)),
                rng.choice([None, "+", "+=", "mix", "mix"]),
                rng.randrange(len(MIXES)),
                rng.randint(0, at),
                rng.randrange(len(ACTIVATIONS)),
            )
            for at in range(5)
        ]
        self.returned = rng.sample(range(5), rng.randint(0, 1))

    def _layer(self, name, *arguments, **keywords):
        return getattr(nn, f"{name}{self.rank}d")(*arguments, **keywords)

    def _random_layer(self, rng):
        taps, groups, bias = rng.choice([1, 3, 3]), rng.choice([1, 1, 2, CHANNELS]), rng.random() < 0.6
        convolution = self._layer("Conv", CHANNELS, CHANNELS, taps, padding=taps // 2, groups=groups, bias=bias)
        if rng.random() < 0.25:
            convolution = nn.Sequential(nn.Upsample(scale_factor=2), convolution, self._layer("AvgPool", 2))
        traits = {"affine": rng.random() < 0.7, "track_running_stats": rng.random() < 0.6}
        norms = self._layer("BatchNorm", CHANNELS, **traits), self._layer("InstanceNorm", CHANNELS, **traits)
        norm = rng.choice([norms[0], *norms, nn.GroupNorm(2, CHANNELS, affine=traits["affine"]), nn.Identity()])
        return nn.Sequential(convolution, norm)

    def forward(self, x):
        values = [self.stem(x)]
        for layers, how, mix, earlier, activation in self.steps:
            y = values[-1] if layers else values[-1] * 1.5
            for at in layers:
                y = self.layers[at](y)
            if how == "+=":
                y += values[earlier]
            elif how is not None:
                y = MIXES[mix if how == "mix" else 0](y, values[earlier])
            values.append(ACTIVATIONS[activation](y))
        return values[-1], *(values[at][:, 1:] for at in self.returned)
