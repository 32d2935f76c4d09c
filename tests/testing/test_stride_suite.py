"""The stride suite itself, and every family under it. Neighbouring GPU tests share their kernels."""

import json
import subprocess
import sys
from functools import partial

import pytest

import pycudnn
from pycudnn import reference
from pycudnn._conv import families
from pycudnn.cudnn import _descriptors, _tensor, fix_size_one_dim_stride
from pycudnn.testing import _backends, check_strides, stride_cases
from pycudnn.testing._cases import LAYERS, Layer, layer_of, plain_case, storage_cases
from tests.support import careless, thin_binding
from tests.support.host_device import host_device
from tests.support.suite import FUNCTIONS, assert_all_right


def statuses(report):
    return {outcome.status for outcome in report.cases}


def output_of(failure):
    return subprocess.check_output([sys.executable, "-c", str(failure)], text=True).strip()


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("direction", FUNCTIONS)
def test_our_functions_pass(direction, backend):
    pytest.importorskip(backend)
    report = check_strides(FUNCTIONS[direction], direction=direction, backend=backend, check_layout=True)
    assert statuses(report) == {"right"}, report
    assert any("out" in outcome.case.operands for outcome in report.cases)


@pytest.mark.parametrize(("backend", "dtype"), [("numpy", "float16"), ("numpy", "float64"), ("torch", "bfloat16")])
def test_other_dtypes(backend, dtype):
    def conv(x, dy, *arguments, **keywords):
        assert str(x.dtype).endswith(dtype)
        return pycudnn.conv_backward_filter(x, dy, *arguments, **keywords)

    pytest.importorskip(backend)
    assert_all_right(conv, stride_cases("backward_filter", backend, out=True, dtype=dtype)[::7])


def test_a_residual_is_tried_in_every_storage_if_asked_for():
    report = check_strides(pycudnn.conv, check_layout=True, out=False, residual=True)
    assert statuses(report) == {"right"}, report
    assert all("residual" in outcome.case.operands for outcome in report.cases)
    failure = check_strides(careless.takes_the_residual_for_contiguous, residual=True).failures[0]
    assert output_of(failure) == f"wrong {failure.detail}"
    with pytest.raises(ValueError, match="residual=True needs direction='forward'"):
        stride_cases("backward_data", residual=True)


def test_bfloat16_needs_torch():
    with pytest.raises(TypeError, match="needs backend='torch'"):
        stride_cases(dtype="bfloat16")


