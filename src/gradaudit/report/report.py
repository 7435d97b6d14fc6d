"""The result of every entry point."""

import os
import sys
from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum
from pathlib import Path
from typing import Literal

from gradaudit.report.finding import Finding, Location, Severity
from gradaudit.report.provenance import Provenance

Outcome = Literal["stopped", "skipped", "trimmed"]


class Verdict(StrEnum):
    CONSISTENT = "consistent"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"


@dataclass
class Coverage:
    """What the verdict speaks of. ``notes`` name limits that do not change the verdict."""

    scope: str = ""
    parameters: int = 0
    weights: int = 0
    notes: list[str] = field(default_factory=list)
    steps: int | None = None  # of a watched run
    checks: dict[str, int] = field(default_factory=dict)  # how many steps each one covered
    on_operator: bool = False  # then it counts the elements of inputs

    def __str__(self) -> str:
        tensors = f"{self.parameters:,} tensor{'' if self.parameters == 1 else 's'}"
        unit = "elements" if self.on_operator else "weights"
        return f"{self.scope}: {self.weights:,} {unit} in {tensors}"


@dataclass
class LedgerEntry:
    """One term of a watched loss. A share is the part of an update that the term accounts for."""

    term: str
    location: Location | None = None
    parameters: dict[str, float] = field(default_factory=dict)  # mean share of each that it moves
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)


@dataclass
class Movement:
    """How one tensor differs between two checkpoints. A row is a slice of its first dimension."""

    name: str
    shape: tuple[int, ...]
    status: Literal["moved", "same", "added", "removed", "reshaped"]
    change: float | None = None  # the norm of the difference
    relative: float | None = None  # over the norm of the tensor
    rows_moved: int = 0
    top_rows: list[tuple[int, float]] = field(default_factory=list)  # with the norm of each change
    profile: list[float] = field(default_factory=list)  # the same in bands of rows, from 0 to 1


@dataclass
class LayerDifference:
    """How far one tensor of a comparison is from the reference's, as a share of its size."""

    quantity: str  # "output" of a module, "loss", or "gradient" or "update" of a parameter
    name: str
    error: float | None  # None if only one side is finite
    limit: float  # the most that rounding explains
    differs: bool
    step: int | None = None


@dataclass
class Run:
    """What a watch was watching, and when. Times are ISO 8601, with their offset."""

    command: list[str] = field(default_factory=list)
    started: str = ""
    updated: str = ""
    finished: bool = False  # the watch saw the end; not so while it runs, or after a kill
    exception: str = ""  # the class of the exception that ended the run, if one did
    seconds: float = 0.0  # since the watch began
    own_seconds: float = 0.0  # gradaudit's part of them, without the work that it gave a device


@dataclass
class ReportOrigin:
    """Which script made a report, on which day, and from what. A watch has a ``Run`` instead."""

    script: str = ""
    date: str = ""
    inputs: dict[str, str] = field(default_factory=dict)  # each file, by its role

    @staticmethod
    def here(inputs: dict[str, str] | None = None) -> "ReportOrigin":
        # Reports get shared, so the script's folder and arguments stay out.
        script = Path(*map(str, sys.argv[:1]))
        name = script.parent.name if script.name == "__main__.py" else script.name
        return ReportOrigin(name, date.today().isoformat(), inputs or {})


@dataclass(frozen=True)
class Refusal:
    """A step that a guard held back or trimmed."""

    step: int
    outcome: Outcome
    reason: str
    rank: int | None = None  # on which the reason arose


@dataclass(frozen=True)
class Capture:
    """A step that was written to disk, for ``load_step``."""

    step: int
    path: str
    reason: str


@dataclass
class Timeline:
    """A run in a few hundred points. Each stands for the highest loss of a stretch of steps."""

    losses: list[tuple[int, float | None]] = field(default_factory=list)  # None if not finite
    audits: list[int] = field(default_factory=list)


@dataclass(repr=False)
class Report:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    ledger: list[LedgerEntry] = field(default_factory=list)
    movement: list[Movement] = field(default_factory=list)
    run: Run | None = None
    refused: list[Refusal] = field(default_factory=list)
    origin: ReportOrigin | None = field(default_factory=ReportOrigin.here, compare=False)
    differences: list[LayerDifference] = field(default_factory=list)
    timeline: Timeline | None = None
    captures: list[Capture] = field(default_factory=list)
    provenance: Provenance | None = None

    @property
    def verdict(self) -> Verdict:
        if any(finding.severity is Severity.ERROR for finding in self.findings):
            return Verdict.MISMATCH
        unfinished = self.run is not None and not self.run.finished
        return Verdict.INCONCLUSIVE if self.unchecked or unfinished else Verdict.CONSISTENT

    @property
    def is_kept_from_weights(self) -> bool:
        """Whether it has errors, and a guard has kept every one of them from the weights."""
        own = self.provenance
        is_guarded = own is not None and own.guard is not None and own.breach is None
        return is_guarded and self.verdict is Verdict.MISMATCH

    def to_json(self) -> str:
        """Return strict JSON with a format version."""
        from gradaudit.report.storage import encode

        return encode(self)

    @staticmethod
    def load(source: str | os.PathLike[str]) -> "Report":
        """Read a report from a file, or from the text that ``to_json`` returned."""
        from gradaudit.report.storage import load

        return load(source)

    def to_html(self) -> str:
        """Return a self-contained page that works offline."""
        from gradaudit.views.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from gradaudit.views.page import notebook_frame

        return notebook_frame(self)

    def __str__(self) -> str:
        from gradaudit.views.terminal import plain_text

        return plain_text(self)

    def __repr__(self) -> str:
        counts = f"{len(self.findings)} findings, {len(self.unchecked)} unchecked"
        return f"<Report {self.verdict}: {counts}>"


class InconsistentGradientError(AssertionError):
    """An audit did not find the gradient consistent. ``report`` has the details.

    The message is the whole report, or a ``summary`` where the report is shown anyway.
    """

    def __init__(self, report: Report, summary: str = "") -> None:
        super().__init__(report)
        self.report, self._summary = report, summary

    def __str__(self) -> str:
        return self._summary or str(self.report)
