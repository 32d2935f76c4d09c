import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import pycudnn
from pycudnn import _workloads
from pycudnn._workloads import reading, source
from pycudnn.problem import PASSES, arguments_of
from tests.workloads import TRACE, L, counts, net_passes, read, recording, refusal, sample

LAYER = pycudnn.Problem((128, 96, 56, 56), (96, 1, 7, 7), dtype="bfloat16", padding=3, groups=96)
HEADER = "count,input,weight,padding,groups,dtype\n"
ROW = "2,128x96x56x56,96x1x7x7,3x3,96,bfloat16\n"


def passes(problem, count=1, directions=PASSES):
    return {replace(problem, direction=direction): count for direction in directions}


TABLES = {
    "plain": HEADER + ROW,
    "semicolons": (HEADER + ROW).replace(",", ";"),
    "tabs": (HEADER + ROW).replace(",", "\t"),
    "title and blanks": 'Layers, "final; v2\n\n' + HEADER + "\n,,,,,\n# comment\n" + ROW + "\n",
    "other order and case": "DType, Groups, Pad, W Shape, X Shape, Calls\nbf16, 96, 3, 96X1X7X7, 128 x 96 x 56 x 56, 2",
    "tuples": HEADER + '2.0,"(128, 96, 56, 56)","torch.Size([96, 1, 7, 7])","((3, 3), (3, 3))",96,torch.bfloat16\n',
    "tuples without quotes": HEADER + "2,(128, 96, 56, 56),[96,1,7,7],same,96,BF16\n",
    "markdown": "```\n" + f"|{HEADER[:-1]}|\n|:-|--|--|--|--|-:|\n|{ROW[:-1]}|\n".replace(",", " | ") + "```\n",
    "a layer named like a command": f"layer,{HEADER}conv1 - stem,{ROW}",
    "index column": f",{HEADER}0,{ROW}",
    "two tables joined": (HEADER + "1" + ROW[1:]) * 2,
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(name):
    workload = read(TABLES[name])
    assert (workload.kind, counts(workload), workload.warnings) == ("table", passes(LAYER, 2), ())


def test_the_benchmarks_table_loses_no_row():
    path = Path(__file__).parents[2] / "tools" / "data" / "layers.csv"
    workload = _workloads.read(str(path), dtype="bf16", layout="NHWC")
    calls = sum(int(line.split(",")[1]) for line in path.read_text().splitlines()[1:])
    assert sum(item.count for item in workload.items) == 3 * calls
    assert {(item.problem.dtype, item.problem.layout) for item in workload.items} == {("bfloat16", "channels_last")}
    assert workload.items[0].label == "resnet50, resnext50_32x4d"
    assert workload.warnings == ()


def test_a_row_may_give_every_field():
    table = "input;weight;stride;padding;output padding;transposed;bias;direction;layout;dtype\n"
    (item,) = read(table + "2x4x9;4x3x5;2;1:2;1;yes;TRUE;wgrad;NLC;half").items
    geometry = {"stride": 2, "padding": [(1, 2)], "output_padding": 1, "transposed": True, "bias": True}
    expected = pycudnn.Problem((2, 4, 9), (4, 3, 5), dtype="float16", layout="channels_last", **geometry)
    assert item.problem == replace(expected, direction="backward_filter")


def test_what_a_table_leaves_out_or_open_gets_a_warning():
    warnings = read("1x2x3,4x2x1\ninput,weight,time\n1x2x3,4x2x1,5\n#1x2x4,4x2x1,6\n,,5\n").warnings
    assert warnings == (
        "line 1: a row above the header is not counted",
        "line 2: column 'time' is unknown and was ignored",
        "line 2: there is no dtype column, so float32 is assumed",
        "line 4: a row that is commented out is not counted",
        "line 5: a row without shapes is not counted",
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (HEADER + ROW + ROW.replace(",96,", ",95,"), "line 3: groups=95 does not divide"),
        (HEADER + ROW.replace("bfloat16", "int8"), "line 2: dtype='int8' must be one of"),
        (HEADER + ROW.replace("2,", "1.000,", 1), "line 2: count '1.000' must be a whole number"),
        (HEADER + ROW.replace("2,", "0,", 1), "line 2: count=0 must be at least 1"),
        (HEADER + ROW.replace("3x3", "__import__('os')"), "line 2: padding \"__import__('os')\" must look like"),
        (HEADER + ROW.replace("56x56", "56\N{SUPERSCRIPT TWO}"), "must look like 128x96x56x56"),
        (HEADER + ROW[:-13], "line 2: the row has 4 cells, but the header has 6"),
        (HEADER + ROW.replace("3x3", "3,3"), "line 2: the row has 7 cells"),
        (HEADER + ROW.replace("96x1x7x7", ""), "line 2: the weight cell is empty"),
        (HEADER + ROW.replace("bfloat16", ""), "line 2: the dtype cell is empty"),
        (HEADER.replace("padding", "paddin") + ROW, "line 1: column 'paddin' is unknown; rename it, to 'padding'"),
        (HEADER.replace("groups", "pad") + ROW, "line 1: more than one column gives the padding"),
        ("input;weight\n8x1,024x7;4x1,024x1\n", "line 2: input '8x1,024x7' is ambiguous"),
        ('input,weight,model\n1x2x3,4x2x1,"a\n1x2x4,4x2x1,b\n', "line 2: a quote is left open"),
        (HEADER, "no convolution was found in this table"),
    ],
)
def test_a_bad_table_is_refused_with_line_and_cause(table, message):
    assert message in refusal(table)