def _check_device_path(direction):
    def view(array):
        return pycudnn.View(array.ctypes.data, array.shape, array.dtype, [step // 4 for step in array.strides])

    def on_device(first, second, *shape, out=None, **geometry):
        out = FUNCTIONS[direction](first, second, *shape, **geometry) * float("nan") if out is None else out
        FUNCTIONS[direction](view(first), view(second), *shape, out=view(out), **geometry)
        return out

    host_device()
    # A third alignment would have g++ compile every depthwise kernel once more.
    cases = [case for case in stride_cases(direction, out=True) if "by two" not in case.name]
    assert_all_right(on_device, cases, check_layout=False)


@pytest.mark.parametrize("direction", FUNCTIONS)
def test_our_kernels_and_descriptors_pass_on_the_host(sanitized, direction):
    sanitized(_check_device_path, direction)


@pytest.mark.parametrize(
    ("fn", "backend", "status", "detail"),
    [
        (careless.fixes_strides_in_place, "torch", "mutated", "w: its strides changed"),
        (careless.ignores_strides, "numpy", "wrong", "elements differ"),
        (careless.drops_the_offset, "numpy", "wrong", "elements differ"),
        (careless.writes_past_the_end, "numpy", "mutated", "out: memory beside its elements changed"),
        (careless.uses_its_input_as_scratch, "numpy", "mutated", "x: its values changed"),
        (careless.writes_out_and_then_raises, "numpy", "mutated", "out: its values changed"),
        (careless.caches_by_shape_alone, "numpy", "wrong", "elements differ"),
        (careless.reuses_an_aligned_plan, "numpy", "wrong", "elements differ"),
    ],
)
def test_a_fault_is_caught_and_its_script_shows_it_again(fn, backend, status, detail):
    pytest.importorskip(backend)
    report = check_strides(fn, backend=backend)
    failure = report.failures[0]
    assert (report.ok, failure.status) == (False, status)
    assert detail in failure.detail
    assert output_of(failure) == f"{status} {failure.detail}"


def test_a_script_makes_earlier_calls_only_if_they_matter():
    assert {failure.script.count(".run(") for failure in check_strides(careless.drops_the_offset).failures} == {1}
    failures = check_strides(careless.confuses_arrays_with_gaps).failures
    first, last = failures[0], failures[-1]
    assert (first.case.after is None, last.case.after is None) == (False, True)
    for failure in (first, last):
        assert output_of(failure) == f"wrong {failure.detail}"


def test_a_refusal_that_depends_on_call_order_is_a_failure():
    failure = check_strides(careless.refuses_after_an_aligned_call).failures[0]
    assert failure.case.name.endswith("misaligned after aligned")
    assert output_of(failure) == "refused ValueError: the plan needs an aligned x"


def test_a_case_run_by_itself_has_a_script_too():
    case = next(case for case in stride_cases() if case.name.endswith("misaligned after aligned"))
    outcome = case.run(careless.reuses_an_aligned_plan)
    assert output_of(outcome) == f"wrong {outcome.detail}"


def test_a_gpu_fault_is_laid_to_its_case_and_ends_the_run(monkeypatch):
    def synchronize(backend):
        raise RuntimeError("misaligned address")

    def faults_when_misaligned(x, w, **geometry):
        if x.ctypes.data % 16:
            monkeypatch.setattr(_backends.Backend, "_synchronize", synchronize)
        return reference.conv(x, w, **geometry)

    report = check_strides(faults_when_misaligned)
    assert report.failures == report.cases[-1:]
    assert report.failures[0].detail == "the GPU faulted: misaligned address"
    assert "misaligned before" in report.failures[0].case.name


def _fix_in_place(shape, strides, channels_last):
    for axis, stride in enumerate(fix_size_one_dim_stride(shape, strides, channels_last)):
        if strides[axis] != stride:
            strides[axis] = stride
    return tuple(strides)


@pytest.mark.parametrize(
    ("module", "describe"),
    [(_descriptors, thin_binding.fixed_descriptor), (_tensor, thin_binding.graph_descriptor)],
    ids=["fixed", "graph"],
)
def test_putting_the_in_place_fix_back_into_our_descriptors_fails_the_suite(monkeypatch, module, describe):
    pytest.importorskip("torch")
    conv = partial(thin_binding.conv, describe)
    report = check_strides(conv, backend="torch")
    assert statuses(report) == {"right"}, report

    monkeypatch.setattr(module, "fix_size_one_dim_stride", _fix_in_place)
    report = check_strides(conv, backend="torch")
    assert statuses(report) == {"right", "mutated"}
    details = {failure.case.name: failure.detail for failure in report.failures}
    # The fault as it was reported against PyTorch.
    assert (
        details["1x1 filter, x channels_last, w contiguous"]
        == "w: its strides changed from (8, 1, 1, 1) to (8, 1, 8, 8)"
    )


def test_clean_refusals_are_ok_unless_there_is_nothing_else():
    report = check_strides(careless.takes_only_contiguous_arrays)
    assert (report.ok, statuses(report)) == (True, {"right", "refused"})
    report = check_strides(lambda x: x)
    assert (report.ok, report.failures) == (False, ())
    assert "unexpected keyword" in str(report)


def test_a_function_that_hides_its_keywords_can_be_given_out():
    report = check_strides(lambda *operands, **keywords: careless.writes_past_the_end(*operands, **keywords), out=True)
    assert "out: memory beside" in report.failures[0].detail
    assert "Define it here as fn" in report.failures[0].script


def test_the_layout_rule_is_optional():
    assert check_strides(reference.conv).ok
    assert "should be channels-last" in check_strides(reference.conv, check_layout=True).failures[0].detail


@pytest.mark.parametrize("case", stride_cases("backward_filter")[::40], ids=str)
def test_cases_serve_as_pytest_parameters(case):
    assert case.run(reference.conv_backward_filter).status == "right"


@pytest.mark.parametrize(
    ("function", "status"), [("pycudnn:conv", 0), ("tests.support.careless:ignores_strides", 1), ("pycudnn:nothing", 2)]
)
def test_the_command(function, status):
    command = [sys.executable, "-m", "pycudnn", "check-strides", function, "--json"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == status
    assert "does not name" in finished.stderr if status == 2 else json.loads(finished.stdout)["ok"] == (status == 0)


LARGE_FILTERS = {
    "7x7": (Layer((3, 16, 16, 16), (16, 1, 7, 7), padding=3, groups=16), "bfloat16"),
    "13x11": (Layer((3, 8, 14, 15), (8, 1, 13, 11), padding=6, groups=8), "float16"),
    "3x3x3": (Layer((2, 8, 5, 6, 8), (8, 1, 3, 3, 3), padding=1, groups=8), "bfloat16"),
}
# With the family that they are for.
NARROW_LAYERS = {
    "groups of 24": (Layer((3, 48, 7, 10), (48, 24, 3, 3), padding=1, groups=2), "grouped"),
    "strided groups of 4": (Layer((3, 16, 9, 8), (16, 4, 3, 3), stride=2, padding=1, groups=4), "grouped"),
    "stem": (Layer((3, 3, 12, 14), (16, 3, 5, 5), stride=2, padding=2), "grouped"),
    "head": (Layer((2, 16, 3, 6, 8), (3, 16, 3, 3, 3), padding=1), "grouped"),
    "patchify": (Layer((3, 3, 15, 14), (16, 3, 7, 7), stride=7), "matmul"),
}


def pinned(direction, family):
    return partial(FUNCTIONS[direction], options=pycudnn.Options(algorithm=family, specialize="now"))


def cases_of(layer, direction, backend, dtype="float32", residual=False):
    cases = stride_cases(direction, backend, out=True, dtype=dtype, residual=residual)
    return [case for case in cases if layer_of(case) in (layer, f"call order of {layer}")]


@pytest.mark.gpu
@pytest.mark.quick_when(layer="depthwise", direction="forward", family=("depthwise", "graph"))
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("family", [None, "depthwise", "graph", "fixed", "loop"])
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_family_passes(layer, direction, family):
    fn, cases = pinned(direction, family), cases_of(layer, direction, "torch")
    if family == "depthwise" and LAYERS[layer].groups != LAYERS[layer].x_shape[1]:
        for outcome in (case.run(fn) for case in cases[::8]):
            assert (outcome.status, "is not one group per" in outcome.detail) == ("refused", True), outcome
    else:
        assert_all_right(fn, cases)


@pytest.mark.gpu
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize("layer", [name for name, layer in LAYERS.items() if layer.groups == layer.x_shape[1]])
def test_the_kernels_for_any_size_pass(layer, direction, dtype):
    fn = partial(FUNCTIONS[direction], options=pycudnn.Options(algorithm="depthwise:any_size"))
    assert_all_right(fn, cases_of(layer, direction, "torch", dtype))


@pytest.mark.gpu
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("layer", LAYERS)
def test_a_residual_passes(layer):
    assert_all_right(pycudnn.conv, cases_of(layer, "forward", "torch", residual=True))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", FUNCTIONS)
def test_cupy_arrays_pass(direction):
    pytest.importorskip("cupy")
    report = check_strides(FUNCTIONS[direction], direction=direction, backend="cupy", check_layout=True)
    others = [outcome for outcome in report.cases if outcome.status != "right"]
    assert not others, f"{report}\n{others[0]}"


@pytest.mark.gpu
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("family", ["graph", "fixed", "loop"])
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize(("layer", "dtype"), [("1x1 filter", "bfloat16"), ("strided groups", "float16")])
def test_cudnn_passes_in_16_bits(layer, dtype, direction, family):
    assert_all_right(pinned(direction, family), cases_of(layer, direction, "torch", dtype))


@pytest.mark.gpu
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize("name", NARROW_LAYERS)
def test_narrow_groups_stems_heads_and_patchify_pass(name, direction):
    layer, family = NARROW_LAYERS[name]
    cases = storage_cases(plain_case(name, layer, direction, "torch", "bfloat16"), out=True)
    assert_all_right(pinned(direction, family), list(cases))


@pytest.fixture
def banded_first(monkeypatch):
    """The tensor-core kernels run wherever they apply, even on images too small for them to be the first choice."""
    propose = families.propose

    def reordered(*arguments, **keywords):
        return sorted(propose(*arguments, **keywords), key=lambda each: not each.name.startswith("depthwise:banded"))

    monkeypatch.setattr(families, "propose", reordered)
    pycudnn.clear_caches()
    yield
    pycudnn.clear_caches()


@pytest.mark.gpu
@pytest.mark.usefixtures("torch", "banded_first")
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize("name", LARGE_FILTERS)
def test_large_16_bit_depthwise_filters_pass(name, direction, layout):
    layer, dtype = LARGE_FILTERS[name]
    cases = storage_cases(plain_case(name, layer, direction, "torch", dtype), out=True)
    assert_all_right(pinned(direction, "depthwise"), [case for case in cases if layout in case.name.split(",")[1]])
