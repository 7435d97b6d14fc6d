"""Tells the errors that a guard has kept from the weights from those that may have reached them."""

from collections.abc import Iterable

from gradaudit.report.finding import Finding
from gradaudit.report.provenance import Breach

# These show only once weights have moved, so holding a later step back does not undo them.
_SEEN_AFTERWARDS = ("weights-changed", "discarded-batch")


class Breaches:
    """Every error counts as one, unless it is withdrawn within its own step."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int], Finding] = {}  # by step and identity

    @property
    def first(self) -> Breach | None:
        if not self._open:
            return None
        (step, _), error = min(self._open.items(), key=lambda entry: entry[0][0])
        return Breach(step, f"{error.rule}: {error.message}")

    def found(self, error: Finding, step: int) -> None:
        is_settled = any(earlier < step - 1 for earlier, _ in self._open)
        if not is_settled:  # or a watch would collect one for each step
            self._open[step, id(error)] = error

    def kept_out(self, errors: Iterable[Finding], step: int) -> None:
        """Withdraw the errors of a gradient that no update has used. One in a buffer stays."""
        kept = {id(e) for e in errors if e.parameters and e.rule not in _SEEN_AFTERWARDS}
        self._open = {
            (its_step, key): error
            for (its_step, key), error in self._open.items()
            if its_step < step or key not in kept
        }
