"""``gradaudit run`` follows every process of a job, and gives one report."""

import os
import pty
import signal
import subprocess
import sys
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from gradaudit import Report
from gradaudit.cli.job_report import NOTHING_TRAINED, merge
from gradaudit.cli.process_reports import ProcessReport
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import Coverage, Run
from gradaudit.report.unchecked import UncheckedItem, UncheckedKind
from tests.support import ROOT, assert_clean, command, is_marked, only_error

SCRIPT = str(ROOT / "tests" / "fixtures" / "several_processes.py")
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
RUN = [sys.executable, "-m", "gradaudit", "run", "--json", "out.json"]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """Each test runs in a folder of its own, and must leave no temporary file."""
    own = tmp_path_factory.mktemp("job")  # short, since a socket's path has at most 107 bytes
    (folder := own / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(own)
    yield folder
    wait_until(lambda: not list(folder.glob("gradaudit*")))


def wait_until(holds):
    deadline = time.monotonic() + 90
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run(*arguments, status=0):
    result = command("run", "--json", "out.json", *arguments, cwd=None)
    assert result.returncode == status, result.stderr
    report = Report.load("out.json")
    assert report.run.finished
    return result, report


def plain_output(*line):
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


@contextmanager
def running(*arguments, **options):
    """Yields once the job has written the file ``ready``."""
    with subprocess.Popen([*RUN, *arguments], start_new_session=True, **options) as job:
        try:
            wait_until(Path("ready").exists)
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def test_a_sweep_lands_in_one_report():
    result, report = run("--check", SCRIPT, "sweep", "honest", "detached", status=1)
    assert is_marked(only_error(report, "detached")) and not report.unchecked
    assert report.coverage.steps == 8 and "2 processes have trained" in report.coverage.notes
    assert result.stderr.count("mismatch: ") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["out.json", "tmp"]


def test_a_guard_stops_a_grandchild_whose_parents_take_no_notice():
    result, report = run("--guard", "stop", "python", SCRIPT, "grandchild", "detached", status=1)
    assert [(refusal.step, refusal.outcome) for refusal in report.refused] == [(0, "stopped")]
    assert result.stdout == ""


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=slow) for m in ("spawn", "forkserver"))]
)
@pytest.mark.slow
def test_a_parent_may_leave_its_optimizer_to_a_child(method):
    result, report = run("--every", 1, "--guard", "stop", SCRIPT, "child", method, "honest")
    assert_clean(report)
    assert report.coverage.scope == "4 audited of 4 steps" and not report.findings
    assert result.stdout == plain_output(sys.executable, SCRIPT, "child", method, "honest")


@slow
@pytest.mark.parametrize(
    "how",
    [
        ["child", "fork"],
        ["child", "spawn"],
        ["child", "forkserver"],
        ["executor", "spawn", "honest"],
        ["pool", "fork", "honest"],
        ["pool", "spawn", "honest"],
        ["after_the_parent"],
        ["not_joined"],
        ["own_environment"],
    ],
    ids="-".join,
)
def test_a_fault_in_a_child_is_found(how):
    result, report = run(SCRIPT, *how, "detached")
    assert is_marked(only_error(report, "detached")) and not report.unchecked
    assert result.stdout == plain_output(sys.executable, SCRIPT, *how, "detached")


@slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_are_left_alone(method):
    result, report = run(SCRIPT, "loader", method)
    assert_clean(report)
    assert report.coverage.steps == 4 and not report.coverage.notes
    assert result.stdout == plain_output(sys.executable, SCRIPT, "loader", method)


@pytest.mark.parametrize("when", ["in_backward", pytest.param("at_the_end", marks=slow)])
@pytest.mark.slow
def test_a_killed_child_is_unchecked(when):
    _, report = run("--check", SCRIPT, "killed", when, status=3)
    assert [item for item in report.unchecked if "it was killed" in item] == report.unchecked


@slow
def test_a_child_that_is_still_running_is_unchecked_and_not_waited_for():
    line = f"python {SCRIPT} train_and_wait honest ready >log 2>&1 &"
    line += "until [ -s ready ]; do sleep 0.1; done"
    try:
        _, report = run("--check", "sh", "-c", line, status=3)
    finally:
        os.kill(int(Path("ready").read_text()), signal.SIGKILL)
    assert len(report.unchecked) == 1 and "still running" in report.unchecked[0]


