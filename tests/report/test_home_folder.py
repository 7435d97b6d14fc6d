"""No form of a report holds the home folder, and a saved one still finds its lines."""

import json
import runpy
import shutil
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import gradaudit
from gradaudit import Report
from gradaudit.cli.app import app
from gradaudit.report.home_folder import _pattern, with_tilde
from gradaudit.report.standard_error import tell
from gradaudit.views.sarif import sarif
from tests.support import assert_clean

LOSS = """\
import torch
w = torch.ones(3, requires_grad=True)
def loss():
    return (w * w.detach()).sum()  # see ~/notes
"""


def live_in(folder, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(folder))


@pytest.fixture(params=["folder", "link"])
def home(request, tmp_path, monkeypatch):
    """The working folder is a project in it. On clusters a home folder is often a link."""
    project = tmp_path / "disk" / "alice" / "project"
    (project / "parts").mkdir(parents=True)
    (project / "parts" / "losses.py").write_text(LOSS)
    (tmp_path / "alice").symlink_to(project.parent)
    live_in(tmp_path / "alice" if request.param == "link" else project.parent, monkeypatch)
    monkeypatch.chdir(project)
    return Path.home()


def audit():
    found = runpy.run_path(str(Path("parts/losses.py").absolute()))
    return gradaudit.audit(found["loss"], [found["w"]])


@pytest.mark.parametrize("folder", [".", "/", "../.."])
def test_no_view_names_the_user(home, folder, monkeypatch, capsys):
    report = audit()
    report.unchecked.append(f"a kernel at {home}/lib/kernel.py:3: it has failed in '{home}'")
    report.origin.inputs["before"] = str(home / "model")
    monkeypatch.chdir(folder)
    tell(report.unchecked[0])
    views = [report.to_json(), report.to_html(), str(report), capsys.readouterr().err]
    for text in (*views, sarif(report, home.resolve() / "project")):
        assert "alice" not in text and "lib/kernel.py:3" in text
    assert Report.load(report.to_json()) == report


@pytest.mark.parametrize("is_another_user", [False, True])
def test_a_saved_report_is_accepted_and_placed(home, is_another_user, tmp_path, monkeypatch):
    Path("report.json").write_text(audit().to_json())
    if is_another_user:
        monkeypatch.chdir(shutil.move(Path.cwd(), tmp_path / "checkout"))
        live_in(tmp_path / "bob", monkeypatch)
    CliRunner().invoke(app, ["report", "report.json", "--sarif", "out.sarif"])
    (result,) = json.loads(Path("out.sarif").read_text())["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == (
        "parts/losses.py",
        4,
    )
    assert CliRunner().invoke(app, ["accept", "report.json", "--reason", "why"]).exit_code == 0
    (entry,) = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["gradaudit"]["accept"]
    assert (entry["module"], entry["function"]) == ("parts/losses.py", "loss")
    assert_clean(audit())


def test_the_suggested_command_leads_to_the_report(home):
    (home / "my report.json").write_text(audit().to_json())
    result = CliRunner().invoke(app, ["report", str(home / "my report.json")])
    assert "gradaudit accept ~/'my report.json' --reason" in result.output


@pytest.mark.parametrize(
    ("home", "text"),
    [("/al", "/alice/x /al-b /al.old /mnt/al/x a/al"), ("/", "/a/b and a / b"), ("", "/a/b")],
)
def test_other_paths_stay(home, text, monkeypatch):
    live_in(home, monkeypatch)
    assert with_tilde(text) == text


@pytest.mark.parametrize("text", [r"C:\Users\al\x", r"'C:\\Users\\al\\x'", "C:/Users/al/x"])
def test_each_spelling_on_windows(text):
    assert "al" not in _pattern(r"C:\Users\al").sub("~", text)
