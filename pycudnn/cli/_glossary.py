"""This module explains the terms that appear in a report."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from pycudnn._conv.families.cudnn.knobs import KNOBS
from pycudnn.cli._findings import Finding

_FAMILIES = {
    "depthwise": "one of pycudnn's own kernels; the rest of the name says how it divides the work",
    "grouped": "one of pycudnn's own kernels for narrow groups, stems and heads; the rest says how it divides the work",
    "graph": "one of cuDNN's engines, as PyTorch runs them; each k is a knob, a setting of that engine",
    "matmul": "the layer as a matrix product, by cuBLASLt",
    "fixed": "an algorithm of cuDNN's older interface",
    "loop": "an algorithm of cuDNN's older interface, called once for each group",
}
_STATUSES = {
    "unsupported": "it cannot compute this pass here",
    "workspace": "it needs more scratch memory than --workspace-limit allows, or than was free",
    "nondeterministic": "its result varies from run to run, which --deterministic forbids",
    "precision": "it rounds more than the dtype promises, as TF32 or sums in 16 bits do",
    "blocked": "it is known to be bad in this cuDNN, or an errata file blocks it",
    "wrong": "it ran, and its values differ from a float64 reference",
    "failed": "it raised an error",
}
_KNOB = re.compile(r",k([0-9]{1,9})=")


def terms(findings: Sequence[Finding], top: int | None = None) -> Iterator[tuple[str, str]]:
    """Yields each term with its meaning. `top` is how many usable candidates are listed for each pass."""
    named = [each for finding in findings for each in (*finding.usable[:top], finding.heuristic, finding.ran) if each]
    families = {each.family for each in named}
    statuses = {each.status for each in chain(named, *(finding.candidates for finding in findings))}
    yield from ((f"{family}:", meaning) for family, meaning in _FAMILIES.items() if family in families)
    numbers = {int(number) for each in named for number in _KNOB.findall(each.name)}
    for number, (name, meaning) in enumerate(KNOBS.items()):
        if number in numbers:
            yield f"k{number}", f"{meaning} ({name})"
    yield from ((status, meaning) for status, meaning in _STATUSES.items() if status in statuses)