GROUPED = replace(L, w_shape=(48, 12, 1, 5), groups=2, stride=(2, 1), padding=(0, 2), dilation=(1, 3))
VOLUME = pycudnn.Problem((4, 24, 6, 20, 22), (48, 24, 2, 3, 5), dtype="float32", stride=(2, 1, 1), padding=(0, 1, 2))
LINE = pycudnn.Problem((4, 24, 99), (48, 24, 5), dtype="float32", padding=2)


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (sample("table_column_per_axis.csv"), L),
        ("N,C,H,W,K,R,S,P,Q,pad\n4,24,20,20,48,3,3,20,20,1\nTotal,,,,,,,,,", L),
        ("name,N,C,H,W,K,R,S,pad\na,4,24,20,20,48,3,3,1\nTotal,4,24,20,20,48,3,3,1", L),
        ("Batch Size;In Channels;Height;Width;Out Channels;Kernel Size;Padding\n4;24;20;20;48;3;same", L),
        ("W,H,C,N,K,Filter width (S),Filter height (R),pad_w,pad_h,wstride,hstride\n20,20,24,4,48,3,3,1,1,1,1", L),
        ("input,out_channels,kernel_size,pad\n4x24x20x20,48,(3, 3),1", L),
        ("n,c,h,w,k,r,s,g,u,v,pad_h,pad_w,dil_h,dil_w\n4,24,20,20,48,1,5,2,2,1,0,2,1,3", GROUPED),
        ("mb,ic,ih,iw,oc,kh,kw,groups,sh,sw,ph,pw,dilation\n4,24,20,20,48,1,5,2,2,1,0,2,1x3", GROUPED),
        ("input,weight,groups,stride_h,pad_w,dilation_w\n4x24x20x20,48x12x1x5,2,2,2,3", GROUPED),
        ("N,C,D,H,W,K,T,R,S,stride_d,pad_d,pad_h,pad_w\n4,24,6,20,22,48,2,3,5,2,0,1,2", VOLUME),
        ("N,C,D,H,W,K,T,R,S,pad\n4,24,,20,20,48,,3,3,1", L),
        ("batch,cin,length,cout,kernel,pad\n4,24,99,48,5,2", LINE),
        (
            "N,C,H,W,K,R,S,pad,g,transposed\n4,24,20,20,48,3,3,1,2,1",
            replace(L, w_shape=(24, 24, 3, 3), groups=2, transposed=True),
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_table_may_have_a_column_for_each_axis(table, problem):
    workload = read(table, dtype="float32")
    assert counts(workload) == passes(problem)
    assert not any("unknown" in warning for warning in workload.warnings)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            "name,C,H,W,K,time\na,24,20,20,48,1",
            "has name, c, h, w, k, time, and lacks N (batch size), S (filter width)",
        ),
        ("N,C,H,W,Cout,K,S\n4,24,20,20,48,3,1", "more than one column gives the output channels: 'cout' and 'k'"),
        ("N,C,H,W,K,kernel,S\n4,24,20,20,48,3,1", "line 2: both the filter size and the filter width are given"),
        ("N,C,H,W,K,R,S,P,Q\n4,24,20,20,48,3,3,1,1", "line 2: the output height is 1, but the other cells make it 18"),
        ("N,C,H,W,K,R,S,pad_top\n4,24,20,20,48,3,3,1", "column 'pad_top' is unknown"),
        ("N,C,H,W,K,R,S,pad,pad_h\n4,24,20,20,48,3,3,1,2", "line 2: the padding is given both as a whole and"),
        ("N,C,H,W,K,R,S\n4,24,,20,48,3,3", "line 2: the row has a filter height, but lacks the input height"),
        ("N,C,H,W,K,R,S\n4,24,20,20,,3,3", "line 2: the row lacks the output channels"),
        ("N,C,H,W,K,R,S,G\n4,24,20,20,48,3,3,5", "line 2: 5 groups do not divide"),
    ],
)
def test_columns_for_axes_that_are_missing_or_ambiguous_are_refused(table, message):
    assert message in refusal(table)


