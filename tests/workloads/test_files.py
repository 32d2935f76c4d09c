"""What holds for every kind of file: encodings, damage, limits, and the `problems` command."""

import codecs
import gzip
import io
import json
import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import pycudnn
from pycudnn import _workloads
from pycudnn._workloads import tally
from pycudnn._workloads.source import LONGEST_UNIT
from pycudnn.problem import arguments_of
from tests.workloads import FIXED_LOG, FOLDER, RECORDINGS, counts, net_passes, read, recording, refusal, sample

SAMPLES = {name: recording(name) for name in RECORDINGS} | {
    "table": "model,count,input,weight,stride,padding,dtype\n"
    + "".join(f'r\xe9seau,{n},{n}x4x9x9,"(8, 4, 3, 3)",2x1,1:2x0,bf16\n' for n in range(1, 30)),
    "miopen": "".join(
        f"MIOpen(HIP): Command [LogCmdConvolution] MIOpenDriver conv -n {n} -c 4 -k 16 -z same -g 2 -F 1 -t 1\n"
        for n in range(1, 30)
    ),
    "xla": sample("xla_custom_call.txt"),
    "frontend": sample("frontend_graph.txt"),
    "table by axis": "N,C,H,W,K,R,S,pad_h,dtype\n" + "".join(f"{n},4,9,9,8,3,3,1,bf16\n" for n in range(1, 30)),
    "problems": json.dumps(sorted(map(arguments_of, net_passes(as_cudnn_sees_them=False)), key=str), indent=1),
}
# Cut before its last line, this one gives all three passes.
WITH_ERROR = SAMPLES | {"error": sample("torch_error_params.txt")}
SAVED = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian, gzipped": lambda text: gzip.compress(codecs.BOM_UTF16_BE + text.encode("utf-16-be")),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "two gzip members": lambda text: gzip.compress(text[:700].encode()) + gzip.compress(text[700:].encode()),
}
JUNK = [*"\n\0\x1b\"'\\,;:[]{}()-#x ", "", "0", "-1", "1e999", "9" * 5000, "null", "[]", "{}", "\\ud800", "\u0663"]


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", WITH_ERROR)
def test_the_way_a_file_is_saved_changes_nothing(name, form):
    assert read(SAVED[form](WITH_ERROR[name])) == read(WITH_ERROR[name])


@pytest.mark.parametrize("form", ["utf-8 with a mark", "utf-16 with crlf", "big-endian, gzipped"])
def test_a_pipe_may_deliver_a_byte_at_a_time(form, monkeypatch):
    class SlowPipe(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:1])

    pipe = io.BufferedReader(SlowPipe(SAVED[form](SAMPLES["table"])))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
    assert _workloads.read("-") == read(SAMPLES["table"])


def test_a_log_that_was_emptied_while_it_was_written_is_read():
    assert read("\0" * 100 + SAMPLES[FIXED_LOG]) == read(SAMPLES[FIXED_LOG])


def outcome(content):
    """The workload, or None after a refusal. Either way, all that would be printed is plain and short."""
    try:
        found = read(content)
        texts = [*found.warnings, *(item.label for item in found.items)]
    except pycudnn.ArgumentError as error:
        found, texts = None, [str(error)]
    assert all(text.isprintable() and len(text) < 1000 for text in texts)
    return found


@pytest.mark.seeds(2)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_cut_file_never_gives_a_problem_that_the_whole_lacks(name, seed):
    generator, data = random.Random(seed), SAMPLES[name].encode()
    whole, packed = counts(read(data)), gzip.compress(data)
    for _ in range(10):
        if found := outcome(data[: generator.randrange(len(data))]):
            assert counts(found).items() <= whole.items()
        if found := outcome(packed[: generator.randrange(len(packed))]):
            assert counts(found).items() <= whole.items()
            assert any("cut off" in warning for warning in found.warnings)


@pytest.mark.seeds(2)
@pytest.mark.parametrize("name", WITH_ERROR)
def test_junk_gives_a_workload_or_one_message(name, seed):
    generator = random.Random(seed)
    tokens = re.findall(r"\w+|\W", WITH_ERROR[name])
    numbers = [index for index, token in enumerate(tokens) if token.isdigit()]
    for _ in range(15):
        damaged = tokens.copy()
        for _ in range(generator.choice([1, 3, 100])):
            damaged[generator.choice(generator.choice([numbers, range(len(tokens))]))] = generator.choice(JUNK)
        found = outcome("".join(damaged))
        assert found is None or found.items


LIMITS = {
    "line 2: it is longer than the limit of 4,194,304 characters": lambda: "input,weight\n" + "1" * (LONGEST_UNIT + 1),
    "line 1: it is longer than the limit": lambda: gzip.compress(b"a" * (1 << 22)) * 2500,
    "a JSON value is longer than the limit": lambda: '[{"x_shape": "' + "a" * (2 * LONGEST_UNIT),
    "line 2: a JSON value is longer": lambda: '{"traceEvents": [\n{"name": "' + "a" * (2 * LONGEST_UNIT) + '"}]}',
    "nested deeper than the limit of 64": lambda: "[" * 100_000,
    "line 1: the JSON is nested deeper": lambda: '{"traceEvents": [' + "[" * 65 + "]" * 65 + "]}",
    "too many digits": lambda: '[{"x_shape": ' + "1" * 5000 + "}]",
    "the command is longer than": lambda: "MIOpenDriver conv \\\n" + "-t 1 \\\n" * 10_000,
    "the gzip data is damaged": lambda: gzip.compress(SAMPLES["table"].encode())[:-8] + bytes(8),
    "it is empty": lambda: " \n",
    "it is a binary file": lambda: b"PK\3\4" + random.Random(0).randbytes(999),
    "it is not a cuDNN log": lambda: "[rank0]: nothing here\n",
}


