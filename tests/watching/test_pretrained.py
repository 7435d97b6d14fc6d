import pytest

from gradaudit import Report
from tests.support import command, only_error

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
