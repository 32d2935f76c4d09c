"""Checks `pycudnn.torch.fuse` on public architectures from timm, torchvision and transformers.

python -m tools.bench.fusion_sweep --jobs 6          # all of them, on the GPU if there is one
python -m tools.bench.fusion_sweep resnet18 Detr     # those whose names contain one of these

Each is fused for one call, and must then give the model's results for another batch and size. Every batch norm that
directly follows a convolution must be folded. The models are in float64, so that a detector keeps the same boxes.
"""

import argparse
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch

# Check this checkout, whatever is installed.
import pycudnn.torch
from tools.data.architectures import ARCHITECTURES

# Of the norm of each result.
MOST_DIFFERENCE = 1e-6
_RANGES = {"running_var": (0.8, 1.4), "weight": (0.6, 1.2), "running_mean": (-0.2, 0.2), "bias": (-0.2, 0.2)}


class Verdict(NamedTuple):
    name: str
    fusions: int
    skipped: int
    # The convolutions that a batch norm directly follows, and those of them that did not take it in.
    norms: int
    unfolded: list[str]
    difference: float
    fuse_seconds: float
    second_call_seconds: float

    @property
    def passes(self) -> bool:
        return not self.unfolded and self.difference <= MOST_DIFFERENCE

    def __str__(self) -> str:
        return (
            f"{'ok' if self.passes else 'WRONG':5} {self.name:46} {self.fusions:3} fused {self.skipped:3} skipped  "
            f"{self.norms - len(self.unfolded):3} of {self.norms:3} norms  difference {self.difference:7.1e}  "
            f"fuse {self.fuse_seconds:4.1f} s  new size {self.second_call_seconds:4.1f} s {' '.join(self.unfolded)}"
        )


def check(name: str, device: str) -> Verdict:
    torch.manual_seed(0)
    build, keywords = ARCHITECTURES[name]
    model = build().to(device, torch.float64).eval()
    first, second = ({key: _moved(each, device) for key, each in keywords(call).items()} for call in (0, 1))
    with torch.no_grad():
        _randomize(model)
        expected, normalised = _run_and_watch(model, second)
    start = time.perf_counter()
    fused = pycudnn.torch.fuse(model, **first)
    middle = time.perf_counter()
    with torch.inference_mode():
        actual = fused(**second)
    times = middle - start, time.perf_counter() - middle
    unfolded = normalised - {each.layer for each in fused.fusions if each.batch_norm}
    counts = len(fused.fusions), len(fused.skipped), len(normalised)
    return Verdict(name, *counts, sorted(unfolded), difference(actual, expected), *times)


def difference(actual: Any, expected: Any) -> float:
    """Returns the largest relative one among the results' tensors."""
    ours, theirs = list(_tensors(actual)), list(_tensors(expected))
    if not theirs or [each.shape for each in ours] != [each.shape for each in theirs]:
        return float("inf")
    errors = [(a - b).norm() / b.norm().clamp(min=1e-300) for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).max())


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value.double().cpu()
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _moved(value: Any, device: str) -> Any:
    return [_moved(each, device) for each in value] if isinstance(value, list) else value.to(device, torch.float64)


def _is_norm(module: Any) -> bool:
    return isinstance(getattr(module, "running_var", None), torch.Tensor)


def _randomize(model: Any) -> None:
    """A new norm does next to nothing, and a weight of zeros turns a branch off. Either would hide a wrong fold."""
    for norm in filter(_is_norm, model.modules()):
        for name, (low, high) in _RANGES.items():
            if (tensor := getattr(norm, name)) is not None:
                tensor.uniform_(low, high)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.uniform_(-0.1, 0.1)


def _run_and_watch(model: Any, keywords: dict[str, Any]) -> tuple[Any, set[str]]:
    """Returns the results, and the names of the convolutions whose result a batch norm took."""
    names, normalised = {module: name for name, module in model.named_modules()}, set()
    results: dict[Any, tuple[str, Any]] = {}

    def convolved(module: Any, _inputs: Any, y: Any) -> None:
        results[y] = names[module], y.clone()

    def about_to_normalise(_module: Any, inputs: Any) -> None:
        if inputs[0] in results and torch.equal(inputs[0], results[inputs[0]][1]):
            normalised.add(results[inputs[0]][0])

    with ExitStack() as hooks:
        for module in names:
            if _is_norm(module):
                hooks.enter_context(module.register_forward_pre_hook(about_to_normalise))
            elif hasattr(module, "output_padding"):
                hooks.enter_context(module.register_forward_hook(convolved))
        return model(**keywords), normalised


def _line(name: str, device: str) -> tuple[bool, str]:
    warnings.simplefilter("ignore")
    try:
        verdict = check(name, device)
    except Exception:
        return False, f"FAILED {name}\n{traceback.format_exc(limit=-6)}"
    return verdict.passes, str(verdict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the architectures' names")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if not (names := [name for name in ARCHITECTURES if any(part in name for part in arguments.names)]):
        parser.error(f"no architecture has such a name. They are {', '.join(ARCHITECTURES)}")

    passed = 0
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for future in as_completed([pool.submit(_line, name, arguments.device) for name in names]):
            passes, line = future.result()
            passed += passes
            print(line, flush=True)
    print(f"{passed} of {len(names)} pass")
    sys.exit(passed < len(names))


if __name__ == "__main__":
    main()
