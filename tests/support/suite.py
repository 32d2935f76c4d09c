"""Runs cases of the stride suite on our own functions, of which a refusal is a failure too."""

import pycudnn

FUNCTIONS = {
    "forward": pycudnn.conv,
    "backward_data": pycudnn.conv_backward_data,
    "backward_filter": pycudnn.conv_backward_filter,
}


def assert_all_right(fn, cases, check_layout=True):
    assert cases
    others = [outcome for case in cases if (outcome := case.run(fn, check_layout=check_layout)).status != "right"]
    lines = (f"{outcome.case}: {outcome.status}: {outcome.detail}" for outcome in others[:10])
    assert not others, "\n".join([f"{len(others)} of {len(cases)} cases are not right", *lines])
