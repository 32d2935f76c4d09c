"""This module reads MIOpenDriver commands, as typed in a script or as MIOpen logs them."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from pycudnn._workloads import parse, source
from pycudnn._workloads.fields import layouts, problem_from_fields
from pycudnn._workloads.tally import Tally
from pycudnn._workloads.tensors import MIXED_LAYOUTS
from pycudnn.errors import ArgumentError
from pycudnn.problem import LAYOUTS, PASSES, Problem

# Lists of commands often leave the program out, and scripts put a variable in its place.
_COMMAND = re.compile(
    r"""(?:MIOpenDriver(?:\.exe)?["']?\s+|(?:^\s*(?:[0-9]+\s+|`)?|\$[{}\w"]+\s+)(?=conv\w{0,9}\s+--?\w)"""
    r"""|\$[{}\w"]+\s+(?="?\$[{}\w"]+\s+(?:-n|--batchsize)[ =]\S+ (?:-c|--in_channels)\b))"""
    r"""(\w+|"?\$[{(]?[\w@*]+[})]?)"""
)
# These are stricter, and start with plain text so that gigabytes of other output are skipped quickly.
_SIGNATURES = (
    re.compile(r"""MIOpenDriver(\.exe)?["']?\s+(\w+\s+[-\\]|(\w+\s*)?"?\$)"""),
    re.compile(r"conv(?:(?<![^\n`]conv)|(?<=[0-9] conv))\w{0,9} --?\w+[ =]\w"),
    re.compile(r"""\$[{}\w"]+ (conv\w{0,9}|"?\$[{}\w"]+) (-n|--batchsize)[ =]\S+ (-c|--in_channels)\b"""),
)
_DTYPES = {"conv": "float32", "convfp16": "float16", "convbfp16": "bfloat16"}
_SHELL_SYNTAX = re.compile(r"\s#|\s[0-9]?>|[|;&`]")
_VARIABLE = re.compile(r"\$[{(]?[\w@*]+[})]?")
# This is a count from `uniq -c`. Line numbers are followed by a tab or two spaces, and time stamps are longer.
_COUNT = re.compile(r"( *)([1-9][0-9]{0,6}) \S")
_LONGEST_COMMAND = 1 << 14

# Each long name has a letter and a default.
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "forw": ("F", "0"),
    "bias": ("b", "0"),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
    **{
        f"{stem}_{axis}": (letter, default)
        for stem, letters, default in (
            ("in", "!HW", "32"),
            ("fil", "@yx", "3"),
            ("pad", "$pq", "0"),
            ("conv_stride", "#uv", "1"),
            ("dilation", "^lj", "1"),
            ("trans_output_pad", "%YX", "0"),
        )
        for axis, letter in zip("dhw", letters, strict=True)
    },
}
_DEFAULTS = {name: default for name, (_, default) in _FLAGS.items()}
_NAMES = {flag: name for name, (letter, _) in _FLAGS.items() for flag in (f"--{name}", f"-{letter}")}
_CHOICES = {
    "spatial_dim": ("2", "3"),
    "mode": ("conv", "trans"),
    "pad_mode": ("default", "same", "valid"),
    "forw": tuple("01234567"),
}
# These say how the driver runs, not what it computes.
_IRRELEVANT = re.compile(
    "-[tViswSPoCdeaDGM]|--(time|verify|iter|search|wall|solution|printconv|dump_output|verification_cache"
    "|in_data|weights|in_bias|dout_data|gpualloc|math_type|use_hip_graph)"
)
_ONLY_VALUE = {"--pad_val": "0", "-r": "0", "--tensor_vect": "0", "-Z": "0", "--vector_length": "1", "-L": "1"}


def occurs_in(text: str) -> bool:
    return any(signature.search(text) for signature in _SIGNATURES)


def read(text: Iterable[source.Block], tally: Tally) -> None:
    previous: list[str] = []
    try:
        for number, line in _commands(text):
            for command in _COMMAND.finditer(line):
                prefix, base = line[: command.start()], command[1]
                words = _words(line[command.end() :])
                is_logged = "Command [" in prefix or "MIOpen(" in prefix
                if prefix.lstrip().startswith("#"):
                    tally.warn(number, "a command that is commented out is not counted")
                elif variable := _variable(base, words):
                    raise ArgumentError(f"line {number}: put its value in the place of the shell variable {variable}")
                elif base not in _DTYPES:
                    tally.warn(number, f"{base} is not counted: only {', '.join(_DTYPES)} are supported")
                elif not line.endswith("\n") and _looks_cut_off(words, previous, is_logged):
                    cause = "the last command looks cut off, and is not counted; if it is whole, end it with a newline"
                    tally.warn(number, cause, important=True)
                else:
                    previous = words
                    _add(number, base, words, is_logged, _count(number, line, tally), tally)
    except source.CutOffError as error:
        tally.warn(error.line, f"{error}; the commands before that are counted", important=True)


def _commands(text: Iterable[source.Block]) -> Iterator[tuple[int, str]]:
    """Yields each line that holds a command, joined with the lines that continue it after a backslash."""
    first, command = 0, ""
    for number, line in source.lines(text):
        if command or (("MIOpenDriver" in line or "conv" in line or "$" in line) and _COMMAND.search(line)):
            first, command = first if command else number, command + line
            if len(command) > _LONGEST_COMMAND:
                raise ArgumentError(f"line {first}: the command is longer than {_LONGEST_COMMAND:,} characters")
            if command.rstrip().endswith("\\") and line.strip():
                command = command.rstrip().removesuffix("\\") + " "
            else:
                yield first, source.uncoloured(command)
                command = ""
    if command:
        yield first, command


