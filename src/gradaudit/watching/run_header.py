"""What a report says of its run: the command, the times, and whether it has finished."""

import os
import re
from collections.abc import Sequence
from datetime import datetime

from gradaudit.report.report import Coverage, Run

NOTHING_AUDITED = "everything: no step was audited"
UNFINISHED = "the rest of the run: it had not finished when this report was made"
# Reports get shared, so what follows an option such as --hub_token or --api-key stays out of them.
_SECRET_OPTION = re.compile(r"(^|[-_.])(token|key|secret|password)$", re.IGNORECASE)
_HIDDEN = "***"


def new_run(command: Sequence[str]) -> Run:
    shown, hides_next = [], False
    for argument in command:
        name, equals, _ = argument.partition("=")
        is_secret = bool(_SECRET_OPTION.search(name))
        if hides_next:
            argument = _HIDDEN
        elif is_secret and equals:
            argument = f"{name}={_HIDDEN}"
        hides_next = is_secret and not equals and name.startswith("-")
        # A name that is not valid in the system's encoding could not be written as JSON.
        shown.append(argument.encode(errors="backslashreplace").decode())
    return Run(shown, started=now())


def scope_of(coverage: Coverage) -> str:
    audited = coverage.checks.get("audit", 0)
    return f"{audited:,} audited of {max(coverage.steps or 0, audited):,} steps"


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def launched_rank() -> int | None:
    """The rank that torchrun gave this process, which is known before its process group is."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and "TORCHELASTIC_RUN_ID" in os.environ else None
