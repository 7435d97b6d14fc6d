"""A program written against a release runs unchanged. Its reports are in tests/report."""

import subprocess
import sys
from pathlib import Path

import pytest

import gradaudit


@pytest.mark.parametrize(
    "program", sorted(Path(__file__).parent.glob("program_*.py")), ids=lambda p: p.stem
)
def test_a_program_of_a_release_runs(program, tmp_path):
    result = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_error_and_the_warning_are_exported():
    assert {"InconsistentGradientError", "GradientWarning"} <= set(gradaudit.__all__)
    assert issubclass(gradaudit.InconsistentGradientError, AssertionError)
    assert issubclass(gradaudit.GradientWarning, UserWarning)