def test_single_letters_beside_whole_shapes_are_other_columns():
    workload = read("input,weight,pad,n,p,g\n4x24x20x20,48x24x3x3,1,7,7,7\n", dtype="float32")
    assert (counts(workload), len(workload.warnings)) == (passes(L), 3)


def test_a_long_header_is_read_or_refused_for_its_length():
    def table(columns):
        return "".join(f"metric{number}," for number in range(columns)) + HEADER + "0," * columns + ROW

    assert counts(read(table(2000))) == passes(LAYER, 2)
    assert "line 1: the header is longer than the limit of 131,072" in refusal(HEADER[:-1] + ",x" * 70_000 + "\n" + ROW)
    assert "line 1: the header is longer than the limit of 131,072" in refusal(table(15_000))


def test_a_dtype_that_would_be_ignored_is_refused():
    assert "has its own dtype column" in refusal(HEADER + ROW, dtype="fp16")
    assert "not a table" in refusal(recording(TRACE), dtype="fp16")


COMMAND = "./bin/MIOpenDriver convbfp16 -n 128 -c 96 -H 56 -W 56 -k 96 -y 7 -x 7 -p 3 -q 3 -g 96 -F 1 -t 1\n"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] " + COMMAND
COMMANDS = {
    "typed": COMMAND,
    "logged": "starting\n" + LOGGED + "done\n",
    "windows": COMMAND.replace("./bin/MIOpenDriver", '"C:\\Program Files\\MIOpenDriver.exe"'),
    "in backticks": f"The slow layer:\n\n`{COMMAND.strip()}`\n",
    "in backticks without the program": f"`{COMMAND.strip().removeprefix('./bin/MIOpenDriver ')}`\n",
    "with a math type": LOGGED.replace("\n", " -M 0\n"),
    "variables that change nothing": COMMAND.replace("-t 1", "-i $RUNS > $OUT"),
    "numbered by cat": f"    12\t{COMMAND}",
    "numbered by history": f"  512  {COMMAND}",
    "after a time stamp": f"1767225600 {LOGGED}",
    "without the program": COMMAND.removeprefix("./bin/MIOpenDriver "),
    "script": "#!/bin/sh\n" + COMMAND.replace("-t 1", "-t 1 2>&1 | tee out # -n 1").replace(" -k", " \\\n  -k"),
    "long flags": "MIOpenDriver convbfp16 --batchsize=128 --in_channels 96 --in_h 56 --in_w 56 --out_channels 96 "
    "--fil_h 7 --fil_w 7 --pad_mode same --group_count 96 --forw 1 --conv_stride_d 0 --dilation_d 0 --out_layout NCHW",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_miopen_commands_as_people_keep_them(name):
    workload = read(COMMANDS[name])
    assert (workload.kind, counts(workload), workload.warnings) == ("MIOpenDriver commands", {LAYER: 1}, ())


@pytest.mark.parametrize(
    ("flags", "shapes", "fields"),
    [
        ("", ((100, 3, 32, 32), (32, 3, 3, 3)), {}),
        (
            "-H 9 -W 11 -y 1 -x 5 -p 0 -q 2 -u 1 -v 2 -l 3 -j 1 -b 1 -I NHWC -O NHWC",
            ((100, 3, 9, 11), (32, 3, 1, 5)),
            {"padding": (0, 2), "stride": (1, 2), "dilation": (3, 1), "bias": True}
            | {"layout": "channels_last", "w_layout": "contiguous"},
        ),
        (
            "-m trans -c 8 -k 6 -g 2 -u 2 -v 2 -Y 1",
            ((100, 8, 32, 32), (8, 3, 3, 3)),
            {"transposed": True, "groups": 2, "stride": 2, "output_padding": (1, 0)},
        ),
        (
            "--spatial_dim 3 --in_d 5 --fil_d 2 --pad_d 1",
            ((100, 3, 5, 32, 32), (32, 3, 2, 3, 3)),
            {"padding": (1, 0, 0)},
        ),
        ("-z same -y 4 -x 5", ((100, 3, 32, 32), (32, 3, 4, 5)), {"padding": (1, 2)}),
    ],
)
def test_miopen_flags(flags, shapes, fields):
    assert counts(read(f"MIOpenDriver conv -F 0 {flags}\n")) == passes(
        pycudnn.Problem(*shapes, dtype="float32", **fields)
    )


@pytest.mark.parametrize("command", [COMMAND, LOGGED, COMMAND.removeprefix("./bin/MIOpenDriver ")])
def test_counts_from_uniq_are_calls(command):
    workload = read(f"     40 {command}      3 {command.replace('-F 1', '-F 2')}")
    assert (counts(workload), workload.warnings) == ({LAYER: 40, replace(LAYER, direction="backward_data"): 3}, ())
    (warning,) = read(f"40 {command}").warnings
    assert "taken as its count" in warning


@pytest.mark.parametrize(("prefix", "filters"), [("MIOpen(HIP): Command [LogCmdConvolution] ", 8), ("", 2)])
def test_a_logged_transposed_command_gives_its_filters_per_group(prefix, filters):
    workload = read(f"{prefix}./bin/MIOpenDriver convfp16 -c 32 -k 8 -y 4 -x 4 -m trans -g 4 -F 1 -t 1\n")
    assert [item.problem.w_shape for item in workload.items] == [(32, filters, 4, 4)]
    assert ["multiply it by -g" in warning for warning in workload.warnings] == ([] if prefix else [True])


def test_the_program_may_be_a_variable_but_not_the_operation():
    script = "DRIVER=./bin/MIOpenDriver\n" + COMMAND.replace("./bin/MIOpenDriver", '"$DRIVER"')
    assert counts(read(script)) == {LAYER: 1}
    assert "line 2: put its value in the place of the shell variable $OP" in refusal(script.replace("convbfp16", "$OP"))


@pytest.mark.parametrize(
    ("arguments", "variable"), [("${KIND} -n ${N}", "${KIND}"), ("conv -n $N", "$N"), ('"$@"', "$@"), ("conv $A", "$A")]
)
def test_a_shell_variable_is_refused_by_name(arguments, variable):
    message = refusal(f"#!/bin/sh\nN=4\n./bin/MIOpenDriver {arguments}\n")
    assert f"line 3: put its value in the place of the shell variable {variable}" in message


def test_the_miopen_samples():
    half = replace(L, dtype="float16")
    assert counts(read(sample("miopen_backticks.md"))) == {half: 1}
    assert [item.count for item in read(sample("miopen_uniq_counts.txt")).items] == [40, 3]
    assert read(sample("miopen_logged_grouped_transposed.log")).items[0].problem.w_shape == (32, 8, 4, 4)
    assert counts(read(sample("miopen_math_type.log"))) == {
        replace(half, x_shape=(32, 64, 56, 56), w_shape=(64, 64, 3, 3)): 1
    }
    assert "line 3: put its value in the place of the shell variable ${KIND}" in refusal(
        sample("miopen_script_variables.sh")
    )


def test_the_miopen_mask_chooses_passes():
    assert counts(read(COMMAND.replace("-F 1", "-F 6") * 2)) == passes(LAYER, 2, PASSES[1:])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (COMMAND.replace("convbfp16", "convint8"), "convint8 is not counted"),
        ("MIOpenDriver bnorm -n 8\n", "bnorm is not counted"),
        ("# " + COMMAND, "commented out"),
        (LOGGED.replace("-g 96", "-g 5"), "5 groups do not divide"),
        (LOGGED[:-16], "cut off"),
        (COMMAND[: COMMAND.index(" -p")], "cut off"),
    ],
)
def test_a_miopen_command_that_is_not_counted_gets_a_warning(line, cause):
    workload = read(COMMAND + line)
    assert counts(workload) == {LAYER: 1}
    assert workload.warnings[0].startswith("line 2: ")
    assert cause in workload.warnings[0]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("-h 7", "'-h 7' is not a flag"),
        ("-r 1", "'-r 1' is not a flag"),
        ("--batchsize 4", "--batchsize is given twice"),
        ("-u $S", "put its value in the place of the shell variable $S"),
        ("-u two", "--conv_stride_h 'two' must be a whole number"),
        ("-I CHWN", "--in_layout 'CHWN' is not supported"),
        ("-u", "'-u' is not a flag with a value"),
    ],
)
def test_a_typed_miopen_command_with_a_fault_is_refused(extra, message):
    assert f"line 2: {message}" in refusal(f"{COMMAND}{COMMAND[:-1]} {extra}\n")


