"""Life patterns, from the two common file formats."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import open_text

LARGEST_SIDE = 1024
_HEADER = re.compile(r"x\s*=\s*\d+\s*,?\s*y\s*=\s*\d+\s*,?\s*(?:rule\s*=\s*(.*))?", re.IGNORECASE)
_CONWAY = {"", "b3/s23", "b3s23", "s23/b3", "23/3", "life", "conway"}


@dataclass(frozen=True)
class Pattern:
    name: str
    cells: frozenset[tuple[int, int]]

    @property
    def shape(self) -> tuple[int, int]:
        return max(r for r, _ in self.cells) + 1, max(c for _, c in self.cells) + 1

    def on_board(self, side: int) -> Tensor:
        height, width = self.shape
        if max(height, width) > side:
            raise UsageError(
                f"{self.name} is {height} by {width} cells; --size {side} is too small"
            )
        board = torch.zeros(side, side)
        rows, columns = torch.tensor(sorted(self.cells)).T
        board[rows + (side - height) // 2, columns + (side - width) // 2] = 1
        return board


def live_cells(board: Tensor) -> frozenset[tuple[int, int]]:
    return frozenset((row, column) for row, column in (board > 0.5).nonzero().tolist())


def read_pattern(path: Path) -> Pattern:
    # Only comments hold anything but ASCII, so their encoding does not matter.
    with open_text(path, errors="replace") as file:
        return parse_pattern(path.name, file.read())


def parse_pattern(name: str, text: str) -> Pattern:
    """The format is told from the content, since files get renamed."""
    stripped = (line.strip("\x1a\ufeff").rstrip() for line in text.splitlines())
    lines = [(n, line) for n, line in enumerate(stripped, start=1)]
    for number, line in lines:
        if line.lower().startswith("#life"):
            raise UsageError(f"{name} is in the {line[1:]} format; save it as .rle or .cells")
        if line.startswith("#r "):
            _require_conway(line[3:], f"{name}, line {number}")
    body = [(n, line) for n, line in lines if not line.lstrip().startswith("#")]
    drawn = [(n, line) for n, line in body if not line.lstrip().startswith("!")]
    encoded = any(
        _HEADER.match(line.strip()) or re.search(r"\$|[bo\d]!", line) for _, line in drawn
    )
    cells = _run_length(name, body) if encoded else _plain_text(name, drawn)
    if not cells:
        raise UsageError(f"{name} has no live cell")
    top, left = min(r for r, _ in cells), min(c for _, c in cells)
    return Pattern(name, frozenset((r - top, c - left) for r, c in cells))


def _plain_text(name: str, lines: list[tuple[int, str]]) -> set[tuple[int, int]]:
    cells: set[tuple[int, int]] = set()
    for row, (number, line) in enumerate(lines):
        if unknown := re.search(r"[^.Oo*Xx ]", line):
            raise UsageError(f"{name}, line {number}: {unknown[0]!r} is not a cell; use . and O")
        if " " in line.lstrip() and "." in line:
            raise UsageError(f"{name}, line {number}: spaces among the dots are ambiguous")
        _require_fits(row, len(line), name)
        cells.update((row, column) for column, mark in enumerate(line) if mark not in ". ")
    return cells


def _run_length(name: str, lines: list[tuple[int, str]]) -> set[tuple[int, int]]:
    cells: set[tuple[int, int]] = set()
    row = column = 0
    digits = ""
    for number, line in lines:
        if header := _HEADER.fullmatch(line.strip()):
            _require_conway(header[1] or "", f"{name}, line {number}")
            continue
        for mark in "".join(line.split()):
            if mark in "0123456789":
                digits += mark
                continue
            run, digits = int(digits[:9] or 1), ""
            if mark == "!":
                return cells
            if mark not in "$bB.oOA":
                raise UsageError(f"{name}, line {number}: {mark!r} is not b, o, $ or a count")
            row, column = (row + run, 0) if mark == "$" else (row, column + run)
            _require_fits(row, column, name)
            if mark in "oOA":
                cells.update((row, c) for c in range(column - run, column))
    raise UsageError(f"{name} does not end with '!', so it may be cut short")


def _require_conway(rule: str, where: str) -> None:
    if "".join(rule.lower().partition(":")[0].split()) not in _CONWAY:
        raise UsageError(f"{where}: the rule is {rule.strip()}, and the lab runs only B3/S23")


def _require_fits(row: int, column: int, name: str) -> None:
    if max(row, column) > LARGEST_SIDE:
        raise UsageError(f"{name} is larger than {LARGEST_SIDE} cells a side")


_PULSAR_HALF = "2b3o3b3o2$o4bobo4bo$o4bobo4bo$o4bobo4bo$2b3o3b3o"
PULSAR = parse_pattern(
    "pulsar", _PULSAR_HALF + "2$2b3o3b3o$o4bobo4bo$o4bobo4bo$o4bobo4bo2$2b3o3b3o!"
)
PENTADECATHLON = parse_pattern("pentadecathlon", "2bo4bo$2ob4ob2o$2bo4bo!")
GLIDER = parse_pattern("glider", "bo$2bo$3o!")
