"""This module has the `--json` flag, and prints JSON."""

import json
import sys
from typing import Annotated, Any

from typer import Option

JsonFlag = Annotated[bool, Option("--json", help="Print the results as JSON.")]


def print_json(data: Any) -> None:
    sys.stdout.write(json_text(data))


def json_text(data: Any) -> str:
    return json.dumps(data, indent=1) + "\n"