def _count(number: int, line: str, tally: Tally) -> int:
    if not (count := _COUNT.match(line)):
        return 1
    if not count[1]:
        tally.warn(number, "the number that begins the line is taken as its count of calls")
    return int(count[2])


def _words(arguments: str) -> list[str]:
    words = _SHELL_SYNTAX.split(arguments, maxsplit=1)[0].split()
    return [part.strip("\"',") for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])]


def _variable(base: str, words: list[str]) -> str | None:
    """Returns the first shell variable on which the convolution depends."""
    relevant = [word for flag, word in pairwise(["", *words]) if not _IRRELEVANT.fullmatch(flag)]
    found = _VARIABLE.search(" ".join(relevant) if base in _DTYPES else base)
    return found[0] if found else None


def _looks_cut_off(words: list[str], previous: list[str], is_logged: bool) -> bool:
    """Says whether a command seems to end early. Every flag has a default, so half a command is valid too."""
    if is_logged:
        return "-t" not in words[:-1]  # MIOpen writes it last.
    flags, usual = " ".join(words[::2]), " ".join(previous[::2])
    return len(words) % 2 == 1 or (len(words) < len(previous) and usual.startswith(flags))


def _add(line: int, base: str, words: list[str], is_logged: bool, count: int, tally: Tally) -> None:
    try:
        flags = _DEFAULTS | _given(words)
        problems = _problems(_DTYPES[base], flags, is_logged)
        is_mixed = _is_last(flags, "out_layout") != _is_last(flags, "in_layout")
    except ArgumentError as error:
        # Nobody can mend a recording, and the rest of it is still of use.
        if not is_logged:
            raise ArgumentError(f"line {line}: {error}") from None
        tally.warn(line, f"a command is not counted: {error}")
        return
    if is_mixed:
        tally.warn(line, MIXED_LAYOUTS)
    if not is_logged and problems[0].transposed and problems[0].groups > 1:
        tally.warn(line, "-k is taken as all output channels; if the command is from a log, multiply it by -g")
    for problem in problems:
        tally.add(problem, count)


def _given(words: list[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for flag, value in zip(words[::2], words[1::2], strict=False):
        if flag in _NAMES:
            if given.setdefault(_NAMES[flag], value) != value:
                raise ArgumentError(f"--{_NAMES[flag]} is given twice, with different values")
        elif _ONLY_VALUE.get(flag) != value and not _IRRELEVANT.fullmatch(flag):
            raise ArgumentError(f"'{flag} {value}' is not a flag that is supported")
    if len(words) % 2:
        raise ArgumentError(f"{words[-1]!r} is not a flag with a value")
    return given


def _problems(dtype: str, flags: dict[str, str], is_logged: bool) -> list[Problem]:
    def number(name: str) -> int:
        return parse.integer(f"--{name}", flags[name])

    def per_axis(stem: str) -> list[int]:
        # Two-dimensional commands carry depths too, with values that would be invalid.
        return [number(f"{stem}_{axis}") for axis in "dhw"[-number("spatial_dim") :]]

    for name, allowed in _CHOICES.items():
        if flags[name] not in allowed:
            raise ArgumentError(f"--{name} {flags[name]!r} must be one of {', '.join(allowed)}")
    channels, filters, groups = number("in_channels"), number("out_channels"), number("group_count") or 1
    transposed = flags["mode"] == "trans"
    if transposed and is_logged:
        filters *= groups  # MIOpen logs an axis of the filter, where the driver takes the number of channels.
    if channels % groups or filters % groups:
        raise ArgumentError(f"{groups} groups do not divide both {channels} input and {filters} output channels")
    values: dict[str, Any] = {
        "x_shape": [number("batchsize"), channels, *per_axis("in")],
        "w_shape": [
            *((channels, filters // groups) if transposed else (filters, channels // groups)),
            *per_axis("fil"),
        ],
        "dtype": dtype,
        "stride": per_axis("conv_stride"),
        "padding": per_axis("pad"),
        "dilation": per_axis("dilation"),
        "groups": groups,
        "transposed": transposed,
        "output_padding": per_axis("trans_output_pad") if transposed else 0,
        "bias": number("bias") != 0,
        **layouts(_is_last(flags, "in_layout"), _is_last(flags, "fil_layout")),
    }
    if flags["pad_mode"] != "default":
        values["padding"] = _named_padding(flags["pad_mode"], values)
    mask = number("forw") or 0b111
    return [problem_from_fields(values | {"direction": name}) for bit, name in enumerate(PASSES) if mask >> bit & 1]


def _named_padding(mode: str, values: dict[str, Any]) -> Any:
    """Returns MIOpen's padding for a mode. It rounds "same" down, and ignores it if dilated or transposed."""
    if values["transposed"] or (set(values["dilation"]) != {1} and set(values["w_shape"][2:]) != {1}):
        return values["padding"]
    return [total // 2 for total in map(sum, problem_from_fields(values | {"padding": mode}).padding)]


def _is_last(flags: dict[str, str], name: str) -> bool:
    layout = parse.layout(flags[name] or "NCHW")
    if layout not in LAYOUTS:
        raise ArgumentError(f"--{name} {flags[name]!r} is not supported")
    return layout == "channels_last"
