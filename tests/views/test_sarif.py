import json
import re
from pathlib import Path

import jsonschema
import pytest
import torch
from typer.testing import CliRunner

from gradaudit import Report
from gradaudit.cli.app import app
from gradaudit.report.finding import Finding, Location, Severity
from gradaudit.report.report import Run
from gradaudit.views.sarif import sarif
from tests.support import ROOT, command

SCHEMA = json.loads((ROOT / "tests/views/oasis/sarif-schema-2.1.0.json").read_text("utf-8"))
LINE = "    loss = é * w.detach()"
HOSTILE = "[x](http://a.example) {0} <b>\x1b[2J\n\u202e\udc80\\"
SCRIPT = """\
import os, sys, torch
w, spare = (torch.ones(3, requires_grad=True) for _ in range(2))
def build(): return lambda: (w * w.detach()).sum(), [w, spare]
os.chdir("/")
if __name__ == "__main__":
    optimizer = torch.optim.SGD([w], 0.1)
    build()[0]().backward()
    optimizer.step()
    if "die" in sys.argv: os._exit(9)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("src/ours/my loss.py", ".venv/site-packages/theirs/layer.py", "train.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"# {name}\n{LINE}\n", "utf-8")
    return tmp_path


def valid(text):
    """The file's one run. It fits the schema, and has what code scanning requires beyond that."""
    document = json.loads(text)
    jsonschema.Draft4Validator(SCHEMA).validate(document)
    (run,) = document["runs"]
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    assert run["invocations"][0]["executionSuccessful"]
    for result in run["results"]:
        rule = rules[result["ruleId"]]
        assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
        assert (
            result["message"]["text"] and result["partialFingerprints"]["primaryLocationLineHash"]
        )
        assert re.fullmatch(r"[\w%.-][\w%./-]*", place(result["locations"][0])[0], re.ASCII)
    return run


