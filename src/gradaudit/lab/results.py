"""What an experiment returns: claimed beside measured, and the audit of its loss."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from gradaudit.report.errors import UsageError
from gradaudit.report.printable import printable
from gradaudit.report.report import Report
from gradaudit.views.terminal import show

T = TypeVar("T")
_MARKS = {True: ("yes", "green"), False: ("NO", "bold red"), None: ("not run", "yellow")}


@dataclass
class Claim:
    what: str
    claimed: str
    measured: str
    holds: bool | None  # None if it could not be run here


@dataclass
class Result:
    name: str
    seed: int
    claims: list[Claim] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    table: list[list[str]] = field(default_factory=list)  # its first row is the heading
    notes: list[str] = field(default_factory=list)
    audit: Report = field(default_factory=Report)

    @property
    def passed(self) -> bool:
        return all(claim.holds is not False for claim in self.claims)

    def claim(self, what: str, claimed: object, measured: object, holds: bool | None) -> None:
        self.claims.append(Claim(what, str(claimed), str(measured), holds))

    def equal(self, what: str, claimed: object, measured: object) -> None:
        self.claim(what, claimed, measured, claimed == measured)

    def audited(self, report: Report) -> "Result":
        self.audit = report
        errors = {finding.rule for finding in report.findings if finding.severity == "error"}
        self.equal("the audit finds", "phantom-gradient", ", ".join(sorted(errors)) or "nothing")
        return self

    def to_dict(self) -> dict[str, Any]:
        return {
            "experiment": self.name,
            "seed": self.seed,
            "passed": self.passed,
            **self.figures,
            "claims": [asdict(claim) for claim in self.claims],
            "audit": json.loads(self.audit.to_json()),
        }

    def show(self, console: Console) -> None:
        console.print(Text(f"lab {self.name} (seed {self.seed})", "bold"))
        if self.table:
            console.print(_table(self.table[0], (map(Text, row) for row in self.table[1:])))
        rows = (
            [*(Text(printable(t)) for t in (c.what, c.claimed, c.measured)), Text(*_MARKS[c.holds])]
            for c in self.claims
        )
        console.print(_table(["", "claimed", "measured", "holds"], rows))
        for note in self.notes:
            console.print(Text(printable(note) + "\n"))
        console.print(Text("What the audit says of this loss:\n", "bold"))
        show(self.audit, console)
        console.print()


def _table(heading: Sequence[str], rows: Iterable[Iterable[Text]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for title in heading:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def progress(items: Sequence[T], what: str) -> Iterator[T]:
    """A bar on a terminal; elsewhere a line for each tenth."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        yield from track(items, what, console=console, transient=True)
        return
    for done, item in enumerate(items):
        if done % -(-len(items) // 10) == 0:
            console.print(f"{what}: {done:,} of {len(items):,}", markup=False)
        yield item


def extra(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(
            f'{purpose} needs {module.partition(".")[0]}; in the checkout, run pip install ".[lab]"'
        ) from None