def test_the_recorded_trace_gives_the_eleven_passes():
    trace = json.loads(recording(TRACE))
    for text in (recording(TRACE), json.dumps(trace), json.dumps(trace["traceEvents"])):
        workload = read(text)
        assert (workload.kind, workload.warnings) == ("PyTorch trace", ())
        assert counts(workload) == dict.fromkeys(net_passes(as_cudnn_sees_them=False), 1)


def test_a_trace_from_the_installed_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    x, w = torch.ones(2, 4, 9, requires_grad=True), torch.ones(6, 2, 3)
    image, depthwise = torch.ones(1, 4, 5, 5), torch.ones(4, 1, 3, 3).to(memory_format=torch.channels_last)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        for _ in range(2):
            functional.conv1d(x, w, stride=2, groups=2).sum().backward()
        result = functional.conv2d(image, depthwise, torch.ones(4), padding=[1], groups=4)
        torch._convolution(x, w, None, [1], [0], [1], False, [0], 2, False, False, True, True)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert result.is_contiguous(memory_format=torch.channels_last)
    line = pycudnn.Problem(x.shape, w.shape, dtype="float32", groups=2)
    fields = {"dtype": "float32", "layout": "channels_last", "padding": 1, "groups": 4, "bias": True}
    expected = passes(replace(line, stride=2), 2, PASSES[:2]) | {line: 1}
    expected[pycudnn.Problem(image.shape, depthwise.shape, **fields)] = 1
    assert counts(_workloads.read(str(tmp_path / "trace.json"))) == expected


