"""A timm model, trained through pycudnn by adding one line. tools/bench/training.py measures what that gains."""

import argparse

import timm
import torch

import pycudnn.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="convnext_tiny", help="any of timm's")
parser.add_argument("--batch", type=int, default=32)
arguments = parser.parse_args()

pycudnn.torch.enable()  # The one line.

torch.manual_seed(0)
model = timm.create_model(arguments.model).to("cuda", memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
images = torch.randn(arguments.batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
labels = torch.randint(1000, (arguments.batch,), device="cuda")

losses = []
for _ in range(10):
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

counts = pycudnn.torch.stats()
print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}; convolution calls: {counts}")
assert losses[-1] < losses[0]
assert counts["pycudnn"] > counts["torch"] == 0
