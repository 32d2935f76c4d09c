"""Tables as benchmarks write them: commented headers, layouts, passes and results."""

from dataclasses import replace

import pytest

import pycudnn
from pycudnn.problem import PASSES
from tests.workloads import L, counts, read, refusal, sample

HEADER, ROW = "N,C,H,W,K,R,S,pad", "4,24,20,20,48,3,3,1"


def passes(*problems):
    return {replace(problem, direction=direction): 1 for problem in problems for direction in PASSES}


def table(columns, *rows):
    return "\n".join([f"{HEADER},{columns}", *(f"{ROW},{row}" for row in rows)])


def test_the_sample_with_a_commented_header():
    assert counts(read(sample("table_slashed_header.txt"))) == passes(
        pycudnn.Problem((4, 24, 12, 20), (40, 24, 3, 5), dtype="float32", padding=(1, 2)),
        pycudnn.Problem((4, 40, 6, 10), (16, 40, 1, 1), dtype="float32", stride=2),
    )


def test_the_sample_with_a_pass_in_each_row():
    forward = pycudnn.Problem((2, 8, 20, 36), (16, 8, 3, 5), dtype="float32", stride=(1, 2), padding=(1, 2))
    expected = {forward: 1, replace(forward, direction="backward_filter"): 1}
    assert counts(read(sample("table_pass_per_row.csv"))) == expected


def test_the_sample_with_layout_columns():
    workload = read(sample("table_format_columns.txt"), dtype="float32")
    layer = pycudnn.Problem((2, 16, 10, 18), (24, 16, 3, 3), dtype="float32", padding=1, layout="channels_last")
    assert (counts(workload), workload.warnings) == (passes(layer), ())


@pytest.mark.parametrize("delimiter", [",", "\t", " ", "   "])
@pytest.mark.parametrize("mark", ["", "#", "# ", "//", "// ", "//\t", "% "])
def test_a_header_may_be_a_comment(mark, delimiter):
    header, row = (line.replace(",", delimiter) for line in (HEADER, ROW))
    workload = read(f"// the input and weight of each layer\n{mark}{header}\n// stem\n{row}\n", dtype="float32")
    assert (counts(workload), workload.warnings) == (passes(L), ())


def test_a_comment_that_names_columns_gives_way_to_the_header():
    assert counts(read(f"// input, weight\n\n{HEADER}\n{ROW}")) == passes(L)


def test_a_row_in_a_comment_gets_a_warning():
    workload = read(f"{HEADER}\n//{ROW}\n{ROW}", dtype="float32")
    assert (counts(workload), workload.warnings) == (passes(L), ("line 2: a row that is commented out is not counted",))


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#REF!", "#NAME?"])
def test_a_spreadsheets_error_is_no_comment(error):
    assert f"line 3: batch size '{error}' must be" in refusal(f"{HEADER}\n{ROW}\n{error}{ROW[1:]}")


def test_a_layout_may_be_given_again_if_the_table_agrees():
    text = table("data_format", "NHWC")
    assert read(text, layout="channels_last") == read(text)
    assert "has its own layout column" in refusal(text, layout="contiguous")


def test_a_second_commented_header_must_be_the_same():
    first = f"//{HEADER}\n{ROW}\n"
    assert set(counts(read(first * 2)).values()) == {2}
    assert "line 3: a second header has other columns" in refusal(first + first.replace("N,C", "C,N"))


@pytest.mark.parametrize(
    ("columns", "cells", "fields"),
    [
        ("data_format", "NHWC", {"layout": "channels_last"}),
        ("Format", "CUDNN_TENSOR_NHWC", {"layout": "channels_last"}),
        ("out_layout", "NHWC", {"layout": "channels_last"}),
        ("in_layout,fil_layout,out_layout", "NHWC,KCRS,NHWC", {"layout": "channels_last", "w_layout": "contiguous"}),
        ("precision", "fp16", {"dtype": "float16"}),
        ("num_groups", "2", {"groups": 2, "w_shape": (48, 12, 3, 3)}),
        ("type", "ConvTranspose2d", {"transposed": True, "w_shape": (24, 48, 3, 3)}),
        ("op", "Conv2d", {}),
        ("dtype,precision", "float32,tf32", {}),
        ("layout", "\x1b[32mNHWC\x1b[0m", {"layout": "channels_last"}),
        ("stride", "\N{FULLWIDTH DIGIT TWO}", {"stride": 2}),
        ("layout,input_format", "NCHW,png", {}),
        ("gops,T (ms),padded_time_us,fwd_algo,duration", "1.5,2,3,CUDNN_CONVOLUTION_FWD_ALGO_FFT,4", {}),
    ],
)
def test_other_names_for_columns(columns, cells, fields):
    assert counts(read(table(columns, cells))) == passes(replace(L, **fields))


@pytest.mark.parametrize("column", ["OP", "dir", "mode", "pass", "conv type"])
@pytest.mark.parametrize("names", ["FWD BWD_D BWD_F", "fprop dgrad wgrad", "Forward BackwardData BackwardWeights"])
def test_each_row_may_be_one_pass(column, names):
    assert [item.problem.direction for item in read(table(column, *names.split())).items] == list(PASSES)


def test_an_output_in_another_layout_gets_a_warning():
    workload = read(table("input_format,output_format", "NCHW,NHWC"), dtype="float32")
    assert counts(workload) == passes(L)
    assert workload.warnings == ("line 2: the input and output differ in layout; the input's is taken for both",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("input_stride_w", "1", "2"), "line 3: column 'input_stride_w' is unknown and is not 1"),
        (table("op", "BWD"), "line 2: column 'op' holds 'BWD', which is not understood"),
        (table("op", "FWD", "UPD"), "line 3: column 'op' holds both 'FWD' and 'UPD'"),
        (table("precision", "int8"), "column 'precision' holds 'int8'"),
        (table("order", "NHWC"), "column 'order' is unknown and holds 'NHWC'"),
        (table("which", "wgrad"), "column 'which' is unknown and holds 'wgrad'"),
        (table("op,dir", "fwd,wgrad"), "more than one column gives the direction"),
        (table("group_size", "8"), "line 1: column 'group_size' is unknown"),
        (table("forw", "4"), "line 1: column 'forw' is unknown"),
        (table("dir", "W"), "column 'dir' holds 'W'"),
        (table("grups", "2"), "line 1: column 'grups' is unknown"),
        (table("output_format", "CHWN"), "the output's layout='CHWN'"),
        ("input,weight,pad_top\n1x2x3,4x2x1,1", "line 1: column 'pad_top' is unknown"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_column_that_could_change_the_problem_is_refused_by_name(text, message):
    assert message in refusal(text)