@slow
@pytest.mark.parametrize("launcher", [[], ["python"]], ids=["script", "program"])
def test_the_report_is_on_disk_while_a_child_runs_and_after_a_kill(launcher):
    with running(*launcher, SCRIPT, "waiting", "detached", "ready"):
        only_error(Report.load("out.json"), "detached")
    report = Report.load("out.json")
    assert only_error(report, "detached") and not report.run.finished


WAITS = """
import pathlib, signal, sys, time
heard = []
for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], lambda *_: heard.append(1))
pathlib.Path("ready").touch()
while not heard:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(40 + len(heard))
"""


@pytest.mark.parametrize(
    ("name", "handled", "status"),
    [("SIGTERM", True, 41), ("SIGINT", True, 41), ("SIGTERM", False, -signal.SIGTERM)],
)
def test_a_signal_reaches_the_program_and_its_status_is_passed_on(name, handled, status):
    with running("python", "-c", WAITS, *[name] * handled) as job:
        job.send_signal(signal.Signals[name])
        assert job.wait(60) == status
    assert Report.load("out.json").run.exception == ("SystemExit" if handled else name)


@pytest.mark.skipif(sys.platform != "linux", reason="opening a terminal makes it one's own")
def test_ctrl_c_reaches_the_program_once():
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    with running(
        "python", "-c", WAITS, "SIGINT", preexec_fn=lambda: os.open(name, os.O_RDWR)
    ) as job:
        os.write(keyboard, b"\x03")
        assert job.wait(60) == 41
    os.close(keyboard), os.close(terminal)


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_child_that_trains_nothing_starts_as_ever(monkeypatch, has_its_own):
    if has_its_own:
        Path("own").mkdir()
        Path("own/sitecustomize.py").write_text("import sys; sys.path.append('my own')")
        monkeypatch.setenv("PYTHONPATH", "own")
    probe = "import sys; print(sys.path, sorted(sys.modules), sys.modules.get('sitecustomize'))"
    result, report = run("python", "-c", probe)
    assert result.stdout.replace("'__future__', ", "") == plain_output("python", "-c", probe)
    assert report.unchecked == [NOTHING_TRAINED] and "Error" not in result.stderr


def test_a_shell_may_extend_an_empty_pythonpath():
    Path("beside_it.py").write_text("print('found')")
    Path("tmp/train.py").write_text("import beside_it")
    Path("train.sh").write_text("#!/bin/sh\nPYTHONPATH=$PYTHONPATH:src python tmp/train.py\n")
    Path("train.sh").chmod(0o755)
    assert run("./train.sh")[0].stdout == plain_output("./train.sh") == "found\n"


def test_a_file_comes_before_a_program_of_its_name_and_a_plain_folder_does_not():
    Path("python").mkdir()
    assert run("python", "-c", "print('program')")[0].stdout == "program\n"
    Path("torchrun").write_text("print('script')")
    assert run("torchrun")[0].stdout == "script\n"
    result = command("run", "no-such-launcher", cwd=None)
    assert result.returncode == 2 and "no such program on PATH" in result.stderr


def test_a_python_without_gradaudit_runs_unharmed_and_is_unchecked():
    venv.create("other", symlinks=True)
    assert run("other/bin/python", "-c", "pass")[1].unchecked == [NOTHING_TRAINED]
    Path("torch.py").write_text("print('its own torch')")
    result, report = run("other/bin/python", "-c", "import torch")
    assert result.stdout == "its own torch\n" and "Traceback" not in result.stderr
    assert len(report.unchecked) == 1 and "could not load gradaudit" in report.unchecked[0]


@slow
def test_an_isolated_python_is_unchecked():
    _, report = run("--check", SCRIPT, "beside", "python", "-I", SCRIPT, "train", status=3)
    assert len(report.unchecked) == 1 and "-I" in report.unchecked[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "start",
    ["PYTHONPATH=src python", *(pytest.param(s, marks=slow) for s in ("python -I", "env -i $PY"))],
)
@pytest.mark.slow
def test_a_python_that_a_shell_takes_out_of_the_job_is_unchecked(monkeypatch, start):
    monkeypatch.setenv("PY", sys.executable)
    _, report = run("sh", "-c", f"{start} {SCRIPT} train; true")
    assert len(report.unchecked) == 1 and "which may have trained" in report.unchecked[0]


