"""Defines a channels-last U-Net, with or without a copy that its author overlooked."""

import torch
from torch import nn


class Contiguous(nn.Module):
    def forward(self, x):
        return x.contiguous()


class UNet(nn.Module):
    def __init__(self, channels, is_planted):
        super().__init__()

        def block(before):
            return nn.Sequential(nn.Conv2d(before, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU())

        self.down, self.pool, self.middle = block(channels), nn.MaxPool2d(2), block(channels)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), Contiguous() if is_planted else nn.Identity())
        self.head = block(2 * channels)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.up(self.middle(self.pool(skip)))], 1))


def assert_names_the_planted_copy(report):
    """It spreads to the concatenation, and the next convolution converts back."""
    forward = [(each.name, each.operator, each.layout) for each in report.layout_changes if each.direction == "forward"]
    assert forward == [
        ("up.1", "clone", "contiguous"),
        ("(model)", "cat", "contiguous"),
        ("head.0", "convolution", "channels_last"),
    ]
