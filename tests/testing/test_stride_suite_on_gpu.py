"""The stride suite on every family, a layer at a time. Neighbouring tests share their kernels."""

from functools import partial

import pytest

import pycudnn
from pycudnn._conv import families
from pycudnn.testing import check_strides, stride_cases
from pycudnn.testing._cases import LAYERS, Layer, layer_of, plain_case, storage_cases
from tests.support.suite import FUNCTIONS, assert_all_right

pytestmark = pytest.mark.gpu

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


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize("layer", [name for name, layer in LAYERS.items() if layer.groups == layer.x_shape[1]])
def test_the_kernels_for_any_size_pass(layer, direction, dtype):
    fn = partial(FUNCTIONS[direction], options=pycudnn.Options(algorithm="depthwise:any_size"))
    assert_all_right(fn, cases_of(layer, direction, "torch", dtype))


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("layer", LAYERS)
def test_a_residual_passes(layer):
    assert_all_right(pycudnn.conv, cases_of(layer, "forward", "torch", residual=True))


@pytest.mark.parametrize("direction", FUNCTIONS)
def test_cupy_arrays_pass(direction):
    pytest.importorskip("cupy")
    report = check_strides(FUNCTIONS[direction], direction=direction, backend="cupy", check_layout=True)
    others = [outcome for outcome in report.cases if outcome.status != "right"]
    assert not others, f"{report}\n{others[0]}"


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("family", ["graph", "fixed", "loop"])
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize(("layer", "dtype"), [("1x1 filter", "bfloat16"), ("strided groups", "float16")])
def test_cudnn_passes_in_16_bits(layer, dtype, direction, family):
    assert_all_right(pinned(direction, family), cases_of(layer, direction, "torch", dtype))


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


@pytest.mark.usefixtures("torch", "banded_first")
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("direction", FUNCTIONS)
@pytest.mark.parametrize("name", LARGE_FILTERS)
def test_large_16_bit_depthwise_filters_pass(name, direction, layout):
    layer, dtype = LARGE_FILTERS[name]
    cases = storage_cases(plain_case(name, layer, direction, "torch", dtype), out=True)
    assert_all_right(pinned(direction, "depthwise"), [case for case in cases if layout in case.name.split(",")[1]])
