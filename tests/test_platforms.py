"""gradaudit needs nothing that Windows or macOS lacks."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gradaudit import Report
from gradaudit.cli.process_reports import ProcessReport, ProcessReports, new_folder, new_name
from gradaudit.cli.program import is_program
from gradaudit.diffing import worker
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Run
from gradaudit.report.storage import write_text
from tests.support import ROOT, command, is_marked, only_error

FIXTURES = ROOT / "tests" / "fixtures"
RUN = [sys.executable, "-m", "gradaudit", "run", "--json", "out.json"]
# The parent ends while its child is between the last step and the last report.
LEAVES_A_CHILD = f"""
import pathlib, subprocess, sys, time
subprocess.Popen([sys.executable, "-c", '''
import pathlib, runpy, time
runpy.run_path({str(FIXTURES / "several_processes.py")!r})["train"]("detached")
pathlib.Path("ready").touch()
time.sleep(0.5)
'''])
while not pathlib.Path("ready").exists():
    time.sleep(0.01)
"""
WAITS = """
import pathlib, signal, sys, time
heard = []
signal.signal(signal.SIGINT, lambda *_: heard.append(1))
pathlib.Path("ready").touch()
while not heard:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(40 + len(heard))
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def without_posix(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(FIXTURES / "without_posix"), prepend=os.pathsep)


def wait_until(holds):
    deadline = time.monotonic() + 90
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_its_start(job):
    wait_until(lambda: Path("ready").exists() or job.poll() is not None)
    assert job.poll() is None


def test_the_library_works_without_posix_and_without_torch_distributed(without_posix, monkeypatch):
    monkeypatch.setenv("WITHOUT_DISTRIBUTED", "1")
    script = "import runpy, sys, torch; assert not torch.distributed.is_available()\n"
    line = [sys.executable, "-c", script + "runpy.run_path(sys.argv[1])"]
    result = subprocess.run([*line, FIXTURES / "whole_library.py"], capture_output=True, text=True)
    assert result.stdout == "all has worked\n", result.stderr


def test_a_script_is_watched_and_its_child_is_waited_for(without_posix, temporary):
    Path("train.py").write_text(LEAVES_A_CHILD)
    result = command("run", "--check", "--json", "out.json", "train.py", cwd=None)
    assert result.returncode == 1, result.stderr
    report = Report.load("out.json")
    assert is_marked(only_error(report, "detached")) and not report.unchecked
    assert not list(temporary.glob("gradaudit*"))


def test_ctrl_c_reaches_a_program_once_and_its_status_is_passed_on(without_posix):
    with subprocess.Popen([*RUN, "python", "-c", WAITS], start_new_session=True) as job:
        try:
            wait_for_its_start(job)
            os.killpg(job.pid, signal.SIGINT)  # as Windows' console does
            assert job.wait(60) == 41
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert Report.load("out.json").run.finished


def test_the_folder_of_a_killed_job_is_removed(without_posix, temporary):
    Path("waits.py").write_text(WAITS)
    with subprocess.Popen([*RUN, "waits.py"]) as job:
        wait_for_its_start(job)
        had_folder = any(temporary.glob("gradaudit*"))
        job.kill()
    assert had_folder
    wait_until(lambda: not any(temporary.glob("gradaudit*")))


def test_the_process_that_removes_the_folder_is_no_child_of_the_script_and_is_not_listed():
    Path("waits.py").write_text(
        "import os\ntry: os.waitpid(-1, os.WNOHANG)\nexcept ChildProcessError: print('no child')"
    )
    result = command("run", "--json", "outer.json", *RUN, "waits.py", cwd=None)
    assert result.stdout == "no child\n"
    assert "-I" not in str(Report.load("outer.json").unchecked)


def test_a_process_counts_as_running_until_it_dies_and_not_until_it_is_reaped():
    folder = new_folder()
    reports = ProcessReports(folder)
    code = f"from {ProcessReports.__module__} import ProcessReports as P"
    code += f"; P({folder!r}).mark_as_running(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        reports.write(new_name(), ProcessReport(Report(run=Run()), child.pid))
        assert reports.any_is_running()
        child.kill()
        wait_until(lambda: not reports.any_is_running())
    reports.remove()


def test_a_job_has_ended_even_if_its_folder_cannot_be_removed(monkeypatch):
    reports = ProcessReports(new_folder())
    assert reports.exists
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)
    reports.remove()
    assert not reports.exists


def test_an_entry_of_thousands_of_parameters_fits_in_a_variable_of_windows():
    names = [f"model.layers.{n}.self_attn.q_proj.weight" for n in range(4000)]
    entry = f'rule = "detached"\nparameters = {names}\nreason = "on purpose"'
    Path("pyproject.toml").write_text(f"[[tool.gradaudit.accept]]\n{entry}")
    longest = "import os; print(max(map(len, os.environ.values())))"
    result = command("run", "python", "-c", longest, cwd=None)
    assert result.returncode == 0 and int(result.stdout) < 32767, result.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [("bin/go.bat", True), ("bin/go", True), ("bin/go.py", False), ("bin/script", False)],
)
def test_windows_knows_a_program_by_a_suffix_that_may_be_left_out(monkeypatch, name, expected):
    monkeypatch.setenv("PATHEXT", ".EXE;.BAT;.PY")
    Path("bin").mkdir()
    for file in ("go.bat", "go.py", "script"):
        Path("bin", file).write_text("python train.py")
        Path("bin", file).chmod(0o755)
    assert is_program(name) == expected


def refuse_at_first(monkeypatch, method, times):
    """As Windows does while another process has the file open."""
    original, refusals = getattr(Path, method), iter(range(times))

    def refusing(*args, **kwargs):
        if next(refusals, None) is not None:
            raise PermissionError(13, "Access is denied")
        return original(*args, **kwargs)

    monkeypatch.setattr(Path, method, refusing)


def test_a_report_that_is_in_use_for_a_moment_is_written_and_read(monkeypatch):
    refuse_at_first(monkeypatch, "replace", 3)
    write_text("out.json", Report(unchecked=["an item"]).to_json())
    refuse_at_first(monkeypatch, "open", 3)
    assert Report.load("out.json").unchecked == ["an item"]


def test_a_report_that_stays_in_use_is_kept_and_the_error_says_why(monkeypatch):
    Path("out.json").write_text("earlier")
    refuse_at_first(monkeypatch, "replace", 1000)
    with pytest.raises(UsageError, match=r"cannot write out\.json: Access is denied"):
        write_text("out.json", "later")
    assert Path("out.json").read_text() == "earlier"
    assert sorted(path.name for path in Path().iterdir()) == ["out.json", "tmp"]


def test_the_diffs_worker_is_held_to_its_memory_where_the_system_does_not_do_it(monkeypatch):
    monkeypatch.setattr(worker, "_SYSTEM_LIMITS_MEMORY", False)
    monkeypatch.setattr("gradaudit.diffing.worker.WORKER_BYTES", 2**27)  # in this process alone
    with worker.Worker("builtins:exec", "it", seconds=60) as limited:
        assert limited.call("kept = b'x' * 2**20") is None
        with pytest.raises(worker.LimitError, match="of memory"):
            limited.call("import time; kept = b'x' * 2**28; time.sleep(30)")
