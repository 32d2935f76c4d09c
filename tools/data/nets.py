"""Model shapes that timm lacks: image and video decoders, and a 3-D U-Net. Their weights are random."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Tensor = Any
Module: Any = nn.Module


class Residual(Module):  # type: ignore[misc]
    def __init__(self, before: int, after: int, conv: Callable[..., Any]) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, before, eps=1e-6), conv(before, after, 3)
        self.norm2, self.conv2 = nn.GroupNorm(32, after, eps=1e-6), conv(after, after, 3)
        self.act, self.skip = nn.SiLU(), conv(before, after, 1) if before != after else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.act(self.norm2(self.conv1(self.act(self.norm1(x)))))) + self.skip(x)


class Attention(Module):  # type: ignore[misc]
    """One head over all the positions of an image, with the reshaping that diffusers does around it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels, eps=1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x.view(*x.shape[:2], -1)).transpose(1, 2)
        heads = (each(tokens).unsqueeze(1) for each in (self.query, self.key, self.value))
        attended = self.out(functional.scaled_dot_product_attention(*heads).squeeze(1))
        return attended.transpose(1, 2).reshape(x.shape) + x


class CausalConv3d(Module):  # type: ignore[misc]
    """It sees no later frames. The first frame stands for those before it."""

    def __init__(self, before: int, after: int, taps: int) -> None:
        super().__init__()
        self.earlier, self.conv = taps - 1, nn.Conv3d(before, after, taps, padding=(0, taps // 2, taps // 2))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, :1]] * self.earlier + [x], 2) if self.earlier else x)


def _same_conv2d(before: int, after: int, taps: int) -> Any:
    return nn.Conv2d(before, after, taps, padding=taps // 2)


def decoder(widths: Sequence[int] = (512, 512, 256, 128), attends: bool = False, is_video: bool = False) -> Any:
    """Returns a VAE's decoder from 16 channels to 3. Each width but the last doubles the height and the width."""
    conv, first = CausalConv3d if is_video else _same_conv2d, widths[0]
    middle = Residual(first, first, conv), *[Attention(first)] * attends, Residual(first, first, conv)
    layers = [conv(16, first, 3), *middle]
    for index, (before, after) in enumerate(pairwise((first, *widths))):
        layers += Residual(before, after, conv), Residual(after, after, conv), Residual(after, after, conv)
        if index < len(widths) - 1:
            spatial = nn.Conv3d(after, after, (1, 3, 3), padding=(0, 1, 1)) if is_video else conv(after, after, 3)
            layers += nn.Upsample(scale_factor=(1, 2, 2) if is_video else 2), spatial
    return nn.Sequential(*layers, nn.GroupNorm(32, widths[-1], eps=1e-6), nn.SiLU(), conv(widths[-1], 3, 3))


class UNet3d(Module):  # type: ignore[misc]
    """A medical segmentation net, with instance norm and leaky ReLU."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def unit(before: int, after: int, stride: int = 1) -> list[Any]:
            norm = nn.InstanceNorm3d(after, affine=True)
            return [nn.Conv3d(before, after, 3, stride, 1), norm, nn.LeakyReLU(0.01, inplace=True)]

        def stage(before: int, after: int, stride: int = 1) -> Any:
            return nn.Sequential(*unit(before, after, stride), *unit(after, after))

        self.down = nn.ModuleList(stage(a, b, 1 + (a > 1)) for a, b in pairwise((1, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairwise(widths))
        self.merge = nn.ModuleList(stage(2 * a, a) for a in widths[:-1])
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for at in reversed(range(len(self.up))):
            x = self.merge[at](torch.cat([self.up[at](x), skips[at]], 1))
        return self.head(x)


# Each net, and the shape of one sample for it.
NETS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "decoder": (decoder, (16, 128, 128)),
    "attention_decoder": (lambda: decoder(attends=True), (16, 64, 64)),
    "video_decoder": (lambda: decoder((512, 256, 128), is_video=True), (16, 5, 60, 90)),
    "unet3d": (UNet3d, (1, 128, 128, 128)),
}


def model_named(name: str) -> tuple[Any, tuple[int, ...]]:
    """Returns one of these nets or of timm's models, and the shape of a sample."""
    if name in NETS:
        return NETS[name][0](), NETS[name][1]
    import timm

    return timm.create_model(name), (3, 224, 224)
