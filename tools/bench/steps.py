"""One step of a whole model, as each of the contenders runs it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import pycudnn.torch
from tools.bench.rivals import Rival


class Workload(NamedTuple):
    batch: int
    # Training is under bfloat16 autocast. For inference the model is cast to this type.
    inference_dtype: str | None = None
    has_optimizer: bool = False


WORKLOADS = {
    "infer1": Workload(1, "float16"),
    "infer256": Workload(256, "float16"),
    "decode1": Workload(1, "bfloat16"),
    **{f"train{batch}": Workload(batch, has_optimizer=True) for batch in (16, 64, 128)},
    **{f"gradients{batch}": Workload(batch) for batch in (2, 16, 128)},
}
CONTENDERS = ("torch", "enable", "backend", "inductor")


def in_layout(model_or_tensor: Any, axes: int, layout: str) -> Any:
    channels_last = torch.channels_last if axes == 4 else torch.channels_last_3d
    return model_or_tensor.to(memory_format=channels_last if layout == "channels_last" else torch.contiguous_format)


def for_inference(model: Any, images: Any, dtype: str = "float16") -> tuple[Any, Any]:
    # With the running statistics that a new model has, its activations would fade to zero.
    torch.optim.swa_utils.update_bn([torch.randn_like(images[:1].expand(8, *images.shape[1:]))], model)
    return model.to(getattr(torch, dtype)).eval(), images.to(getattr(torch, dtype))


def contender(name: str, original: Any, images: Any, workload: Workload, layout: str) -> Rival:
    """Each has a copy of the model. Inductor gets it channels-last, which is its best."""
    model, images = (
        in_layout(each, images.dim(), "channels_last" if name == "inductor" else layout)
        for each in (copy.deepcopy(original), images)
    )
    backend = {"backend": "pycudnn", "inductor": "inductor"}.get(name)
    forward = torch.compile(model, backend=backend) if backend else model
    if workload.inference_dtype:
        step: Callable[[], Any] = partial(torch.inference_mode()(forward.__call__), images)
    else:
        step = training_step(forward, images, has_optimizer=workload.has_optimizer)
    return Rival(step, pycudnn.torch.enable) if name == "enable" else Rival(step)


def training_step(model: Any, images: Any, *, has_optimizer: bool = True) -> Callable[[], Any]:
    labels = torch.arange(len(images), device=images.device)
    # A rate of 0 costs as much as any, and keeps the contenders' outputs comparable.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

    def step() -> Any:
        with torch.autocast(images.device.type, torch.bfloat16):
            y = model(images)
            loss = torch.nn.functional.cross_entropy(y, labels) if y.dim() == 2 else y.float().square().mean()
        loss.backward()
        if has_optimizer:
            optimizer.step()
        optimizer.zero_grad()
        return y.detach()

    return step
