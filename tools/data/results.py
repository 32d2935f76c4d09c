"""The results file: for each kind of measurement, the latest run's command, setting and rows."""

import argparse
import json
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

FORMAT = 1
FILE = Path(__file__).resolve().parents[2] / "docs" / "results.json"

Row = dict[str, Any]


def layer_totals(rows: Sequence[Row]) -> dict[str, Counter[str]]:
    """Each layer's times, with its passes added up. The rows are of one format."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        totals[row["layer"]].update({key: row[key] for key in ("us", "torch_us", "copy_us")})
    return totals


def layer_speed_ups(rows: Sequence[Row]) -> list[float]:
    return [times["torch_us"] / times["us"] for times in layer_totals(rows).values()]


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--record", action="store_true", help="keep the results in docs/results.json, for tables.py")


def setting() -> str:
    import torch

    import pycudnn

    cudnn = ".".join(map(str, pycudnn.cudnn.version()))
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__.partition('+')[0]}, cuDNN {cudnn}"


def printed(rows: Iterable[Row]) -> list[Row]:
    """Prints each as it comes."""
    kept = []
    for row in rows:
        cells = (f"{name} {value:{'.4g' if isinstance(value, float) else ''}}" for name, value in row.items())
        print(*cells, sep="  ", flush=True)
        kept.append(row)
    return kept


def read(path: Path = FILE) -> dict[str, Any]:
    """Raises ValueError for anything else than such a file."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or content.get("format") != FORMAT or not isinstance(content.get("runs"), dict):
        raise ValueError(f"it is not a results file of format {FORMAT}")
    return dict(content["runs"])


def record(kind: str, rows: Sequence[Row], measured_on: str | None = None) -> None:
    """Replaces the run of that kind. A run without torch names its card and versions itself."""
    runs = read() if FILE.exists() else {}
    flags = (flag for flag in sys.argv[1:] if flag != "--record")
    command = shlex.join(["python", "-m", f"tools.bench.{Path(sys.argv[0]).stem}", *flags])
    rounded = [{key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()} for row in rows]
    runs[kind] = {"command": command, "setting": measured_on or setting(), "rows": rounded}
    # A row to a line keeps the file's history readable.
    text = json.dumps({"format": FORMAT, "runs": runs}).replace("[{", "[\n{").replace("}, ", "},\n")
    (draft := FILE.with_suffix(".draft")).write_text(text + "\n", encoding="utf-8")
    draft.replace(FILE)
