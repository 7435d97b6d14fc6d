"""The one way to say "could not look", which is never the same as "found nothing"."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from gradaudit.report.failures import describe_failure, logger, raise_if_from_signal_handler

_MOST_ITEMS = 100


class UncheckedKind(StrEnum):
    LIMIT = "limit"  # gradaudit cannot judge this code
    FAILURE = "failure"  # its own work failed, or ran out of memory
    NOT_AUDITED = "not-audited"  # an audit could have judged it, and none did
    UNFINISHED = "unfinished"  # the run had not ended
    NOTHING_APPLIED = "nothing-applied"  # a guard let no step through
    MISSING_RANKS = "missing-ranks"  # they died, or their reports came too late


@dataclass(frozen=True)
class UncheckedDetails:
    kind: UncheckedKind = UncheckedKind.LIMIT
    step: int | None = None  # the first on which it arose
    ranks: tuple[int, ...] = ()  # that it concerns


class UncheckedItem(str):
    """A sentence of the form "what: why". Code reads its fields, and never its words."""

    details: UncheckedDetails

    def __new__(
        cls,
        text: str,
        kind: UncheckedKind = UncheckedKind.LIMIT,
        step: int | None = None,
        ranks: tuple[int, ...] = (),
    ) -> "UncheckedItem":
        item = super().__new__(cls, text)
        item.details = UncheckedDetails(kind, step, ranks)
        return item

    @property
    def kind(self) -> UncheckedKind:
        return self.details.kind

    @property
    def step(self) -> int | None:
        return self.details.step

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.details.ranks

    def with_its_place(self, rank: int | None) -> "UncheckedItem":
        """Return the item with its step, and the rank if there is one, added to the sentence."""
        if self.step is None:
            return self
        where = "" if rank is None else f"rank {rank}, "
        text = f"{self} ({where}first at step {self.step})"
        return UncheckedItem(text, self.kind, self.step, () if rank is None else (rank,))


def as_item(text: str, **changes: Any) -> UncheckedItem:
    """Return an item with these details changed. A plain sentence is of the kind ``LIMIT``."""
    details = text.details if isinstance(text, UncheckedItem) else UncheckedDetails()
    return UncheckedItem(text, **vars(replace(details, **changes)))


class UncheckedError(Exception):
    """Gives up on one piece of work. The message, "what: why", becomes an unchecked item."""


def item_for_failure(what: str, error: Exception) -> UncheckedItem:
    """Describe an exception from our own work. One from a signal's handler is raised again."""
    if isinstance(error, UncheckedError):
        return UncheckedItem(str(error))
    raise_if_from_signal_handler(error)
    logger.debug("could not check %s", what, exc_info=error)
    return UncheckedItem(f"{what}: {describe_failure(error)}", UncheckedKind.FAILURE)


class Unchecked:
    """What a verdict does not cover. Any item makes it inconclusive."""

    def __init__(self) -> None:
        self.marks = 0  # repeats count too
        self._items: dict[str, UncheckedItem] = {}

    @property
    def items(self) -> Sequence[UncheckedItem]:
        return list(self._items.values())

    def mark(self, item: str, step: int | None = None) -> None:
        """Add an item. Repeats are merged, so the size stays flat."""
        self.marks += 1
        if item in self._items:
            return
        logger.debug("unchecked: %s", item)
        if len(self._items) >= _MOST_ITEMS:
            item = f"more than these {_MOST_ITEMS} items, which are not listed"
        new = as_item(item)
        self._items.setdefault(item, new if new.step is not None else as_item(new, step=step))

    def take(self) -> list[UncheckedItem]:
        """Return the items, and start again without any."""
        items, self._items = list(self.items), {}
        return items

    @contextmanager
    def guard(self, what: str, step: int | None = None) -> Iterator[None]:
        """Turn an exception in the block into an item, so that the work after it goes on."""
        try:
            yield
        except Exception as error:
            self.mark_failure(what, error, step)

    def mark_failure(self, what: str, error: Exception, step: int | None = None) -> None:
        self.mark(item_for_failure(what, error), step)