def test_what_a_trace_leaves_out_gets_a_warning():
    text = recording(TRACE)
    workload = read(
        text.replace("aten::conv_transpose2d", "aten::cudnn_convolution_relu").replace("c10::Half", "int", 40)
    )
    assert len(workload.items) < 11
    assert any("dtype='int'" in warning for warning in workload.warnings)
    assert any("aten::cudnn_convolution_relu is not supported" in warning for warning in workload.warnings)
    assert "profile with record_shapes=True" in refusal(text.replace("Input Dims", "Other"))


def test_a_trace_without_strides_is_taken_as_contiguous():
    workload = read(sample("trace_without_strides.json"))
    assert counts(workload) == {L: 1}
    assert workload.warnings == (
        "line 4: this release of PyTorch records no strides, so the contiguous layout is assumed",
    )
    expected = {replace(each, layout="contiguous"): 1 for each in net_passes(as_cudnn_sees_them=False)}
    assert counts(read(recording(TRACE).replace("Input Strides", "Other"))) == expected


@pytest.mark.parametrize("shapes", ["Input Dims", "Input dims"])
def test_a_trace_too_old_to_show_the_geometry_is_refused(shapes):
    text = sample("trace_without_strides.json").replace("Concrete Inputs", "Other").replace("Input Dims", shapes)
    assert "its stride and padding are unknown without 'Concrete Inputs'; use PyTorch 2.1" in refusal(text)


