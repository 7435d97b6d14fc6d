"""A report as SARIF 2.1.0, within the part of it that GitHub's code scanning reads."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradaudit.report.finding import Finding, Location, Severity
from gradaudit.report.home_folder import with_tilde
from gradaudit.report.printable import printable
from gradaudit.report.project_files import file_in_project, own_file
from gradaudit.report.report import Report, Verdict
from gradaudit.report.rules import RULES, RuleText
from gradaudit.views import wording

Json = dict[str, Any]

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_ROOT = "%SRCROOT%"
_FINGERPRINT = "primaryLocationLineHash"  # the only one that code scanning reads
_MOST_PARAMETERS_SHOWN = 5
_NOT_CHECKED = "not-checked"
_RULES = RULES | {
    _NOT_CHECKED: RuleText(
        "Something could not be checked, so the absence of other alerts says nothing about it.",
        ("The alert says what could not be checked, and why.",),
        ("Remove that obstacle, and run gradaudit again.",),
    )
}


def sarif(report: Report, root: Path, subjects: Iterable[str | Path] = ()) -> str:
    """Paths begin at ``root``.

    Code scanning refuses a result without a place. One that has no line in the project goes to
    the top of the first file of the project among ``subjects``: what the command was run on.
    """
    own_files = filter(None, (own_file(subject, root) for subject in subjects))
    top = _place(next(own_files, Path("pyproject.toml")))
    # Code scanning ignores suppressions, and would open an alert for an accepted finding.
    accepted = [f for f in report.findings if f.severity is Severity.INTENDED]
    results = [_finding(f, root, top) for f in report.findings if f.severity != Severity.INTENDED]
    unchecked = [_without_root(item, root) for item in report.unchecked]
    if report.verdict is Verdict.INCONCLUSIVE and not unchecked:
        unchecked = ["the rest of the run: it had not finished"]
    results += [_unchecked(item, root, top) for item in unchecked]
    _number_twins(results)
    notices = [("warning", f"not checked: {item}") for item in unchecked]
    notices += [("note", f"accepted: {_accepted(finding)}") for finding in accepted]
    notices += [("note", note) for note in report.coverage.notes]
    rules = dict.fromkeys([*_RULES, *(result["ruleId"] for result in results)])
    driver = {"name": "gradaudit", "version": version("gradaudit"), "rules": [*map(_rule, rules)]}
    invocation = {
        "executionSuccessful": True,  # otherwise code scanning drops all results
        "toolExecutionNotifications": [
            {"level": level, "message": _message(_without_root(text, root))}
            for level, text in notices
        ],
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "originalUriBaseIds": {_ROOT: {"description": {"text": "The top of the project."}}},
        "columnKind": "unicodeCodePoints",
        "results": results,
        "properties": {"verdict": report.verdict, "coverage": str(report.coverage)},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _finding(finding: Finding, root: Path, top: Json) -> Json:
    lines = [line for line in (finding.location, *finding.callers) if line is not None]
    files = {line: file_in_project(line, root) for line in lines}
    places = [_place(file, line) for line, file in files.items() if file is not None]
    paragraphs = [f"{finding.message}."]
    if (cause := finding.location) is not None:
        if files[cause] is None:
            paragraphs.append(f"at {wording.place(cause)}: {cause.source.strip()}")
        paragraphs += [f"cause: {finding.label}"] if finding.label else []
    name = ""
    for key, text in wording.facts(finding, _MOST_PARAMETERS_SHOWN):
        name = key or name
        paragraphs.append(f"{name}: {text}")
    # Line numbers and measured sizes change from one commit to the next.
    identity = [f"{line.function} {line.source.strip()}" for line in lines] or finding.parameters
    result = _result(finding.rule, finding.severity, next(iter(places), top), identity)
    result["message"] = _message(*(_without_root(text, root) for text in paragraphs))
    if callers := places[1:]:
        result["relatedLocations"] = [
            {"id": number, "message": {"text": "called from here"}} | place
            for number, place in enumerate(callers, 1)
        ]
    result["properties"] = {"parameters": finding.parameters}
    return result


def _unchecked(item: str, root: Path, top: Json) -> Json:
    place = top
    for name, line in re.findall(r" at (.+?\.py):(\d{1,9})", item):
        if (file := own_file(root / name, root)) is not None:
            place = _place(file, Location(name, int(line)))
            break
    result = _result(_NOT_CHECKED, Severity.WARNING, place, [re.sub(r"\d", "", item)])
    return result | {"message": _message(f"not checked: {item}")}


def _accepted(finding: Finding) -> str:
    where = "" if finding.location is None else f" at {wording.place(finding.location)}"
    return f"{finding.rule}{where}: {finding.reason}"


def _result(rule: str, level: Severity, place: Json, identity: list[str]) -> Json:
    file = place["physicalLocation"]["artifactLocation"]["uri"]
    text = json.dumps([rule, file, *map(with_tilde, identity)])
    return {
        "ruleId": rule,
        "level": level,
        "locations": [place],
        "partialFingerprints": {_FINGERPRINT: hashlib.sha256(text.encode()).hexdigest()},
    }


def _number_twins(results: list[Json]) -> None:
    """End each fingerprint with a count, so that two lines with one text are two alerts."""
    seen: Counter[str] = Counter()
    for result in sorted(results, key=_line_of):
        fingerprints = result["partialFingerprints"]
        seen[fingerprint := fingerprints[_FINGERPRINT]] += 1
        fingerprints[_FINGERPRINT] = f"{fingerprint}:{seen[fingerprint]}"


def _line_of(result: Json) -> int:
    return int(result["locations"][0]["physicalLocation"]["region"]["startLine"])


def _place(file: Path, location: Location | None = None) -> Json:
    region = {"startLine": 1, "endLine": 1, "startColumn": 1}
    if location is not None:
        before, marked, _ = wording.excerpt(location)
        start = len(location.source) - len(location.source.lstrip()) + len(before) + 1
        region["startLine"] = region["endLine"] = max(location.line, 1)
        if marked:
            region |= {"startColumn": start, "endColumn": start + len(marked)}
    artifact = {"uri": quote(os.fsencode(file.as_posix())), "uriBaseId": _ROOT}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}


def _rule(name: str) -> Json:
    rule = _RULES.get(name, RuleText("A rule of another release of gradaudit.", (), ()))
    sections = [rule.meaning]
    for heading, items in (("Causes", rule.causes), ("Fixes", rule.fixes)):
        sections += ["\n- ".join([f"{heading}:", *items])] if items else []
    return {
        "id": name,
        "shortDescription": _message(rule.meaning),
        "fullDescription": _message(rule.meaning),
        "help": _message(*"\n\n".join(sections).split("\n")),
    }


def _without_root(text: str, root: Path) -> str:
    return text if root == root.parent else text.replace(f"{root}{os.sep}", "")


def _message(*paragraphs: str) -> Json:
    """Even in plain text, SARIF reads ``{0}`` as a placeholder and ``[a](b)`` as a link."""
    text = "\n".join(map(printable, paragraphs))
    if "](" in text:
        text = re.sub(r"[\[\]\\]", r"\\\g<0>", text)
    return {"text": text.replace("{", "{{").replace("}", "}}")}
