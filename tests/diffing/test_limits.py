"""Files that would never end, or take all memory. The benchmark of the same cases times them."""

import re
import sys

import pytest
from safetensors.torch import save_file
from typer.testing import CliRunner

from benchmarks.diff_limits import CASES, STATE, run_capped
from gradaudit.cli.app import app

# These reach a limit only after some seconds, or could hurt this process if one were lost.
CAPPED = [name for name in CASES if re.search("endless|template|line|allocation", name)]


@pytest.mark.parametrize("name", [name for name in CASES if name not in CAPPED])
def test_a_hostile_file_gets_one_line(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(STATE, "good")
    write, message = CASES[name]
    result = CliRunner().invoke(app, ["diff", *write()])
    assert result.exit_code == 2 and result.output.startswith("error: ")
    assert message in result.output and result.output.count("\n") == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize("name", CAPPED)
def test_a_hostile_file_under_a_memory_cap(name):
    _, output, _, _ = run_capped(name)
    assert CASES[name][1] in output.splitlines()[-1] and "Traceback" not in output