def test_float64_in_a_trace_is_never_channels_last():
    expected = {replace(each, dtype="float64", layout="contiguous"): 1 for each in net_passes(as_cudnn_sees_them=False)}
    assert counts(read(recording(TRACE).replace("c10::Half", "double"))) == expected


def test_a_cut_trace_gives_the_events_that_are_whole():
    text = recording(TRACE)
    cut = text[: text.index('"aten::convolution"') + 30]
    workload = read(cut)
    assert [item.problem.direction == "forward" for item in workload.items] == [False] * 7
    assert workload.warnings == (
        f"line {cut.count(chr(10)) + 1}: the JSON is cut off; the events before that are counted",
    )


def test_a_trace_longer_than_the_buffer_is_read_on_one_line():
    events = json.loads(recording(TRACE))["traceEvents"]
    workload = read(json.dumps({"traceEvents": events * 800}))
    assert counts(workload) == dict.fromkeys(net_passes(as_cudnn_sees_them=False), 800)


ODD_VALUES = [
    *("NaN", "-Infinity", "1e999", "9" * 30, "9" * 5000, "[" * 62 + "]" * 62),
    *('"a\x01\tb\nc"', '"\udcff"', r'"\udc00 \ud800"', '"NaN, ]"', '{"name": "aten::convolution", "ph": "X"}'),
]


@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: ascii(value[:12]))
def test_what_profilers_write_beyond_json_changes_nothing(value):
    text = sample("trace_without_strides.json").replace('"ts": 10', f'"ts": {value}').replace("}\n ]\n", "},\n ],\n")
    assert counts(read((text * 2).encode(errors="surrogateescape"))) == {L: 2}


def test_a_trace_is_read_alike_wherever_its_pieces_end(monkeypatch):
    text = sample("trace_without_strides.json").replace('"ts": 10', '"ts": [NaN, -Infinity, "\\udc00" ,\n]')
    expected = read(text)
    monkeypatch.setattr(reading, "_HEAD", 50)
    for size in range(1, 12):
        monkeypatch.setattr(source, "_READ_BYTES", size)
        assert read(text) == expected


def test_a_damaged_trace_is_refused_with_its_line():
    text = sample("trace_without_strides.json")
    assert "line 8: this is not valid JSON" in refusal(text.replace('"pid": 1', '"pid" 1'))
    assert "a trace is mixed with another kind of JSON" in refusal(text + '{"x_shape": [1, 2, 3]}')


