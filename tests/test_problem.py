import pickle
import re
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import pycudnn
from pycudnn import Options, Problem
from pycudnn.problem import variant_of


def problem(x_shape=(2, 4, 9, 9), w_shape=(6, 4, 3, 3), **keywords):
    return Problem(x_shape, w_shape, **{"dtype": "float32"} | keywords)


def test_spellings_of_one_problem_are_equal():
    plain = problem(padding=1)
    spelled = problem(
        [2, 4, 9, 9], dtype=np.float32, w_layout="contiguous", stride=[1, 1], padding=[(1, 1), np.int64(1)]
    )
    assert len({plain, spelled, problem(padding="same"), pickle.loads(pickle.dumps(plain)), replace(plain)}) == 1
    assert plain != problem(padding=1, w_layout="channels_last")
    with pytest.raises(FrozenInstanceError):
        plain.groups = 2


def test_replace_validates_again_and_carries_the_filter_layout_along():
    assert replace(problem(), layout="channels_last") == problem(layout="channels_last")
    assert replace(problem(), stride=2).y_shape == (2, 6, 4, 4)
    with pytest.raises(ValueError, match="groups=3"):
        replace(problem(), groups=3)


@pytest.mark.parametrize("w_layout", [None, "contiguous", "channels_last"])
@pytest.mark.parametrize(
    "changes",
    [{"layout": "channels_last"}, {"w_layout": "channels_last"}, {"alignment": 4}, {"direction": "backward_data"}],
)
def test_a_variant_is_what_replace_gives(w_layout, changes):
    original = problem(w_layout=w_layout)
    assert vars(variant_of(original, **changes)) == vars(replace(original, **changes))
    assert vars(original) == vars(problem(w_layout=w_layout))


@pytest.mark.parametrize(
    ("made", "padding", "y_shape"),
    [
        (problem(padding=((1, 2), 0)), ((1, 2), (0, 0)), (2, 6, 10, 7)),
        (problem(padding="valid", dilation=2), ((0, 0), (0, 0)), (2, 6, 5, 5)),
        (problem(w_shape=(6, 4, 4, 1), padding="same", stride=(2, 5)), ((1, 2), (0, 0)), (2, 6, 5, 2)),
        (problem((1, 4, 9), (6, 4, 4), padding="causal", dilation=2), ((6, 0),), (1, 6, 9)),
        (
            problem((0, 4, 9), (4, 3, 3), transposed=True, groups=2, stride=2, padding=1, output_padding=1),
            ((1, 1),),
            (0, 6, 18),
        ),
    ],
)
def test_padding_and_output_shape(made, padding, y_shape):
    assert (made.padding, made.y_shape) == (padding, y_shape)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"x_shape": (4, 9)}, ValueError, "x_shape=(4, 9)"),
        ({"x_shape": (2, 4, 0, 9)}, ValueError, "only the batch may be empty"),
        ({"x_shape": (2, 4, 2**40, 2**40)}, ValueError, "64-bit offsets"),
        ({"x_shape": "2x4x9x9"}, TypeError, "x_shape='2x4x9x9'"),
        ({"w_shape": (6, 4, 3)}, ValueError, "w_shape=(6, 4, 3)"),
        ({"w_shape": (6, 3, 3, 3)}, ValueError, "takes 3 input channels, but x_shape=(2, 4, 9, 9) has 4"),
        ({"w_shape": (6, 4, 10, 3)}, ValueError, "is larger than the input"),
        ({"groups": 3}, ValueError, "groups=3 does not divide the 4 channels"),
        ({"groups": 4, "w_shape": (6, 1, 3, 3)}, ValueError, "groups=4 does not divide axis 0"),
        ({"groups": 0}, ValueError, "groups=0"),
        ({"groups": True}, TypeError, "groups=True"),
        ({"stride": 0}, ValueError, "stride=0 must be at least 1"),
        ({"stride": 1.0}, TypeError, "stride=1.0"),
        ({"stride": (1, 1, 1)}, ValueError, "stride=(1, 1, 1)"),
        ({"dilation": 2**32 + 1}, ValueError, "dilation=4294967297"),
        ({"padding": -1}, ValueError, "padding=-1"),
        ({"padding": ((1, 2, 3), 0)}, ValueError, "padding[0]=(1, 2, 3)"),
        ({"padding": "full"}, ValueError, "padding='full'"),
        ({"padding": "causal"}, ValueError, "one spatial axis"),
        ({"padding": "same", "transposed": True}, ValueError, "not defined for a transposed"),
        ({"padding": 6, "transposed": True, "w_shape": (4, 4, 3, 3)}, ValueError, "sizes (-1, -1)"),
        ({"output_padding": 1, "stride": 2}, ValueError, "needs transposed=True"),
        ({"output_padding": 2, "stride": 2, "transposed": True}, ValueError, "output_padding=(2, 2)"),
        ({"dtype": "int32"}, TypeError, "dtype='int32'"),
        ({"dw_dtype": "float64"}, TypeError, "dw_dtype='float64'"),
        ({"layout": "NHWC"}, ValueError, "layout='NHWC'"),
        ({"direction": "dgrad"}, ValueError, "direction='dgrad'"),
        ({"direction": "backward", "need": (False,) * 3}, ValueError, "asks for nothing"),
        ({"alignment": 2}, ValueError, "alignment=2"),
        ({"alignment": 24}, ValueError, "power of two"),
        ({"bias": "yes"}, TypeError, "bias='yes'"),
    ],
)
def test_a_bad_problem_names_the_argument_and_its_value(keywords, kind, message):
    with pytest.raises(kind, match=re.escape(message)) as caught:
        problem(**keywords)
    assert isinstance(caught.value, pycudnn.Error)


def test_options_are_values():
    pins = {"forward": "graph", "backward_data": "fixed"}
    options = Options(algorithm=pins)
    assert (
        len(
            {
                options,
                Options(algorithm=dict(reversed(pins.items()))),
                replace(options),
                pickle.loads(pickle.dumps(options)),
            }
        )
        == 1
    )
    pins["forward"] = "loop"
    assert options.algorithm["forward"] == "graph"


@pytest.mark.parametrize(
    "keywords",
    [
        {"search": "quick"},
        {"search": "exhaustive", "deterministic": True},
        {"search": "stored"},
        {"store": 3},
        {"store": __file__},
        {"time_budget": -1},
        {"workspace_limit": -1},
        {"algorithm": "winograd"},
        {"algorithm": 3},
        {"algorithm": {"sideways": "graph"}},
        {"copy": False},
        {"allocator": 3},
        {"allow_tf32": "no"},
    ],
)
def test_bad_options_are_refused(keywords):
    with pytest.raises((pycudnn.ArgumentError, pycudnn.ArgumentTypeError), match=next(iter(keywords))):
        Options(**keywords)
