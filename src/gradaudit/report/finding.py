"""One thing that an audit found, and where."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

_MOST_NAMED = 3

Box = tuple[tuple[int, int], ...]
"""One half-open ``(start, stop)`` per dimension."""


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INTENDED = "intended"


@dataclass(frozen=True)
class Location:
    """A line of source. Its text is kept so that a saved report can show it anywhere.

    ``module`` and ``qualname``, the function with its class, are what an accept entry calls it.
    """

    file: str
    line: int
    function: str = ""
    source: str = ""
    columns: tuple[int, int] | None = None
    # The same line has other module names in other processes, and none in older reports.
    module: str = field(default="", compare=False)
    qualname: str = field(default="", compare=False)
    cell: str = field(default="", compare=False)  # a notebook's name for the file, as "In[3]"

    def __str__(self) -> str:
        return f"{self.cell or self.file}:{self.line}"


@dataclass(frozen=True)
class HeatMap:
    """A coarse picture of a tensor: each cell is the largest magnitude in it, from 0 to 1."""

    shape: tuple[int, ...]
    cells: list[list[float]]


@dataclass
class Finding:
    """One cause, with the weights that it reaches.

    ``error`` is the size of the discrepancy and ``noise`` the rounding noise that it was held
    against, in the same unit; ``evidence`` says which unit that is. ``relative_error`` is the
    discrepancy as a share of the true gradient.

    A finding ``on_operator`` names inputs, not weights. Of several ``outputs`` it names those that
    show the fault alone, and its ``condition`` says what the fault needs, such as a frozen input.
    """

    rule: str
    severity: Severity
    message: str
    parameters: list[str] = field(default_factory=list)
    regions: dict[str, list[Box]] = field(default_factory=dict)
    term: str | None = None
    location: Location | None = None
    step: int | None = None
    rank: int | None = None
    error: float | None = None
    noise: float | None = None
    evidence: str = ""
    label: str = ""
    advice: str = ""
    reason: str | None = None
    count: int = 1
    last_step: int | None = None
    callers: list[Location] = field(default_factory=list)
    heat: dict[str, HeatMap] = field(default_factory=dict)
    relative_error: float | None = None
    on_operator: bool = False
    outputs: list[str] = field(default_factory=list)
    condition: str = ""
    term_is_zero: bool = False  # its term was exactly 0.0 whenever it was found

    def __str__(self) -> str:
        """The diagnostic, as a printed report shows it."""
        from gradaudit.views.terminal import render_finding

        return render_finding(self).plain


def percent(share: float) -> str:
    """Two digits are enough to tell a rounding slip from a missing term."""
    return f"{float(f'{100 * share:.2g}'):,.12g}%"


def some_of(names: Iterable[str]) -> str:
    """Return the first few of these for a sentence, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMED
    return ", ".join(distinct[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
