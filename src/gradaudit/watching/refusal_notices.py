"""Tells the user of each step that a guard refuses, without flooding the terminal."""

import time
from collections.abc import Callable

from gradaudit.report.printable import printable
from gradaudit.report.report import Refusal
from gradaudit.report.standard_error import tell

_TOLD_ONE_BY_ONE = 5
_SECONDS_BETWEEN_NOTICES = 30.0  # after those


class RefusalNotices:
    """Writes to standard error, since many scripts filter out all warnings.

    A refusal that follows soon after a notice is counted, and told with a later one.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._notices = 0
        self._quiet_until = 0.0
        self._latest: Refusal | None = None  # of those that are yet to be told
        self._untold = 0

    def add(self, refusal: Refusal) -> None:
        """Count a refusal. Optimizers that share a step make one."""
        self._untold += self._latest is None or self._latest.step != refusal.step
        self._latest = refusal

    def tell_if_due(self) -> None:
        if self._latest is None:
            return
        if self._notices < _TOLD_ONE_BY_ONE or self._clock() >= self._quiet_until:
            self.tell_now()

    def tell_now(self) -> None:
        if (refusal := self._latest) is None:
            return
        text = f"the guard {refusal.outcome} step {refusal.step:,}"
        if refusal.rank is not None:
            text += f" for rank {refusal.rank}"
        if self._untold > 1:
            text += f", the last of {self._untold:,} refusals since its last notice"
        tell(f"gradaudit: {text}: {printable(refusal.reason)}\n")
        self._notices, self._latest, self._untold = self._notices + 1, None, 0
        if self._notices == _TOLD_ONE_BY_ONE:
            seconds = f"{_SECONDS_BETWEEN_NOTICES:g} seconds"
            tell(f"gradaudit: further refusals are summed up, at most once in {seconds}\n")
        self._quiet_until = self._clock() + _SECONDS_BETWEEN_NOTICES
