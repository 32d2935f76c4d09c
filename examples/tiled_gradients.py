"""A layer's gradients for an image too large for the GPU: bfloat16 tiles, summed in float32.

The image stays in host memory. One strip at a time visits the GPU, and tiles are crops of it.
"""

import torch

import pycudnn

TILE, TAPS = 64, 5
HALO = TAPS - 1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gradients(image, target, w):
    """Those of |conv(image, w) - target|^2 / 2 with respect to the image and to w."""
    d_image = torch.zeros(image.shape, dtype=torch.float32)
    dw = torch.zeros(w.shape, dtype=torch.float32, device=w.device)
    for top in range(0, target.shape[2], TILE):
        rows = slice(top, top + TILE + HALO)
        strip, wanted = image[:, :, rows].to(w.device), target[:, :, top : top + TILE].to(w.device)
        d_strip = torch.zeros(strip.shape, dtype=torch.float32, device=w.device)
        for left in range(0, target.shape[3], TILE):
            columns = slice(left, left + TILE + HALO)
            x = strip[..., columns]
            dy = pycudnn.conv(x, w) - wanted[..., left : left + TILE]
            # beta=1 adds to dw, and a float32 out keeps the tile's sum from ever being rounded to bfloat16.
            pycudnn.conv_backward_filter(x, dy, w.shape, out=dw, beta=1)
            d_strip[..., columns] += pycudnn.conv_backward_data(dy, w, x.shape)
        d_image[:, :, rows] += d_strip.cpu()
    return d_image, dw


# Small enough to check in one piece.
torch.manual_seed(0)
shapes = (1, 3, 192 + HALO, 256 + HALO), (1, 8, 192, 256), (8, 3, TAPS, TAPS)
image, target, w = (torch.randn(shape).bfloat16() for shape in shapes)
tiled = gradients(image, target, w.to(DEVICE))

whole = image.double().requires_grad_(), w.double().requires_grad_()
loss = (torch.nn.functional.conv2d(*whole) - target).square().sum() / 2
for name, actual, exact in zip(("image", "w"), tiled, torch.autograd.grad(loss, whole), strict=True):
    error = ((actual.cpu() - exact).abs().max() / exact.abs().max()).item()
    assert error < 3 * 2**-8, error  # y, dy and a tile's dx are each rounded to bfloat16.
    print(f"the gradient of {name} is off by {error:.1e} of its largest element")
