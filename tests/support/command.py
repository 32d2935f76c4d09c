"""Runs the `pycudnn` command in this process."""

import io
import json
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from pycudnn.cli import main


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def data(self):
        return json.loads(self.stdout, parse_constant=pytest.fail)


def command(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["pycudnn", *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    # Some CI services make the help colourful, terminal or not.
    text = re.sub(r"\x1b\[[0-9;]*m", "", stdout.getvalue()) if "--help" in arguments else stdout.getvalue()
    return Finished(ended.value.code, text, stderr.getvalue())


def refusal(*arguments):
    """Returns the one line with which the command refuses a user's mistake."""
    status, stdout, stderr = command(*arguments)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1), stderr
    return stderr
