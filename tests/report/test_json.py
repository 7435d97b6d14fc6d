import json

import jsonschema
import pytest

import gradaudit
from gradaudit import Report, UsageError
from gradaudit.report.storage import schema
from tests.fixtures.disguised_zero_loss import host, plain
from tests.support import ROOT, command

SAVED = '{"format_version": 1, "findings": [{"rule": "detached", "message": "m", %s}]}'


def refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def test_a_report_survives_json(tmp_path):
    report = gradaudit.audit(*host(plain))
    (tmp_path / "report.json").write_text(report.to_json())
    assert Report.load(tmp_path / "report.json") == Report.load(report.to_json()) == report


def test_json_is_strict():
    report = gradaudit.audit(*host(plain))
    report.findings[0].error, report.findings[0].noise = float("nan"), float("inf")
    document = json.loads(report.to_json(), parse_constant=refuse)
    assert (document["format_version"], document["verdict"]) == (1, "mismatch")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "findi', "not valid JSON"),
        ('{"loss": 3}', "not a gradaudit report"),
        ('{"format_version": 99, "findings": []}', "upgrade gradaudit"),
        ('{"format_version": 1, "findings": [{"rule": 4}]}', r"damaged.*findings\[0\].rule"),
        ("absent.json", "cannot read"),
        ('{"a":' * 5000, "nested too deeply"),
        (SAVED % '"severity": "\\ud83d"', "damaged"),
        (SAVED % f'"severity": "error", "step": {10**400}', r"damaged.*step"),
        (SAVED % '"severity": "error", "regions": {"w": [[[0, 1]], []]}', "damaged"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_report_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        Report.load(text)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests" / "report").glob("v*.json")), ids=lambda p: p.name
)
def test_every_saved_sample_opens_whole(path):
    saved, again = json.loads(path.read_text()), json.loads(Report.load(path).to_json())
    assert again == saved
    jsonschema.validate(again, schema())


def test_the_documented_schema_is_the_real_one():
    assert json.loads((ROOT / "docs" / "report.schema.json").read_text()) == schema()


def test_a_name_that_the_terminal_cannot_encode(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "r.json").write_text(Report(unchecked=["café"]).to_json(), encoding="utf-8")
    result = command("report", "r.json", cwd=tmp_path)
    assert result.returncode == 3 and "caf\\xe9" in result.stdout


def test_a_report_is_never_written_over_its_source(tmp_path):
    (tmp_path / "r.json").write_text(Report().to_json())
    assert command("report", "r.json", "--html", "r.json", cwd=tmp_path).returncode == 2
    assert Report.load(tmp_path / "r.json") == Report()


def test_half_an_emoji_in_a_report_shows_as_its_escape():
    report = Report.load(SAVED % '"severity": "error", "parameters": ["w\\ud83d"]')
    report.coverage.scope = "\ud83d"
    for text in (str(report), report.to_html(), str(Report.load(report.to_json()))):
        assert b"w\\ud83d" in text.encode()
