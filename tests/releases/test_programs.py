"""A program written against a release runs unchanged. Its reports are in tests/report."""

import subprocess
import sys
from pathlib import Path

import pytest

import gradaudit


@pytest.mark.parametrize(
    "program", ["program_160f609.py", pytest.param("program_c39ac01.py", marks=pytest.mark.slow)]
)
def test_a_program_of_a_release_runs(program, tmp_path):
    line = [sys.executable, Path(__file__).with_name(program)]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_error_and_the_warning_are_exported():
    assert {"InconsistentGradientError", "GradientWarning"} <= set(gradaudit.__all__)
    assert issubclass(gradaudit.InconsistentGradientError, AssertionError)
    assert issubclass(gradaudit.GradientWarning, UserWarning)