@pytest.mark.parametrize("message", LIMITS)
def test_what_is_past_a_limit_or_no_workload_is_refused(message):
    assert message in refusal(LIMITS[message]())


def test_too_many_problems_are_refused(monkeypatch):
    monkeypatch.setattr(tally, "MOST_PROBLEMS", 10)
    assert "more than 10 distinct problems" in refusal(SAMPLES["miopen"])


def test_a_second_kind_of_log_in_one_file_gets_a_warning():
    text = SAMPLES[FIXED_LOG]
    line = text.count("\n") + 1
    assert read(text + SAMPLES["miopen"]).warnings[-1].startswith(f"line {line}: the file also holds MIOpenDriver")


def test_a_path_that_cannot_be_read_is_the_users_error(tmp_path):
    for path, cause in ((tmp_path / "absent", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(pycudnn.ArgumentError, match=cause):
            _workloads.read(str(path))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**contents):
        for name, text in contents.items():
            Path(name).write_text(text)
        return list(contents)

    return write


def test_logs_add_up_and_each_warning_names_its_file(files):
    text, alone = SAMPLES[FIXED_LOG], read(SAMPLES[FIXED_LOG])
    newer = text.replace("v91900 56", "v92400 43").replace("H200", "H100")
    idle = text[: text.index("I! CuDNN (v91900 56) function cudnnCreate()")]
    merged = _workloads.read(*files(a=text, b=newer, c=idle, d=""))
    assert (merged.kind, merged.is_report) == ("cuDNN log", False)
    assert merged.items == tuple(replace(item, count=2, ran=dict.fromkeys(item.ran, 2)) for item in alone.items)
    assert (merged.cudnn_versions, merged.gpus) == (("9.19.0", "9.24.0"), ("NVIDIA H200", "NVIDIA H100"))
    assert merged.warnings == (
        f"a: {alone.warnings[0]}",
        f"b: {alone.warnings[0]}",
        "c: no convolution was found in this cuDNN log; calls are logged only with CUDNN_LOGLEVEL_DBG=3",
        "d: it is empty",
    )
    with pytest.raises(pycudnn.ArgumentError, match="none of the files has a convolution; c: no convolution"):
        _workloads.read("c", "d")


def test_kinds_mix_and_a_dtype_is_for_the_tables_among_them(files):
    table = "name,input,weight,pass\n{},100x3x32x32,32x3x3x3,fwd\n"
    names = files(a=table.format("stem"), b="MIOpenDriver convfp16 -F 1\n", c=table.format("first"))
    merged = _workloads.read(*names, dtype="half")
    assert [(item.count, item.label) for item in merged.items] == [(3, "stem, first")]
    assert (merged.kind, merged.cudnn_versions, merged.gpus) == ("table + MIOpenDriver commands", (), ())
    assert run("problems", "a", "c").stdout.startswith(b"table: 1 problem, 2 calls")


@pytest.mark.parametrize("names", [("a", "a"), ("a", "./a"), ("a", "link"), ("-", "a", "-")])
def test_a_file_named_twice_is_refused(files, names):
    files(a=SAMPLES["table"])
    Path("link").symlink_to("a")
    with pytest.raises(pycudnn.ArgumentError, match="it is named twice"):
        _workloads.read(*names)


def test_a_bad_file_among_good_ones_is_refused_by_name(files):
    with pytest.raises(pycudnn.ArgumentError, match=r"^b: it is not a cuDNN log"):
        _workloads.read(*files(a=SAMPLES["table"], b="import torch\n"))


def run(*arguments, stdin=b""):
    """With no GPU and no cuDNN to be found."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYCUDNN_LIBRARY": "absent"}
    command = [sys.executable, "-m", "pycudnn", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, env=environment)


def test_the_json_is_a_plain_list_that_reads_back_and_warnings_go_to_stderr():
    finished = run("problems", "-", "--json", stdin=(FOLDER / f"{FIXED_LOG}.gz").read_bytes())
    entries = json.loads(finished.stdout)
    assert finished.returncode == 0
    assert [entry.pop("count") for entry in entries] == [1] * 11
    assert {pycudnn.Problem(**entry) for entry in entries} == net_passes(as_cudnn_sees_them=True)
    assert counts(read(finished.stdout)) == counts(read(SAMPLES[FIXED_LOG]))
    assert re.fullmatch(rb"pycudnn: warning: line \d+ and 1 more: cuDNN refused .*\n", finished.stderr)


def test_the_text_shows_what_ran():
    lines = run("problems", str(FOLDER / "cudnn_graph_api.log.gz")).stdout.decode().splitlines()
    assert lines[0] == "cuDNN log: 11 problems, 11 calls"
    expected = "1 forward 4x16x16x16 * 16x1x5x5 pad 2 groups 16 float16 channels_last graph:engine5"
    assert lines[3].split() == expected.split()


def test_text_from_a_file_stays_text():
    table = "model,input,weight,[/x]\x1b[2J\n[bold]:smile:\x1b]0;a\x07\u202e,1x2x3,4x2x1,0\n"
    finished = run("problems", "-", stdin=table.encode())
    assert rb"[bold]:smile:\x1b]0;a\x07\u202e" in finished.stdout
    assert b"[/x]" in finished.stderr
    assert b"\x1b" not in finished.stdout + finished.stderr


def test_a_user_error_is_one_line_and_exit_2():
    finished = run("problems", "-", "--json", stdin=b"input,weight\n1x2x3,4x2\n")
    assert (finished.returncode, finished.stdout) == (2, b"")
    assert re.fullmatch(rb"pycudnn: error: standard input: line 2: w_shape=\(4, 2\) must .*\n", finished.stderr)
