"""Released Triton kernels, in Triton's interpreter. Each release gets a folder of its own."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from gradaudit import Report
from tests.support import ROOT, blocks

pytestmark = pytest.mark.slow

TRITON, CURRENT = "triton==3.9.0", "0.8.7"
# Real faults of that release, which a plain backward shows too. Only assert_op's seed tries these.
KNOWN_BUGS = {
    "fused_linear_cross_entropy": "when inputs[0] needs no gradient",
    "cross_entropy": "when inputs[0] is transposed",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")

    def install(requirement):
        target = folder / requirement
        if not target.exists():
            line = ["pip", "install", "--quiet", "--no-deps", "--target", target, requirement]
            subprocess.run([sys.executable, "-m", *line], check=True)
        return str(target)

    return install


@pytest.fixture(scope="module")
def with_liger(installed):
    def run(version, module, *arguments):
        path = os.pathsep.join(map(installed, [TRITON, f"liger-kernel=={version}"]))
        line = [sys.executable, "-m", f"tests.fixtures.{module}", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": path}
        result = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


@pytest.fixture(scope="module")
def audits(with_liger):
    return lambda version, *arguments: with_liger(version, "liger_operators", *arguments)


def test_a_llama_is_consistent_under_a_watch_and_a_guard(with_liger):
    watched, guarded = with_liger(CURRENT, "liger_llama")
    for result in (watched, guarded):
        report = Report.load(result["report"])
        assert report.verdict == "consistent" and not report.refused, str(report)
        assert result["same_bits"] and report.coverage.checks["kernels"]


def test_current_operators_raise_no_false_alarm(audits):
    results = audits(CURRENT, 10)
    print(Counter((result["dtype"], result["verdict"]) for result in results))
    assert len({result["name"] for result in results}) >= 15
    for result in results:
        if result["name"] in KNOWN_BUGS and result["seed"] == 0:
            assert result["verdict"] == "mismatch", result
            assert f"only      {KNOWN_BUGS[result['name']]}\n" in result["text"]
        elif result["dtype"] == "torch.float32":
            assert result["verdict"] == "consistent", result
        else:
            assert result["verdict"] != "mismatch", result


@pytest.mark.parametrize(
    ("version", "name", "verdict"),
    [
        ("0.8.1", "fused_linear_cross_entropy_unreduced", "mismatch"),
        ("0.8.2", "fused_linear_cross_entropy_unreduced", "consistent"),
        ("0.7.0", "fused_linear_cross_entropy_frozen_input", "mismatch"),
        ("0.6.2", "fused_linear_cross_entropy_frozen_input", "consistent"),
    ],
)
def test_released_bugs_and_their_repairs(audits, version, name, verdict):
    for result in audits(version, 1, name):
        assert result["verdict"] == verdict, result["text"]


@pytest.mark.parametrize(("factor", "status"), [("2.0)", 0), ("2.01)", 1)])
def test_the_manuals_triton_example(installed, tmp_path, factor, status):
    (example,) = (block for block in blocks(ROOT / "docs" / "kernels.md") if block.title)
    (tmp_path / example.title).write_text(example.text.replace("2.0)", factor))
    environment = os.environ | {"PYTHONPATH": installed(TRITON)}
    line = [sys.executable, "-m", "pytest", example.title]
    result = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout
    assert ("wrong-backward" in result.stdout) == bool(status)


def test_ligers_kernels_take_the_same_step_as_torchs(with_liger):
    results = with_liger(CURRENT, "liger_against_torch")
    assert len(results) == 20
    for result in results:
        report = Report.load(result)
        assert report.verdict == "consistent", str(report)