def place(location):
    physical = location["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]["startLine"]


def summary(run):
    return [(r["ruleId"], r["level"], *place(r["locations"][0])) for r in run["results"]]


def at(file, line=2, source=LINE):
    return Location(str(file), line, "f", source, (15, 25))


def detached(location, *callers):
    return Finding("detached", Severity.ERROR, "cut", ["w"], {}, None, location, callers=[*callers])


def result_of(finding, root):
    return valid(sarif(Report([finding]), root, ["train.py"]))["results"][0]


@pytest.mark.parametrize(
    "file",
    [
        "{root}/src/ours/my loss.py",
        "/another/checkout/src/ours/my loss.py",
        "C:\\checkout\\src\\ours\\my loss.py",
        "{root}/.venv/site-packages/ours/my loss.py",
    ],
)
def test_the_guilty_expression_is_marked_wherever_it_ran(root, file):
    (location,) = result_of(detached(at(file.format(root=root))), root)["locations"]
    region = location["physicalLocation"]["region"]
    assert place(location) == ("src/ours/my%20loss.py", 2)
    assert LINE[region["startColumn"] - 1 : region["endColumn"] - 1] == "w.detach()"


def test_a_fault_in_a_library_is_anchored_at_the_call(root):
    theirs = at(root / ".venv/site-packages/theirs/layer.py")
    result = result_of(detached(theirs, at(root / "src/ours/my loss.py"), at("train.py")), root)
    assert place(result["locations"][0]) == ("src/ours/my%20loss.py", 2)
    assert [*map(place, result["relatedLocations"])] == [("train.py", 2)]
    assert "theirs/layer.py:2" in result["message"]["text"]
    assert str(root) not in json.dumps(result)


@pytest.mark.parametrize("location", [None, at("/other/ours/my loss.py", source="other = 1")])
def test_without_a_line_of_the_project_it_is_the_script(root, location):
    assert place(result_of(detached(location), root)["locations"][0]) == ("train.py", 1)


def test_a_finding_keeps_its_fingerprint_when_its_line_moves(root):
    lines = [at("train.py"), at("train.py", 40), at("train.py", source="other = 1")]
    first, moved, other = (result_of(detached(n), root)["partialFingerprints"] for n in lines)
    assert first == moved != other


def test_no_two_results_share_a_fingerprint(root):
    findings = [detached(at("train.py", line)) for line in (40, 2)]
    results = valid(sarif(Report(findings, unchecked=["rank 1", "rank 2"]), root))["results"]
    assert len({str(result["partialFingerprints"]) for result in results}) == 4
    assert results[1]["partialFingerprints"] == result_of(findings[1], root)["partialFingerprints"]


def test_an_accepted_finding_is_no_alert(root):
    finding = detached(at("train.py"))
    finding.severity, finding.reason = Severity.INTENDED, "a target network"
    run = valid(sarif(Report([finding]), root))
    assert run["results"] == [] and "a target network" in json.dumps(run["invocations"])


def test_inconclusive_does_not_look_clean(root):
    items = [f"a kernel at {root}/train.py:2: it draws at random", "everything: no memory"]
    assert summary(valid(sarif(Report(unchecked=items), root))) == [
        ("not-checked", "warning", "train.py", 2),
        ("not-checked", "warning", "pyproject.toml", 1),
    ]
    assert len(valid(sarif(Report(run=Run(finished=False)), root))["results"]) == 1


def test_names_stay_text(root):
    finding = detached(Location(HOSTILE, -1, HOSTILE, HOSTILE, (3, 900)), at("x" * 5000))
    finding.message, finding.parameters, finding.term = HOSTILE, [HOSTILE], HOSTILE
    text = sarif(Report([finding], unchecked=[HOSTILE]), root)
    assert text.isascii() and "markdown" not in text
    results = valid(text)["results"]
    assert results[0]["properties"]["parameters"] == [HOSTILE]
    for result in results:
        message = result["message"]["text"]
        assert r"\[x\](http://a.example) {{0}} <b>\\x1b\[2J\\n\\u202e\\udc80\\" in message
        assert message.replace("\n", "").isprintable()


@pytest.mark.parametrize("sample", ["accepted", "audit", "diff", "operator", "watch"])
def test_report(root, sample):
    file = ROOT / "tests" / "report" / f"v1-{sample}.json"
    CliRunner().invoke(app, ["report", str(file), "--sarif", "out.sarif"])
    report, run = Report.load(file), valid(Path("out.sarif").read_text())
    expected = [(f.rule, f.severity) for f in report.findings if f.severity != "intended"]
    expected += [("not-checked", "warning")] * len(report.unchecked)
    assert [row[:2] for row in summary(run)] == expected


def test_diff(root):
    for name, value in (("a.pt", 0.0), ("b.pt", 1.0)):
        torch.save({"weight": torch.full((2, 2), value, device="cpu")}, name)
    Path("pyproject.toml").touch()
    CliRunner().invoke(app, ["diff", "a.pt", "b.pt", "--sarif", "out.sarif"])
    run = valid(Path("out.sarif").read_text())
    assert summary(run) == [("not-checked", "warning", "pyproject.toml", 1)]
    refused = CliRunner().invoke(app, ["diff", "a.pt", "b.pt", "--sarif", "b.pt"])
    assert refused.exit_code == 2 and "refusing to write" in refused.output


DETACHED = ("detached", "error", "part/train.py", 3)
UNCHECKED = ("not-checked", "warning", "part/train.py", 1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("check train", [DETACHED, ("never-trained", "warning", "part/train.py", 1)]),
        pytest.param("run train.py", [DETACHED], marks=pytest.mark.slow),
        pytest.param("run train.py die", [UNCHECKED, UNCHECKED], marks=pytest.mark.slow),
    ],
)
def test_paths_begin_at_the_top_of_the_checkout(tmp_path, arguments, expected):
    part = tmp_path / "part"
    for folder in (tmp_path / ".git", part):
        folder.mkdir()
    (part / "pyproject.toml").touch()
    (part / "train.py").write_text(SCRIPT)
    name, *rest = arguments.split()
    result = command(name, "--sarif", "out.sarif", *rest, cwd=part)
    assert summary(valid((part / "out.sarif").read_text())) == expected
    assert ("add --json report.json, then run" in result.stderr) == (DETACHED in expected)
