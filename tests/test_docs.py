"""Runs the examples of the README and the manual, each page in a folder of its own.

A block with a title is saved under that name. Other ``python`` blocks run as one program, whose
output must hold the ``text`` blocks. In ``console`` blocks, each command must print what follows.
"""

import re
import shlex
import subprocess
import sys

import pytest

from gradaudit.report.rules import RULES
from tests.support import ROOT, blocks

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PAGES += [ROOT / "benchmarks" / "README.md"]
# Their examples start many processes, or import a trainer.
SLOW_PAGES = ("ci", "compare", "diff", "lab", "launchers", "pytest", "trainers", "verify", "watch")
RUNNABLE = [p for p in PAGES if any(b.language in ("python", "console") for b in blocks(p))]


def assert_shows(output, shown):
    def loosely(text):  # measured sizes differ a little between machines
        return re.sub(r"\d(\.\d+)?e[+-]\d+", "#", " ".join(text.split()))

    for line in shown.splitlines():
        assert line.strip() == "..." or loosely(line) in loosely(output), output


def run_session(text, folder):
    for typed, shown in re.findall(
        r"^\$ ((?:gradaudit|pytest) .*)\n((?:(?!\$ ).*\n)*)", text, re.M
    ):
        line = [sys.executable, "-m", *shlex.split(typed)]
        result = subprocess.run(line, cwd=folder, capture_output=True, text=True)
        assert result.returncode != 2, result.stderr
        assert_shows(result.stdout + result.stderr, shown)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES))
        for page in RUNNABLE
    ],
)
def test_examples(page, tmp_path):
    found = blocks(page)
    for block in found:
        if block.title:
            (tmp_path / block.title).write_text(block.text)
    program = [block.text for block in found if block.language == "python" and not block.title]
    (tmp_path / "example.py").write_text("\n".join(program))
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    for block in found:
        if block.language == "text":
            assert_shows(result.stdout, block.text)
        elif block.language == "console":
            run_session(block.text, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_rule_is_in_the_manual():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs" / "rules.md").read_text(), re.M)
    assert set(RULES) <= set(listed)
