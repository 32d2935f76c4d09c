"""Times `pycudnn.torch.fuse` against eager PyTorch and torch.compile, in float16 channels-last.

python -m tools.bench.fusion                     # three timm models, at batch 1 and 256
python -m tools.bench.fusion resnet18 --batch 64 --profile
python -m tools.bench.fusion --depthwise         # layers with a bias and SiLU against the bare ones instead
"""

import argparse
import itertools
import statistics
import sys
from dataclasses import replace
from functools import partial

import torch

# Measure this checkout, whatever is installed.
import pycudnn.torch
from tools.bench import measuring
from tools.bench.rivals import Rival, race
from tools.bench.steps import for_inference
from tools.bench.training import MOST_DIFFERENCE, difference, list_kernels, report
from tools.bench.turns import in_turns
from tools.data import layers, results
from tools.data.results import Row

MODELS = ("mobilenetv2_100", "efficientnet_b0", "resnet50")


def warmed_up(name: str, batch: int, form: str) -> tuple[Row, dict[str, Rival]]:
    import timm

    torch.manual_seed(0)
    images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    model, images = for_inference(timm.create_model(name).to("cuda", memory_format=torch.channels_last), images)
    faster = pycudnn.torch.fuse(model, images) if form == "fused" else torch.compile(model)
    eager, rival = (Rival(partial(torch.inference_mode()(each), images)) for each in (model, faster))
    row: Row = {"model": name, "batch": batch, "form": form, "difference": difference(rival.once(), eager.once())}
    pycudnn.wait_for_builds()
    torch.cuda.empty_cache()
    return row, {"eager": eager, form: rival}


def measure(ready: tuple[Row, dict[str, Rival]], with_profile: bool) -> Row:
    row, rivals = ready
    eager, timing = race(rivals, 7, 0.04).values()
    row |= {"eager_ms": 1000 * eager.seconds, "ms": 1000 * timing.seconds, "speed_up": timing.speed_up}
    title = f"{row['model']:18} batch {row['batch']:3}"
    report(f"{title} eager {row['eager_ms']:6.2f} ms  {row['form']:8} {row['ms']:6.2f} ms {row['speed_up']:5.2f}x")
    for form, rival in rivals.items() if with_profile else ():
        list_kernels(f"{title}: {form}", rival)
    return row


def depthwise_layer(layer: pycudnn.Problem) -> Row:
    bare = replace(layer, dtype="float16", layout="channels_last", bias=False)
    row: Row = {"layer": layers.layer_name(bare)}
    for key, problem in (("bare_us", bare), ("us", replace(bare, bias=True, activation="silu"))):
        call = measuring.pycudnn_call(problem, pycudnn.Options())
        row[key] = measuring.device_time(call, measuring.operand_sets(problem))
        measuring.free_old_graphs()
    report(f"{row['layer']:50} bare {row['bare_us']:7.1f} us  with bias and SiLU {row['us'] / row['bare_us']:5.2f}x")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="timm's names")
    parser.add_argument("--batch", nargs="+", type=int, choices=range(1, 4097), default=(1, 256), metavar="N")
    parser.add_argument("--depthwise", action="store_true", help="time the mainstream depthwise layers")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels")
    results.add_flag(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU and a CUDA build of torch")

    report(results.setting())
    if arguments.depthwise:
        distinct = dict.fromkeys(replace(layer, bias=False) for _, layer in layers.read_layers(layers.LAYERS))
        rows = [depthwise_layer(layer) for layer in distinct if layers.kind_of(layer) == "mainstream"]
        report(f"mean {statistics.geometric_mean(row['us'] / row['bare_us'] for row in rows):.3f}x")
    else:
        cases = list(itertools.product(arguments.models, arguments.batch, ("fused", "compiled")))
        rows = in_turns(cases, warmed_up, partial(measure, with_profile=arguments.profile))
        if wrong := sum(not row["difference"] <= MOST_DIFFERENCE for row in rows):
            sys.exit(f"{wrong} runs differ from PyTorch")
    if arguments.record:
        results.record("fused_depthwise" if arguments.depthwise else "fused_models", rows)


if __name__ == "__main__":
    main()
