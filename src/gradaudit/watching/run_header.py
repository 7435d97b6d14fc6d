"""What a report says of its run: the command, the times, and whether it has finished."""

import os
from collections.abc import Sequence
from datetime import datetime

from gradaudit.report.command_line import without_values
from gradaudit.report.report import Coverage, Run
from gradaudit.report.unchecked import UncheckedItem, UncheckedKind

NOTHING_AUDITED = UncheckedItem("everything: no step was audited", UncheckedKind.NOT_AUDITED)
UNFINISHED = UncheckedItem(
    "the rest of the run: it had not finished when this report was made", UncheckedKind.UNFINISHED
)
NO_STEP_APPLIED = UncheckedItem(
    "the training: the guard applied none of its steps", UncheckedKind.NOTHING_APPLIED
)


def new_run(command: Sequence[str]) -> Run:
    # A name that is not valid in the system's encoding could not be written as JSON.
    shown = [word.encode(errors="backslashreplace").decode() for word in without_values(command)]
    return Run(shown, started=now())


def scope_of(coverage: Coverage) -> str:
    audited = coverage.checks.get("audit", 0)
    return f"{audited:,} audited of {max(coverage.steps or 0, audited):,} steps"


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def launched_rank() -> int | None:
    """Return the rank that torchrun gave this process, which is known before its group is."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and "TORCHELASTIC_RUN_ID" in os.environ else None
