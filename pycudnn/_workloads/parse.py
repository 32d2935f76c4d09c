"""This module parses shapes, geometry and names as people type them in a table or on a command line."""

import re
from collections.abc import Mapping
from typing import TypeVar

from pycudnn.errors import ArgumentError
from pycudnn.problem import PASSES, Padding, PerAxis

_T = TypeVar("_T")

# Spreadsheets and data frames write whole numbers as 3.0. But 1.000 may be a thousand.
_NUMBER = r"[-+]?[0-9]{1,20}(?:\.00?)?"
_PAIR = re.compile(rf"[(\[]\s*({_NUMBER})\s*,\s*({_NUMBER})\s*[)\]]")
_BRACKETS = re.compile(r"(?:torch\.size)?\(\[(.*)\]\)|\((.*)\)|\[(.*)\]")
_LONGEST = 200
# East Asian keyboards type these forms of ASCII. NFKC would also make 562 of a squared 56.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def meanings(synonyms: Mapping[_T, str]) -> dict[str, _T]:
    """Maps each word in the space-separated lists to the key of its list."""
    return {word: meaning for meaning, words in synonyms.items() for word in words.split()}


_DTYPES = meanings(
    {
        "float16": "float16 fp16 f16 half",
        "bfloat16": "bfloat16 bf16",
        "float32": "float32 fp32 f32 float",
        "float64": "float64 fp64 f64 double",
    }
)
_LAYOUTS = meanings(
    {
        "contiguous": "contiguous contiguous_format channels_first ncw ncl nchw ncdhw kcrs kctrs kcyx oihw oidhw",
        "channels_last": "channels_last channels_last_3d nwc nlc nhwc ndhwc krsc ktrsc kyxc ohwi odhwi",
    }
)
_DIRECTIONS: dict[str, tuple[str, ...]] = meanings(
    {
        ("forward",): "forward fwd fprop fwd_d fwd_i",
        ("backward_data",): "backward_data backward_input bwd_data bwd_d dgrad",
        ("backward_filter",): "backward_filter backward_weight backward_weights wgrad wrw "
        "bwd_filter bwd_weight bwd_weights bwd_f bwd_w",
        ("backward",): "backward",
        PASSES: "all",
    }
)
_FLAGS = meanings({True: "1 1.0 1.00 true yes y t", False: "0 0.0 0.00 false no n f"})


def word(text: str) -> str:
    """Returns a name in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", _plain(text))


def _plain(text: str) -> str:
    return text.translate(_FULL_WIDTH).lower().strip()


def _entries(name: str, text: str, pattern: str, example: str) -> list[str]:
    if len(text) > _LONGEST:
        raise ArgumentError(f"{name} must look like {example}, but has {len(text):,} characters")
    inner = _plain(text)
    if brackets := _BRACKETS.fullmatch(inner):
        inner = "".join(brackets.groups(""))
    inner = _PAIR.sub(r"\1:\2", inner).strip().removesuffix(",")
    if "x" in inner and re.search(r"[0-9][, ][0-9]{3}", inner):
        raise ArgumentError(f"{name} {text!r} is ambiguous: write it without thousands separators")
    entries = re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*|\s+", inner)
    if not all(re.fullmatch(pattern, entry) for entry in entries):
        raise ArgumentError(f"{name} {text!r} must look like {example}")
    return entries


def _whole(number: str) -> int:
    return int(number.partition(".")[0])


def integer(name: str, text: str) -> int:
    if re.fullmatch(_NUMBER, plain := _plain(text)):
        return _whole(plain)
    if re.fullmatch(r"[0-9](\.[0-9]{1,15})?e\+?0?[0-9]", plain) and float(plain).is_integer():
        return int(float(plain))
    raise ArgumentError(f"{name} {text!r} must be a whole number in plain digits, such as 1024")


def shape(name: str, text: str) -> tuple[int, ...]:
    return tuple(map(_whole, _entries(name, text, _NUMBER, "128x96x56x56")))


def per_axis(name: str, text: str) -> PerAxis:
    numbers = tuple(map(_whole, _entries(name, text, _NUMBER, "2 or 2x1")))
    return numbers[0] if len(numbers) == 1 else numbers


def padding(name: str, text: str, rank: int) -> Padding:
    if text.isalpha():
        return text.lower()
    entries = _entries(name, text, f"{_NUMBER}(:{_NUMBER})?", "3, 3x1, 1:2x0 (before:after) or same")
    pairs = [tuple(map(_whole, entry.split(":"))) if ":" in entry else _whole(entry) for entry in entries]
    return pairs * rank if len(pairs) == 1 else pairs


def dtype(text: str) -> str:
    """Returns pycudnn's name for a dtype. An unknown name is returned as it is, for `Problem` to refuse."""
    return _DTYPES.get(re.sub(r"^(torch|np|numpy|jnp|tf)\.|^c10::|^cudnn_data_", "", _plain(text)), text)


def layout(text: str) -> str:
    """Returns pycudnn's name for a layout. An unknown name is returned as it is, for `Problem` to refuse."""
    return _LAYOUTS.get(re.sub(r"^(torch\.|cudnn_tensor_)", "", word(text)), text)


def directions(text: str) -> tuple[str, ...]:
    """Returns the passes that a name stands for. An unknown name is returned as it is, for `Problem` to refuse."""
    return _DIRECTIONS.get(word(re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", text)), (text,))


def flag(name: str, text: str) -> bool:
    if _plain(text) not in _FLAGS:
        raise ArgumentError(f"{name} {text!r} must be 1 or 0, true or false, or yes or no")
    return _FLAGS[_plain(text)]
