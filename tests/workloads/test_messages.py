"""What people paste in bug reports: PyTorch's error text, and XLA's custom calls."""

import json
import re
from dataclasses import replace

import pytest

import pycudnn
from pycudnn import _workloads
from pycudnn._core.strides import packed_strides
from pycudnn.problem import PASSES
from tests.workloads import FIXED_LOG, L, counts, read, recording, refusal, sample

HALF = replace(L, dtype="float16")
ERROR = sample("torch_error_params.txt")
ENDINGS = {
    "forward": "Forward algorithm: 1\n",
    "backward_data": "Additional pointer addresses: \n    grad_output: 0x7f0000000200\n    grad_input: 0x7f0000000000\n"
    "Backward data algorithm: 4\n",
    "backward_filter": "Additional pointer addresses: \n    grad_output: 0x7f0000000200\n"
    "    grad_weight: 0x7f0000000400\nBackward filter algorithm: 3\n",
}
LAYERS = [
    HALF,
    pycudnn.Problem((2, 8, 9, 11), (6, 4, 1, 5), dtype="bfloat16", layout="channels_last", groups=2, stride=(2, 3)),
    pycudnn.Problem((2, 8, 5, 9, 7), (6, 8, 2, 3, 1), dtype="float64", padding=(0, 2, 1), dilation=(1, 2, 1)),
    pycudnn.Problem((2, 8, 5, 9, 7), (8, 1, 3, 3, 3), dtype="float32", layout="channels_last", groups=8),
]
C_TYPES = {"float16": "half", "bfloat16": "bfloat16", "float32": "float", "float64": "double"}


def script(problem):
    name = C_TYPES[problem.dtype].replace("bfloat16", "unsupported")
    to_last = ".to(memory_format=torch.channels_last)" * (problem.layout == "channels_last")
    return (
        "You can try to repro this exception using the following code snippet.\n\nimport torch\n"
        f"data = torch.randn({list(problem.x_shape)}, dtype=torch.{name}, device='cuda', requires_grad=True){to_last}\n"
        f"net = torch.nn.Conv{len(problem.stride)}d({problem.x_shape[1]}, {problem.w_shape[0]}, "
        f"kernel_size={list(problem.w_shape[2:])}, padding={[before for before, _ in problem.padding]}, "
        f"stride={list(problem.stride)}, dilation={list(problem.dilation)}, groups={problem.groups})\n"
        "out = net(data)\n\n"
    )


def error_text(problem, weight_address="0x7f0000000400"):
    def listed(numbers):
        return "".join(f"{number}, " for number in numbers)

    is_last, dtype = problem.layout == "channels_last", f"CUDNN_DATA_{C_TYPES[problem.dtype].upper()}"
    geometry = {
        "padding": [pair[0] for pair in problem.padding],
        "stride": problem.stride,
        "dilation": problem.dilation,
    }
    lines = ["ConvolutionParams ", f"    data_type = {dtype}"]
    lines += [f"    {name} = {[*values, 0][:3]}" for name, values in geometry.items()]
    lines += [f"    groups = {problem.groups}", "    deterministic = false"]
    for name, shape in (("input", problem.x_shape), ("output", problem.y_shape)):
        lines += [f"{name}: TensorDescriptor 0x55d0", f"    type = {dtype}", f"    nbDims = {len(shape)}"]
        lines += [f"    dimA = {listed(shape)}", f"    strideA = {listed(packed_strides(shape, is_last))}"]
    lines += ["weight: FilterDescriptor 0x55d8", f"    type = {dtype}"]
    lines += [
        f"    tensor_format = CUDNN_TENSOR_{'NHWC' if is_last else 'NCHW'}",
        f"    nbDims = {len(problem.w_shape)}",
    ]
    lines += [f"    dimA = {listed(problem.w_shape)}", "Pointer addresses: ", "    input: 0x7f0000000000"]
    lines += ["    output: 0x7f0000000200", f"    weight: {weight_address}", ENDINGS[problem.direction]]
    return "\n".join(lines)


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


