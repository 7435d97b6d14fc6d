"""Assertions and helpers that many tests share."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def culprits(report):
    return {name for finding in errors(report) for name in finding.parameters}


def only_error(report, rule):
    assert [finding.rule for finding in errors(report)] == [rule], str(report)
    return errors(report)[0]


def assert_clean(report):
    assert report.verdict == "consistent", str(report)


def is_marked(finding):
    """Whether the finding points at a line that the test marked as the cause."""
    return finding.location is not None and finding.location.source.endswith("# cause")


def named_mask(finding, name, shape):
    mask = torch.zeros(shape, dtype=torch.bool)
    for box in finding.regions[name]:
        mask[tuple(slice(*span) for span in box)] = True
    return mask


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks(page):
    """The fenced code blocks of a Markdown page."""
    fence = r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```'
    return [Block(*found) for found in re.findall(fence, page.read_text(), re.M | re.S)]


def command(*arguments, cwd=ROOT, **options):
    line = [sys.executable, "-m", "gradaudit", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=900, **options)
