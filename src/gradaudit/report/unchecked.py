"""The one way to say "could not look", which is never the same as "found nothing"."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradaudit.report.failures import describe_failure, logger, raise_if_from_signal_handler

_MOST_ITEMS = 100
_OVERFLOW = f"more than these {_MOST_ITEMS} items, which are not listed"


class UncheckedError(Exception):
    """Gives up on one piece of work. The message, "what: why", becomes an unchecked item."""


class Unchecked:
    """What a verdict does not cover. Any item makes it inconclusive."""

    def __init__(self) -> None:
        self.first_steps: dict[str, int | None] = {}  # each item, with its step in a watch
        self.marks, self.latest = 0, ""  # repeats count too

    @property
    def items(self) -> list[str]:
        return list(self.first_steps)

    def mark(self, item: str, step: int | None = None) -> None:
        """Add an item of the form "what: why". Repeats are merged, so the size stays flat."""
        self.marks, self.latest = self.marks + 1, item
        if item in self.first_steps:
            return
        logger.debug("unchecked: %s", item)
        has_room = len(self.first_steps) < _MOST_ITEMS
        self.first_steps.setdefault(item if has_room else _OVERFLOW, step)

    @contextmanager
    def guard(self, what: str, step: int | None = None) -> Iterator[None]:
        """Turn an exception in the block into an item, so that the work after it goes on."""
        try:
            yield
        except Exception as error:
            self.mark_failure(what, error, step)

    def mark_failure(self, what: str, error: Exception, step: int | None = None) -> None:
        if isinstance(error, UncheckedError):
            self.mark(str(error), step)
        else:
            raise_if_from_signal_handler(error)
            logger.debug("could not check %s", what, exc_info=error)
            self.mark(f"{what}: {describe_failure(error)}", step)
