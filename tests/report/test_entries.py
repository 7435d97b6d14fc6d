"""Which code an accept entry covers, and the note on one that matches nothing."""

import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest

import gradaudit
from gradaudit import Report
from gradaudit.report.unmatched import keep_shared_notes
from tests.support import assert_clean

SCRIPT = """\
import torch

w = torch.ones(3, requires_grad=True)


class Teacher:
    def forward(self):
        return self.target()

    def target(self):
        return w.detach()


class Student:
    def forward(self):
        return w.exp()


def loss():
    return (Student().forward() * Teacher().forward()).sum()
"""


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Audits scripts/train.py as the running script, with these entries in pyproject.toml."""
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "scripts" / "train.py"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    Path("other.py").write_text("def loss(): ...")
    found, main = runpy.run_path(str(script), run_name="__main__"), ModuleType("__main__")
    main.__file__ = str(script)
    monkeypatch.setitem(sys.modules, "__main__", main)

    def audit(*places, **options):
        table = '[[tool.gradaudit.accept]]\nrule = "detached"\nreason = "why"\n'
        lines = ["".join(f'{key} = "{value}"\n' for key, value in p.items()) for p in places]
        Path("pyproject.toml").write_text("".join(table + each for each in lines))
        return gradaudit.audit(found["loss"], {"w": found["w"]}, **options)

    return audit


@pytest.mark.parametrize(
    "place",
    [
        {"module": "__main__"},
        {"module": "train"},
        {"module": "scripts/train.py"},
        {"module": "train", "function": "Teacher.target"},
        {"module": "train", "function": "Teacher.*"},
        {"module": "train", "function": "target", "parameters": "w"},
        {"function": "target"},
    ],
)
def test_ways_to_name_the_line(audit, place):
    report = audit(place)
    assert_clean(report)
    assert not report.coverage.notes


@pytest.mark.parametrize(
    ("place", "why"),
    [
        ({"module": "train", "function": "Teacher.forward"}, "no such finding"),
        ({"module": "train", "function": "Teacher"}, "no such finding"),
        ({"module": "train", "function": "Teacher.traget"}, "did you mean Teacher.target?"),
        ({"module": "train", "function": "forward"}, "Teacher.forward or Student.forward?"),
        ({"module": "other", "function": "gone"}, "other has no function gone"),
        ({"module": "trian"}, "no such finding"),
        ({"module": "torch.absent"}, "no such finding"),
        ({"module": "x" * 5000}, "no such finding"),
        ({"module": "scripts/gone.py"}, "no such finding"),
        ({"function": "target", "parameters": "v"}, "no such finding"),
    ],
)
def test_an_entry_that_matches_nothing(audit, place, why):
    report = audit(place)
    (note,) = report.coverage.notes
    assert report.verdict == "mismatch"
    assert note.startswith("an accept entry matches nothing") and why in note


@pytest.mark.parametrize("module", ["other", "other.py", "json.tool", "wsgiref.util"])
def test_the_entry_of_another_audit_gets_no_note(audit, module):
    assert not audit({"module": module}).coverage.notes
    given = {"rule": "detached", "module": module, "reason": "why"}
    assert "in accept=" in audit(accept=given).coverage.notes[0]


def test_a_short_name_stops_counting_once_it_is_unclear(audit):
    Path("scripts/train.py").write_text(SCRIPT + "\n\ndef target(): ...\n")
    assert audit({"module": "train", "function": "target"}).verdict == "mismatch"


def test_a_job_notes_only_what_no_process_has_matched(audit):
    used, unused = {"module": "train"}, {"module": "trian"}
    parts = [audit(used, unused), audit(unused, {"module": "gone"})]
    merged = Report()
    merged.coverage.notes = ["kept", *parts[1].coverage.notes]
    keep_shared_notes(merged, parts)
    assert merged.coverage.notes == ["kept", *parts[0].coverage.notes]
