import subprocess
import sys

import pytest

from gradaudit import Report
from tests.support import ROOT, assert_clean, command, only_error

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("mode", "status"), [("honest", 0), ("term", 1)])
def test_a_fine_tune_of_distilgpt2_under_run(tmp_path, mode, status):
    script = ["-m", "tests.fixtures.fine_tune_script", mode, tmp_path]
    result = command("run", "--check", "--json", tmp_path / "out.json", *script)
    assert result.returncode == status, result.stderr
    report = Report.load(tmp_path / "out.json")
    assert report.coverage.steps == 6
    if mode == "term":
        finding = only_error(report, "phantom-gradient")
        assert (finding.step, finding.parameters) == (0, ["transformer.h.3.mlp.c_fc.weight"])


def test_a_guard_changes_nothing_in_trls_fine_tune_of_distilgpt2_with_lora(tmp_path):
    script, saved = ["-m", "tests.fixtures.lora_sft_script", tmp_path], tmp_path / "out.json"
    plain = subprocess.run([sys.executable, *script], cwd=ROOT, capture_output=True, text=True)
    guarded = command("run", "--guard", "stop", "--json", saved, *script)
    assert (plain.returncode, guarded.returncode) == (0, 0), plain.stderr + guarded.stderr
    digest = plain.stdout.splitlines()[-1]
    assert digest.startswith("adapter ") and guarded.stdout.splitlines()[-1] == digest
    report = Report.load(saved)
    assert_clean(report)
    assert not report.findings and report.coverage.steps == 12
