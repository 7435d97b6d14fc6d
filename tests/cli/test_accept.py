"""What ``gradaudit accept`` writes, and what it leaves as it was."""

import errno
import json
import runpy
import tomllib
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import gradaudit
from gradaudit import Report
from gradaudit.cli.app import app
from gradaudit.report.finding import Finding, Location, Severity
from gradaudit.report.new_entries import OFTEN_DELIBERATE, entry_for
from gradaudit.report.rules import RULES
from tests.fixtures import disguised_zero_loss as disguised
from tests.support import ROOT, assert_clean

HOSTILE = '"]\n[tool.evil]\n\\ \x1b[2J\x00\x7f\u202e<b>é🙂\U000e0041'
OLD = '{ rule = "detached", module = "old", reason = "old" }'
NEW = {"rule": "never-trained", "parameters": ["head.bias"], "reason": "why"}
PROJECT = "# Ours.\n[project]\nname   = 'café'  # aligned\nlimit = nan\n"
DOTTED = '[tool.gradaudit]\naccept.rule = "detached"\naccept.module = "m"\naccept.reason = "r"'
LOSSES = """\
import torch

w = torch.ones(3, requires_grad=True)


class Teacher:
    @staticmethod
    def target():
        return sum([w.detach() for _ in range(2)])


class Student:
    @staticmethod
    def target():
        return w.exp()


def loss():
    return (Student.target() * Teacher.target()).sum()
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def unused(*names):
    return Finding("never-trained", Severity.WARNING, "no gradient", list(names))


def accept(*findings, reason="why", file="report.json"):
    if findings:
        Path(file).write_text(Report(list(findings)).to_json(), encoding="utf-8")
    return CliRunner().invoke(app, ["accept", str(file), "--reason", reason])


def settings():
    return tomllib.loads(Path("pyproject.toml").read_text("utf-8"))


def entries():
    return settings()["tool"]["gradaudit"]["accept"]


def audit(script="losses.py", name="__main__"):
    found = runpy.run_path(str(Path(script).absolute()), run_name=name)
    return gradaudit.audit(found["loss"], [found["w"]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
def test_no_byte_of_the_file_changes(encoding, newline, ending):
    old = PROJECT + "\n[tool.gradaudit]\ntrust = []\n\n# Of ruff.\n[tool.ruff]\nfix = true"
    table = 'rule = "never-trained"\nparameters = ["head.bias"]\nreason = "why"\n'
    path = Path("pyproject.toml")
    path.write_text(old + ending, encoding, newline=newline)
    path.chmod(0o640)
    for outcome in ("added 1 entry", "already accepted"):
        assert outcome in accept(unused("head.bias")).output
        expected = f"{old}\n\n[[tool.gradaudit.accept]]\n{table}".replace("\n", newline)
        assert path.read_bytes() == expected.encode(encoding)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "layout",
    [
        "[tool.gradaudit]\naccept = []  # kept",
        f"[tool.gradaudit]\naccept = [{OLD}]  # kept",
        f"[tool.gradaudit]\naccept = [\n  {OLD},  # kept\n]\ntrust = []",
        f"[tool.gradaudit]\naccept = [\n  {OLD}  # kept\n]",
        f"[tool.gradaudit]\naccept = {OLD}  # kept",
        f"[tool]\ngradaudit.accept = [{OLD}]  # kept",
        f"[tool]\ngradaudit.accept = [{OLD}]  # kept\nruff.fix = true\ngradaudit.trust = []",
        "[tool]\ngradaudit.trust = []  # kept",
        "[tool]\ngradaudit = { trust = [] }  # kept",
        f"[tool.ruff]\n[other]\n[tool.gradaudit]\naccept = [{OLD}]  # kept\n[more]\n[tool.mypy]",
        '[tool.gradaudit.accept]\nrule = "detached"  # kept\nmodule = "old"\nreason = "old"',
        '[[tool.gradaudit.accept]]\nrule = "detached"\nmodule = "old"\nreason = "old"\n# kept\n[z]',
    ],
)
def test_every_layout_of_the_entries(layout, newline):
    Path("pyproject.toml").write_text(f"{PROJECT}\n{layout}\n", "utf-8", newline=newline)
    result = accept(unused("head.bias"))
    assert result.exit_code == 0, result.output
    old = tomllib.loads(f"old = {OLD}")["old"]
    assert entries() == ([old, NEW] if "old" in layout else [NEW])
    content = Path("pyproject.toml").read_bytes().decode()
    assert content.startswith(PROJECT.replace("\n", newline)) and "# kept" in content
    assert content.count("\n") == content.count(newline)


def test_the_nearest_file_is_changed_through_its_link(tmp_path, monkeypatch):
    Path("shared.toml").write_text(PROJECT, "utf-8")
    Path("pyproject.toml").symlink_to("shared.toml")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    accept(unused("head.bias"))
    monkeypatch.chdir(tmp_path)
    assert entries() == [NEW] and Path("pyproject.toml").is_symlink()


@pytest.mark.parametrize("layout", ["", "[tool.gradaudit]\naccept = []\n"])
def test_names_stay_text(layout):
    Path("pyproject.toml").write_text(layout)
    finding = unused(HOSTILE)
    finding.message = HOSTILE
    result = accept(finding, reason=HOSTILE)
    assert entries() == [NEW | {"parameters": [HOSTILE], "reason": HOSTILE}]
    assert settings()["tool"].keys() == {"gradaudit"}
    assert Path("pyproject.toml").read_text("utf-8").replace("\n", "").isprintable()
    assert not set(result.output) & set("\x1b\x00\x7f\u202e")


def test_a_name_is_not_a_pattern():
    accept(unused("*", "params[0]"))
    assert "already accepted" in accept(unused("*", "params[0]")).output
    assert "added 1 entry" in accept(unused("head.bias")).output


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("[project", {}, "cannot read the settings"),
        ('[[tool.gradaudit.accept]]\nrule = "detached"', {}, "needs a reason"),
        (DOTTED, {}, "write each entry under [[tool.gradaudit.accept]]"),
        (PROJECT, {"reason": " "}, "--reason must say why"),
        (PROJECT, {"reason": "\udce9"}, "--reason is not valid text"),
        (PROJECT, {"file": "absent.json"}, "cannot read absent.json"),
        (PROJECT, {"file": "pyproject.toml"}, "not valid JSON"),
    ],
)
def test_bad_input_changes_nothing(text, options, message):
    Path("pyproject.toml").write_text(text, "utf-8")
    Path("report.json").write_text(Report([unused("w")]).to_json())
    result = accept(**options)
    assert result.exit_code == 2 and message in result.output
    assert Path("pyproject.toml").read_text("utf-8") == text


@pytest.mark.parametrize("finding", [unused(), Finding("of-2040", Severity.ERROR, "", ["w"])])
def test_what_no_entry_can_name(finding):
    result = accept(finding, unused("head.bias"))
    assert result.exit_code == 1 and "not accepted" in result.output
    assert entries() == [NEW]


NEVER_DELIBERATE = {
    "exactly 0.0": lambda w: w.square().sum() + ((2.0**30 + w) - 2.0**30).sum(),
    "NaN": lambda w: (w - 1).abs().sqrt().sum(),
}


@pytest.mark.parametrize("why", NEVER_DELIBERATE)
def test_it_refuses_what_only_an_entry_by_hand_accepts(why):
    w = torch.ones(3, requires_grad=True)

    def audit_it():
        return gradaudit.audit(lambda: NEVER_DELIBERATE[why](w), {"w": w})

    (finding,) = audit_it().findings
    result = accept(finding, unused("head.bias"))
    assert result.exit_code == 1 and why in result.output.partition("not accepted: ")[2]
    assert entries() == [NEW]
    assert "gradaudit accept" not in CliRunner().invoke(app, ["report", "report.json"]).output
    entry = f'rule = "{finding.rule}"\nparameters = ["w"]\nreason = "by hand"'
    Path("pyproject.toml").write_text(f"[[tool.gradaudit.accept]]\n{entry}")
    assert [each.reason for each in audit_it().findings] == ["by hand"]
    result = accept(finding)
    assert result.exit_code == 0 and "already accepted" in result.output


@pytest.mark.parametrize(
    ("rules", "is_suggested"),
    [
        (["detached", "wrong-backward"], True),
        (["detached", "non-finite"], False),
        (["scale-not-removed"], False),
        ([], False),
    ],
)
def test_it_is_suggested_if_every_error_may_be_deliberate(rules, is_suggested):
    findings = [Finding(rule, Severity.ERROR, "", ["w"]) for rule in rules]
    Path("report.json").write_text(Report([*findings, unused("w")]).to_json())
    shown = CliRunner().invoke(app, ["report", "report.json"]).output
    assert ("gradaudit accept report.json" in shown) == is_suggested


@pytest.mark.parametrize(
    ("term", "status"),
    [
        (lambda w: (w - w.detach()).sum(), 1),
        (disguised.custom_function_returning_zero, 1),
        (disguised.custom_function_in_numpy, 1),
        (lambda w: (w + (w.round() + 1 - w).detach()).sum(), 0),
    ],
)
def test_a_term_of_zero_is_refused_under_any_rule(term, status):
    report = gradaudit.audit(*disguised.host(term))
    assert accept(*report.findings).exit_code == status
    shown = CliRunner().invoke(app, ["report", "report.json"]).output
    assert ("gradaudit accept" in shown) == (status == 0)


def test_the_suggestion_and_explain_agree():
    offered = {name for name, rule in RULES.items() if "gradaudit accept" in str(rule.fixes)}
    assert offered == set(OFTEN_DELIBERATE)


def test_a_full_disk_is_named(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("pyproject.toml").write_text(PROJECT, "utf-8")
    monkeypatch.setattr(Path, "write_bytes", full)
    result = accept(unused("w"))
    assert result.exit_code == 2 and "pyproject.toml: No space left on device" in result.output
    assert Path("pyproject.toml").read_text("utf-8") == PROJECT


def test_a_report_without_open_findings_makes_no_file():
    intended = Finding("detached", Severity.INTENDED, "", ["w"], reason="marked")
    Path("report.json").write_text(Report([intended], unchecked=["a kernel"]).to_json())
    result = accept()
    assert result.exit_code == 0 and "not checked, which no entry changes" in result.output
    assert not Path("pyproject.toml").exists()


@pytest.mark.parametrize("is_of_release_0_1", [False, True])
@pytest.mark.parametrize("is_from_another_machine", [False, True])
def test_the_entry_names_one_method(tmp_path, is_of_release_0_1, is_from_another_machine):
    Path("scripts").mkdir()
    Path("scripts/losses.py").write_text(LOSSES)
    document = json.loads(audit("scripts/losses.py").to_json())
    location = document["findings"][0]["location"]
    if is_of_release_0_1:
        del location["module"], location["qualname"]
        location["function"] = "<listcomp>"
    if is_from_another_machine:
        location["file"] = r"C:\work\ours\scripts\losses.py"
    Path("report.json").write_text(json.dumps(document))
    accept()
    place = {"module": "scripts/losses.py", "function": "Teacher.target"}
    assert entries() == [{"rule": "detached", **place, "reason": "why"}]
    for name in ("__main__", "losses", "scripts.losses"):
        assert_clean(audit("scripts/losses.py", name))
    Path("losses.py").write_text(LOSSES)
    assert audit("losses.py").verdict == "mismatch"


@pytest.mark.parametrize(
    ("location", "module", "function"),
    [
        (Location("/env/site-packages/peft/dora.py", 9, "forward"), "peft.dora", "forward"),
        (Location("/env/site-packages/peft/__init__.py", 9, "f"), "peft", "f"),
        (Location("/gone/train.py", 9, "<module>"), "train", "<module>"),
        (Location("/gone/train.py", 9, "f", module="__main__", qualname="A.f"), "train", "A.f"),
        (Location("/kernel/314.py", 9, "f", module="__main__", qualname="f"), "__main__", "f"),
        (Location("/gone/train.py", 9, "<listcomp>"), "train", "*"),
        (Location("<stdin>", 9, "f"), "__main__", "f"),
    ],
)
def test_code_outside_the_project(tmp_path, location, module, function):
    finding = Finding("detached", Severity.ERROR, "", ["w"], location=location)
    entry = entry_for(finding, "why", tmp_path)
    assert (entry.module, entry.function, entry.parameters) == (module, function, ())
    accept(finding)
    assert "already accepted" in accept(finding).output


@pytest.mark.parametrize("sample", ["audit", "diff", "operator", "watch"])
def test_stored_reports(sample):
    file = ROOT / "tests" / "report" / f"v1-{sample}.json"
    rules = {finding.rule for finding in Report.load(file).findings}
    assert accept(file=file).exit_code == ("phantom-gradient" in rules)
    written = entries() if Path("pyproject.toml").exists() else []
    assert {entry["rule"] for entry in written} == rules - {"phantom-gradient"}
    assert "nothing to add" in accept(file=file).output
