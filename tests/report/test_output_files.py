"""A report replaces only an earlier report, and never that of a run which is still going."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradaudit import Report, UsageError
from gradaudit.lab.results import Result
from gradaudit.report.output_files import OutputFile, is_replaceable
from gradaudit.views.sarif import sarif
from tests.fixtures.loops import mse, network, plain_steps, sgd
from tests.fixtures.training import watched
from tests.support import ROOT, assert_clean, only_error

CONFIG = '{"lr": 0.001}'
HOLDS_THE_FILE = """
import os, pathlib, sys
from gradaudit import Report
from gradaudit.report.output_files import OutputFile
file = OutputFile(pathlib.Path("report.json"))
file.claim()
file.write(Report(unchecked=["theirs"]).to_json())
if not os.fork():
    file.release()
    sys.exit()
os.wait()
print(flush=True)
input()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return sorted(path.name for path in Path().iterdir())


def train(is_faulty=False, meanwhile=lambda: None):
    model = network()
    with watched(model, optimizer := sgd(model), path="report.json") as run:
        (mse(model) + is_faulty * model[0].bias.detach().sum()).backward()
        optimizer.step()
        meanwhile()
        plain_steps(model, optimizer, 1)
    return run.report


def test_all_that_we_write_may_be_replaced():
    report, result = Report(), Result("rotate", 0).to_dict()
    reformatted = json.dumps(json.loads(report.to_json()), indent=2, sort_keys=True)
    lab = [json.dumps(result), json.dumps({"passed": True, "rotate": result})]
    for text in ("", report.to_json(), reformatted, report.to_html(), sarif(report, ROOT), *lab):
        Path("out").write_text(text, "utf-8")
        assert is_replaceable(Path("out")), text[:80]
    assert all(map(is_replaceable, (ROOT / "tests" / "report").glob("v*.json")))


@pytest.mark.parametrize(
    "content",
    [
        CONFIG,
        '{"format_version": 1, "findings": []}',
        '{"passed": true}',
        '{"runs": [{"tool": {"driver": {"name": "ruff"}}}]}',
        "<!doctype html><title>On gradaudit: notes</title>",
        "lr: 0.001",
        f"{Report().to_json()}\n" * 2,
        torch.ones(3),
    ],
    ids=lambda content: str(content)[:20],
)
def test_a_watch_refuses_any_other_file(content):
    path = Path("report.json")
    path.write_text(content) if isinstance(content, str) else torch.save(content, path)
    before = path.read_bytes()
    with pytest.raises(UsageError, match="not a gradaudit report"):
        train()
    assert path.read_bytes() == before


def test_a_file_that_the_script_puts_at_the_path_stays(capsys):
    report = train(meanwhile=lambda: Path("report.json").write_text(CONFIG))
    assert Path("report.json").read_text() == CONFIG and Report.load("report.2.json") == report
    assert files() == ["report.2.json", "report.json"]
    assert capsys.readouterr().err.count("is not a gradaudit report, so this run writes") == 1


def test_a_file_with_the_name_of_the_previous_report_stays():
    Path("report.previous.json").write_text(CONFIG)
    first, _ = train(is_faulty=True), train()
    assert Path("report.previous.json").read_text() == CONFIG
    assert Report.load("report.previous.2.json") == first


def test_a_file_with_the_name_of_a_ranks_report_stays():
    Path("report.rank1.json").write_text(CONFIG)
    (file := OutputFile(Path("report.json"))).claim(1)
    file.write(Report().to_json())
    file.release()
    assert Path("report.rank1.json").read_text() == CONFIG
    assert files() == ["report.rank1.2.json", "report.rank1.json"]


def test_runs_that_overlap_keep_their_own_reports(capsys):
    train(meanwhile=lambda: (train(is_faulty=True), train()))
    assert files() == ["report.2.json", "report.3.json", "report.json"]
    only_error(Report.load("report.2.json"), "detached")
    assert_clean(Report.load("report.json"))
    assert capsys.readouterr().err.count("is in use by another run") == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the holder forks")
def test_a_path_is_held_until_its_process_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_FILE], **pipes) as holder:
        holder.stdout.readline()
        train()
        assert Report.load("report.json").unchecked == ["theirs"]
        holder.kill()
    assert train() == Report.load("report.json")
    assert files() == ["report.2.json", "report.json"]


def test_ranks_that_learn_their_numbers_late_end_at_their_own_paths():
    one, zero = OutputFile(Path("report.json")), OutputFile(Path("report.json"))
    for file, rank in ((one, None), (zero, None), (zero, 0), (one, 1), (zero, 0)):
        file.claim(rank)
        file.write(Report(unchecked=[f"of rank {rank}"]).to_json())
    one.release(), zero.release()
    assert files() == ["report.json", "report.rank1.json"]
    assert Report.load("report.json").unchecked == ["of rank 0"]


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_a_log_behind_a_descriptor_is_added_to():
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log:
        (file := OutputFile(Path(f"/dev/fd/{log.fileno()}"))).claim()
        file.write("a report")
    assert Path("log").read_text() == "earlier\na report" and files() == ["log"]