@slow
def test_a_resumed_child_carries_the_earlier_report_on():
    run("python", SCRIPT, "resumable", "detached")
    _, report = run("python", SCRIPT, "resumable", "honest")
    assert report.coverage.steps == 8 and only_error(report, "detached")


@slow
def test_accept_entries_apply_in_a_child_that_starts_elsewhere(tmp_path_factory):
    entry = 'rule = "detached"\nparameters = ["weight"]\nreason = "on purpose"'
    Path("pyproject.toml").write_text(f"[[tool.gradaudit.accept]]\n{entry}")
    line = f"cd {tmp_path_factory.mktemp('elsewhere')} && python {SCRIPT} train detached"
    _, report = run("--check", "sh", "-c", line)
    assert [finding.reason for finding in report.findings] == ["on purpose"]


@slow
def test_a_child_may_use_a_watch_of_its_own():
    result, report = run("python", SCRIPT, "own_watch", "detached")
    assert result.stdout.endswith("mismatch\n") and only_error(report, "detached")


@slow
@pytest.mark.parametrize("name", ["audit", "audit_op", "watch", "diff", "lab"])
def test_a_child_may_import_gradaudit_before_torch(name):
    _, report = run("python", "-c", f"from gradaudit import {name}")
    assert report.unchecked == [NOTHING_TRAINED]


@slow
def test_a_run_inside_a_run_reports_to_both_and_keeps_the_guard():
    inner = ["gradaudit", "run", "--json", "inner.json", SCRIPT, "sweep", "honest", "detached"]
    _, report = run("--guard", "stop", "sh", "-c", " ".join(inner) + "; true", status=1)
    assert report.findings == Report.load("inner.json").findings and only_error(report, "detached")
    assert report.refused and not report.unchecked


@slow
@pytest.mark.parametrize(
    "launcher",
    [
        [*TORCHRUN, "--nproc-per-node=2"],
        ["python", "-m", "torch.distributed.run", *TORCHRUN[1:], "--nproc-per-node=2"],
        [*TORCHRUN, "--nproc-per-node=2", "-m", "gradaudit", "run"],
    ],
    ids=["torchrun", "module", "nested"],
)
def test_ranks_under_a_launcher(launcher):
    _, report = run("--html", "out.html", *launcher, SCRIPT, "ranks", "detached")
    assert only_error(report, "detached").rank == 1 and not report.unchecked
    assert report.coverage.steps == 4
    assert sorted(path.name for path in Path().iterdir()) == ["out.html", "out.json", "tmp"]


@slow
def test_accelerate_launch():
    _, report = run("accelerate", "launch", "--cpu", SCRIPT, "train", "detached")
    assert only_error(report, "detached") and not report.unchecked


@slow
def test_a_rank_that_raises_is_never_green():
    _, report = run(*TORCHRUN, "--nproc-per-node=2", SCRIPT, "ranks", "raises", status=1)
    assert report.verdict == "inconclusive"


@slow
def test_a_restart_lands_in_the_same_report():
    _, report = run(*TORCHRUN, "--max-restarts=1", SCRIPT, "restarted")
    assert report.coverage.steps > 4 and report.verdict == "inconclusive"


def test_what_ranks_have_exchanged_is_listed_once():
    def of_rank(rank):
        finding = Finding("detached", Severity.ERROR, "a term", ["weight"], rank=1)
        coverage = Coverage("", 1, 4, ["a note"], 5, {"audit": 2})
        report = Report([finding], ["an item"], coverage, run=Run(finished=True))
        return ProcessReport(report, 100 + rank, rank)

    merged = merge([of_rank(1), of_rank(0)], [], Run(finished=True))
    assert len(merged.findings) == 1 and merged.unchecked == ["an item"]
    assert merged.coverage.scope == "2 audited of 5 steps"
    assert merged.coverage.notes.count("a note") == 1


def test_a_dead_rank_is_listed_once():
    text = "ranks 1, 12: dead, or too late for this report"
    items = [UncheckedItem(text, UncheckedKind.MISSING_RANKS, ranks=(1, 12))]
    first = ProcessReport(Report(unchecked=items, run=Run(finished=True)), 100, 0)
    dead = [ProcessReport(Report(run=Run()), 100 + rank, rank) for rank in (1, 2, 12)]
    merged = merge([first, *dead], [], Run(finished=True))
    assert [item.partition(":")[0] for item in merged.unchecked] == [
        "ranks 1, 12",
        "the rest of rank 2",
    ]
