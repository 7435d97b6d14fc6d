import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from gradaudit import Report
from tests.support import ROOT, assert_clean, command, only_error

RULE, slow = "reference-mismatch", pytest.mark.slow
SCRIPT = shlex.quote(str(ROOT / "tests/fixtures/compared_script.py"))
ON_RANKS = f"torchrun --standalone --nproc-per-node 2 {SCRIPT}"
PAIRS = sorted((ROOT / "tests/pairs").glob("*.py"))
STATUS = {"consistent": 0, "mismatch": 1, "inconclusive": 3}


@pytest.fixture
def temporary(tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    return folder


@pytest.fixture
def compared(tmp_path, temporary):
    def run(reference, candidate, *options):
        arguments = "compare", "--json", "report.json", *options, reference, candidate
        result = command(*arguments, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)})
        assert (tmp_path / "report.json").exists(), result.stderr
        report = Report.load(tmp_path / "report.json")
        assert result.returncode == STATUS[report.verdict]
        assert not (tmp_path / "finished").exists() and not list(temporary.glob("gradaudit-*"))
        return report

    return run


def forms(*rows):
    """Each row has the words of the reference and of the candidate. Only the first is quick."""
    return [pytest.param(*row, marks=[slow] * bool(n), id=row[1]) for n, row in enumerate(rows)]


def line(words):
    return f"{ON_RANKS if {'ddp', 'fsdp'} & set(words.split()) else SCRIPT} {words}"


@pytest.mark.parametrize(
    ("reference", "candidate"),
    forms(
        ("", "accumulate fused"),
        ("", "fused scaler"),
        ("", "scaler"),
        ("", "closure"),
        ("", "own-gradients"),
        ("", "compiled"),
        ("", "bfloat16"),
        ("", "accumulate divides-gradients"),
        ("dropout", "dropout fused"),
        ("clamps", "clamps accumulate"),
        ("", "ddp"),
        ("clip", "fsdp clip"),
        ("fsdp", "ddp accumulate bfloat16"),
    ),
)
def test_the_same_step(compared, reference, candidate):
    report = compared(line(reference), line(candidate))
    assert_clean(report)
    assert report.coverage.scope.startswith("3 steps") and report.coverage.parameters == 4


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    forms(
        ("", "accumulate undivided", "the gradient is 4 times the reference's"),
        ("clip", "clip accumulate undivided", "before clipping, the gradient is 4 times"),
        ("", "other-decay", "weight_decay is 0.1, and the reference's 0.01"),
        ("", "fsdp other-decay", "weight_decay is 0.1"),
        ("", "ddp same-data", "all ranks read the same examples"),
        ("", "ddp unsynced", "the ranks do not hold the same gradient"),
        ("", "fsdp same-data", "all ranks read the same examples"),
        ("", "compiled accumulate undivided", "4 times"),
        ("", "clamps", "between steps"),
    ),
)
def test_another_step_is_one_finding_that_points_at_its_cause(
    compared, reference, candidate, words
):
    finding = only_error(compared(line(reference), line(candidate)), RULE)
    assert words in finding.message and finding.location.file.endswith("compared_script.py")


@slow
@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        ("", "other-seed", "start from different weights in 0.weight"),
        ("dropout", "dropout ddp", "draw different random numbers"),
        ("unseeded-data", "unseeded-data", "does not repeat itself"),
        ("no-step", "", "no step of the reference was seen"),
    ],
)
def test_chance_is_no_mismatch(compared, reference, candidate, words):
    report = compared(line(reference), line(candidate))
    assert report.verdict == "inconclusive" and words in report.unchecked[0], str(report)


@slow
@pytest.mark.parametrize("script", PAIRS, ids=lambda script: script.stem)
def test_pair(compared, script):
    name = shlex.quote(str(script))
    only_error(compared(f"{name} --fixed", name), RULE)
    assert_clean(compared(name, name))


@slow
@pytest.mark.accelerator("cuda")
def test_a_program_on_a_device_against_one_on_the_host(compared, request):
    on_device = f"{SCRIPT} cuda" + " standin" * bool(request.config.getoption("--standin"))
    assert_clean(compared(SCRIPT, f"{on_device} bfloat16 scaler"))
    assert (
        "4 times" in only_error(compared(SCRIPT, f"{on_device} accumulate undivided"), RULE).message
    )


@slow
def test_the_trainer_at_two_accumulation_settings(compared):
    script = shlex.quote(str(ROOT / "tests/fixtures/compared_trainer.py"))
    assert_clean(compared(f"{script} 1", f"{script} 4"))


@slow
def test_its_files_name_the_line_and_hide_the_arguments(compared, tmp_path):
    options = "--html", "page.html", "--sarif", "log.sarif", "--steps", "2"
    report = compared(SCRIPT, f"{SCRIPT} other-decay --token=SECRET", *options)
    assert only_error(report, RULE).count == 2 and "SECRET" not in report.to_json()
    assert "Where the two part" in (tmp_path / "page.html").read_text()
    assert json.loads((tmp_path / "log.sarif").read_text())["runs"][0]["results"]


def test_a_program_that_fails(tmp_path):
    result = command("compare", f"{SCRIPT} fails", SCRIPT, cwd=tmp_path)
    assert result.returncode == 2 and "the reference has failed with status 1" in result.stderr
    assert "loading the data" in result.stderr and "no such data set" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((SCRIPT, "missing.py"), "there is no file missing.py"),
        ((SCRIPT, ""), "the candidate's command is empty"),
        (("'open", SCRIPT), "no closing quotation"),
        (("--steps", "0", SCRIPT, SCRIPT), "at least 1"),
    ],
)
def test_bad_input(arguments, words):
    result = command("compare", *arguments)
    assert result.returncode == 2 and words in result.stderr


@slow
def test_nothing_outlives_a_command_that_is_killed(tmp_path, temporary):
    (tmp_path / "slow.py").write_text(
        "import pathlib, time, torch\n"
        "torch.optim.SGD([torch.zeros(1, requires_grad=True)])\n"
        "while True: pathlib.Path('alive').touch(); time.sleep(0.05)\n"
    )
    words = [sys.executable, "-m", "gradaudit", "compare", "slow.py", "slow.py"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(words, cwd=tmp_path, env=environment) as process:
        while process.poll() is None and not (tmp_path / "alive").exists():
            time.sleep(0.1)
        process.kill()
    time.sleep(2)
    (tmp_path / "alive").unlink()
    time.sleep(0.5)
    assert not (tmp_path / "alive").exists() and not list(temporary.glob("gradaudit-*"))
