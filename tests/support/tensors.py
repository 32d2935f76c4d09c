"""Turns an oracle's operands into torch tensors."""


def tensors_of(oracle, names, device="cuda"):
    import torch

    forms = {name: oracle.tensors[name] for name in names}
    return {
        name: torch.empty_strided(form.shape, form.strides, dtype=getattr(torch, form.dtype), device=device).copy_(
            torch.from_numpy(oracle.values[name])
        )
        for name, form in forms.items()
    }


def as_float64(tensor):
    return tensor.detach().double().cpu().numpy()