def test_only_a_trace_needs_ijson(monkeypatch):
    monkeypatch.setitem(sys.modules, "ijson", None)
    assert refusal(recording(TRACE)).endswith("reading a trace needs the package ijson: pip install ijson")
    assert counts(read(ENTRY)) == {LAYER: 2}
    program = "import sys; sys.modules['ijson'] = None; import pycudnn.cli"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


ENTRY = json.dumps(arguments_of(LAYER) | {"count": 2})


@pytest.mark.parametrize("text", [f"[{ENTRY}, {ENTRY}]", f"{ENTRY}\n{ENTRY}\n", f"[{ENTRY},]\n[{ENTRY}]"])
def test_lists_of_problems_add_up(text):
    assert counts(read(text.replace('"groups": 96', '"groups": 96.0'))) == {LAYER: 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"[\n{ENTRY},\n{ENTRY.replace('groups', 'gruops')}]", "line 3: a problem has no field 'gruops'; is 'groups'"),
        (f"[{ENTRY.replace('alignment', 'groups')}]", "line 1: 'groups' is given twice"),
        (f"[{ENTRY.replace(': 2}', ': true}')}]", "count=True must be an integer"),
        ('[{"x_shape": [1, 2, 3]}]', "lacks w_shape and dtype"),
        (f"[{ENTRY},\n7]", "line 2: a problem must be an object"),
        (f"[{ENTRY}\n{ENTRY}]", "line 2: this is not valid JSON"),
        (f"[{ENTRY},\n{ENTRY[:40]}", "line 2: the JSON is cut off"),
        (f"// layers\n[{ENTRY}]", "other text stands before the JSON"),
        ('{"format": 2, "searches": []}', "the report has format 2"),
        ('{"searches": [{"count": 1}]}', "line 1: searches[0]: a search must be an object with a problem"),
        ("[]", "no convolution was found"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_json_is_refused_with_line_and_cause(text, message):
    assert message in refusal(text)


def test_a_list_longer_than_the_buffer_is_streamed_and_keeps_its_lines():
    text = "[" + f"{ENTRY}{' ' * 5000},\n" * 2500
    assert counts(read(text + "]")) == {LAYER: 5000}
    assert "line 2501: a problem must be an object" in refusal(text + "7]")


def test_no_depth_of_nesting_exhausts_the_stack():
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        message = refusal(ENTRY.replace('"groups": 96', f'"groups": {"[" * depth}{"]" * depth}'))
        assert "groups=" in message or "nested deeper" in message


def test_a_search_report_gives_back_its_workload():
    searched = {"problem": arguments_of(LAYER), "count": 3, "label": "stem", "ran_counts": {"graph:engine5": 3}}
    unreached = replace(LAYER, direction="backward_data")
    report = {"format": 1, "searches": [searched], "pending": [{"problem": arguments_of(unreached)}]}
    expected = (_workloads.Item(LAYER, 3, {"graph:engine5": 3}, "stem"), _workloads.Item(unreached, 1))
    assert read(json.dumps(report)).items == expected
    assert read(json.dumps(report).replace("}]", "},]")).items == expected
    assert (read(json.dumps(report)).is_report, read(ENTRY).is_report) == (True, False)


def test_problems_that_differ_are_described_differently():
    changes = [
        {"direction": "backward"},
        {"direction": "backward", "need": (True, False, False)},
        {"padding": ((3, 2), 3)},
        {"stride": (1, 2)},
        {"dilation": (1, 2)},
        {"transposed": True},
        {"layout": "channels_last"},
        {"w_layout": "channels_last"},
        {"alignment": 2},
        {"dw_dtype": "float32"},
        *({name: True} for name in ("bias", "accumulate", "scaled")),
    ]
    lines = {_workloads.describe(replace(LAYER, **change)) for change in [{}, *changes]}
    assert len(lines) == len(changes) + 1
    assert "forward 128x96x56x56 * 96x1x7x7 pad 3 groups 96 bfloat16" in lines