PASTED = {
    "plain": lambda text: text,
    "rank": lambda text: prefixed(text, "[rank3]: "),
    "selected after the prefix": lambda text: prefixed(text[text.index("Conv") :], "[rank3]: ")[9:],
    "time stamps": lambda text: prefixed(text, "2026-01-05T12:00:00.123Z 7: "),
    "pytest": lambda text: prefixed(text, "E       "),
    "coloured": lambda text: prefixed(text, "\x1b[31m").replace("\n", "\x1b[0m\n"),
    "one line": lambda text: " ".join(text.split()),
    "inside json": lambda text: json.dumps({"level": "error", "message": text}),
    "below a traceback": lambda text: "    return F.conv2d(\n        input, weight, bias, self.stride\n    )\n" + text,
    "far down a log": lambda text: "step 1 loss = 0.5\n" * 40_000 + text + "type = 3\n",
}


@pytest.mark.parametrize("form", PASTED)
def test_pytorchs_error_as_people_paste_it(form):
    assert read(PASTED[form](ERROR)) == _workloads.Workload("PyTorch error", (_workloads.Item(HALF, 1),))


@pytest.mark.parametrize("with_script", [False, True])
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("layer", LAYERS, ids=_workloads.describe_layer)
def test_an_error_gives_its_layer_and_pass(layer, direction, with_script):
    problem = replace(layer, direction=direction)
    workload = read(script(problem) * with_script + error_text(problem))
    assert (counts(workload), workload.warnings) == ({problem: 1}, ())


def test_the_addresses_give_the_alignment_and_an_old_release_numbers_bfloat16():
    assert counts(read(error_text(HALF, "0x7f0000000404"))) == {replace(HALF, alignment=4): 1}
    assert counts(read(ERROR.replace("CUDNN_DATA_HALF", "(unknown data-type 9)"))) == {replace(L, dtype="bfloat16"): 1}


@pytest.mark.parametrize("end", ["Pointer", "output: Tensor", "ConvolutionParams"])
@pytest.mark.parametrize("layer", [LAYERS[0], *LAYERS[2:]], ids=_workloads.describe_layer)
def test_an_error_that_ends_before_its_pass_gives_all_three(layer, end):
    workload = read((script(layer) + error_text(layer)).partition(end)[0])
    assert counts(workload) == {replace(layer, direction=each): 1 for each in PASSES}
    assert workload.warnings == ("line 1: the text does not say which pass failed, so all three are listed",)


def test_errors_add_up_even_where_ranks_alternate():
    first, second = (prefixed(error_text(LAYERS[rank]), f"[rank{rank}]: ").splitlines(keepends=True) for rank in (0, 1))
    alternating = "".join(one + other for one, other in zip(first, second, strict=True))
    assert counts(read(alternating + ERROR)) == {LAYERS[0]: 2, LAYERS[1]: 1}
    assert "its lines are mixed" in read(re.sub(r"\[rank.\]", "", alternating) + ERROR).warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ERROR.partition("weight:")[0], "the text lacks the dimA of weight"),
        (ERROR[ERROR.index("input:") :], "the text lacks the padding of ConvolutionParams"),
        (ERROR.partition(", 3, 3,")[0], "the dimA of weight is cut off"),
        (ERROR.replace("HALF", "INT8"), "dtype='INT8' must be one of"),
        (ERROR.replace("[1, 1, 0]", "[0, 0, 0]", 1), "its output is (4, 48, 20, 20), but its other arguments make"),
        (script(LAYERS[1]), "its script does not name the dtype"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_error_that_cannot_be_counted_says_why(text, cause):
    assert f"an error is not counted: {cause}" in refusal(text)


CALL = sample("xla_custom_call.txt")
LAST = replace(L, dtype="bfloat16", layout="channels_last")
CONFIG = ', backend_config={"cudnn_conv_backend_config":{"algorithm":%s,"side_input_scale":0}}\n'
ENGINE = '{"algo_id":"34","math_type":"DEFAULT_MATH","tuning_knobs":{"14":"0","2":"5"}}'
METADATA = ', metadata={op_name="jit(f)/conv[feature_group_count=7 batch_group_count=2 window={size=9}]"}\n'
UNNAMED = CALL.removeprefix("%c = ").strip()
DUMP = """HloModule jit_step
ENTRY %main (x: bf16[4,20,20,24], w: bf16[48,3,3,24]) -> bf16[4,20,20,48] {
  %x.1 = bf16[4,20,20,24]{3,2,1,0} parameter(0)
  w-2 = bf16[48,3,3,24]{3,2,1,0:S(1)} parameter(1)
  %dot = (f32[4,4]{1,0}, s8[0]{0}) custom-call(%a, %b), custom_call_target="__cublas$gemm"
  ROOT """ + re.sub(r"custom-call\(.*?\)", "custom-call(%x.1, w-2)", CALL)
PRINTED = {
    "plain": CALL,
    "operands with names": CALL.replace("0}, bf16", "0} %copy.3, bf16").replace("0}), window", "0} %p), window"),
    "without layouts": CALL.replace("{3,2,1,0}", ""),
    "other labels": CALL.replace("[48,3,3,24]{3,2,1,0}", "[3,3,24,48]{2,1,0,3}").replace("o01i", "01io"),
    "metadata": CALL.replace("\n", METADATA),
    "a slow trial, told twice": f"E slow.cc:65] Trying algorithm eng28{{k2=3}} for conv {UNNAMED} is taking a while\n"
    * 2,
    "a failure, told thrice": f"W picker.cc:7] Conv: {UNNAMED}\n{CALL}All algorithms tried for {CALL.strip()} failed.",
    "inside json": json.dumps({"message": f"Failed for:\n{CALL}\nOriginal error: {CALL}"}),
    "markdown": f"`{CALL.strip()}`".replace("$", "\\$"),
    "over several lines": CALL.replace(" custom-call", "\n custom-call").replace(", dim", ",\n  dim"),
    "a dump": DUMP,
    "a long dump": DUMP.replace("  ROOT", "  %y = f32[8]{0} add(%a, %b)\n" * 30_000 + "  ROOT"),
}


@pytest.mark.parametrize("form", PRINTED)
def test_a_custom_call_as_xla_prints_it(form):
    assert read(PRINTED[form]) == _workloads.Workload("XLA text", (_workloads.Item(LAST, 1),))


def custom_call(problem):
    """With the axes in our order, so that only the braces tell the layout."""

    def shape(sizes):
        spatial = list(range(len(sizes) - 1, 1, -1))
        order = [1, *spatial, 0] if problem.layout == "channels_last" else [*spatial, 1, 0]
        return f"{problem.dtype.replace('loat', '')}[{','.join(map(str, sizes))}]{{{','.join(map(str, order))}}}"

    x, w, y = map(shape, (problem.x_shape, problem.w_shape, problem.y_shape))
    target, result, operands = {
        "forward": ("Forward", y, (x, w)),
        "backward_data": ("BackwardInput", x, (y, w)),
        "backward_filter": ("BackwardFilter", w, (x, y)),
    }[problem.direction]
    pads = [f"{before}_{after}" for before, after in problem.padding]
    window = {"size": problem.w_shape[2:], "stride": problem.stride, "pad": pads, "rhs_dilate": problem.dilation}
    entries, axes = (f"{key}={'x'.join(map(str, values))}" for key, values in window.items()), "012"[: len(pads)]
    return (
        f"({result}, u8[0]{{0}}) custom-call({', '.join(operands)}), window={{{' '.join(entries)}}}, "
        f"dim_labels=bf{axes}_oi{axes}->bf{axes}, feature_group_count={problem.groups}, "
        f'custom_call_target="__cudnn$conv{target}"\n'
    )


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    "layer",
    [*LAYERS, pycudnn.Problem((2, 4, 9), (6, 4, 4), dtype="float32", padding="same")],
    ids=_workloads.describe_layer,
)
def test_a_custom_call_gives_its_layer_and_pass(layer, direction):
    problem = replace(layer, direction=direction)
    workload = read(custom_call(problem))
    assert (counts(workload), workload.warnings) == ({problem: 1}, ())


def test_equal_instructions_count_once_for_each_name_and_module():
    assert counts(read(DUMP + CALL.replace("%c", "%d") + CALL + DUMP)) == {LAST: 3}


@pytest.mark.parametrize(
    ("config", "ran", "warnings"),
    [
        (CONFIG % ENGINE, {"graph:engine34,k2=5,k14=0": 1}, 0),
        (CONFIG % '{"algo_id":"1"}', {"graph:engine1": 1}, 0),
        (", backend_config=" + json.dumps('{"algorithm":{"is_cudnn_frontend":true}}'), {"graph:engine0": 1}, 0),
        (", backend_config=" + json.dumps('{"algorithm":{"algo_id":"1"}}'), {}, 1),
        (CONFIG % '{"algo_id":"-1"}', {}, 0),
        ((CONFIG % ENGINE).partition(',"2"')[0], {}, 1),
    ],
)
def test_the_chosen_engine_is_what_ran(config, ran, warnings):
    workload = read(CALL.strip() + config)
    assert (workload.items, len(workload.warnings)) == ((_workloads.Item(LAST, 1, ran),), warnings)


FUSED = CALL.replace("convForward", "convBiasActivationForward").replace("}), window", "}, bf16[48]{0}), window")


@pytest.mark.parametrize(
    ("text", "problem", "cause"),
    [
        (FUSED.strip() + CONFIG % ENGINE, replace(LAST, bias=True), "fused"),
        (FUSED.replace("}), window", "}, %side), window"), replace(LAST, bias=True, accumulate=True), "fused"),
        (CALL.replace("1_1}", "1_1 rhs_reversal=1x1}"), LAST, "flips its filter"),
        (
            CALL.replace("[48,3,3,24]", "[3,3,24,48]").replace("o01i", "01io"),
            replace(LAST, w_layout="contiguous"),
            "filter is not packed",
        ),
        (
            CALL.replace("1_1}", "1_1 lhs_dilate=2x1}").replace("[4,20,20,48]", "[4,39,20,48]"),
            replace(LAST, x_shape=(4, 24, 39, 20)),
            "with the zeros in its input",
        ),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "",
)
def test_a_custom_call_that_is_not_quite_our_problem_is_counted_with_a_warning(text, problem, cause):
    workload = read(text)
    assert workload.items == (_workloads.Item(problem, 1),)
    assert cause in workload.warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DUMP.splitlines()[-1], "the shape of its operand 'x.1' is not shown; give the whole module"),
        (CALL.replace("bf16", "s8"), "dtype='s8' must be one of"),
        (CALL.replace("convForward", "convForwardGraph"), "__cudnn$convForwardGraph is not supported"),
        (CALL.replace("size=3x3", "size=3x3 stride=2x2"), "its output is (4, 48, 20, 20), but"),
        (CALL.replace("size=3x3", "size=3x5"), "its window has the size (3, 5)"),
        (CALL.replace("pad=1_1x1_1", "pad=1_1"), "its window 'size=3x3 pad=1_1' is unreadable"),
        (CALL.replace("o01i", "o00i"), "the labels o00i do not describe"),
        (CALL.replace("b01f,", "b01f, batch_group_count=2,"), "batch_group_count is not supported"),
        (CALL[CALL.index("custom-call") :], "the shape of its result is missing"),
        (CALL[CALL.index("window") :], "its beginning is missing"),
        (CALL[:-4], "it is cut off"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_custom_call_that_cannot_be_counted_says_why(text, cause):
    assert f"line 1: a call is not counted: {cause}" in refusal(text)


@pytest.mark.parametrize("distance", [0, 100_000])
@pytest.mark.parametrize(("message", "kind"), [(ERROR, "PyTorch error"), (CALL, "XLA text")], ids=["torch", "xla"])
def test_a_message_gives_way_to_a_recording_in_the_same_file(message, kind, distance):
    log, between = recording(FIXED_LOG), "working\n" * distance
    for text in (message + between + log, log + between + message):
        workload = read(text)
        assert workload.items == read(log).items
        assert any(f"also holds {kind} lines" in warning for warning in workload.warnings)
