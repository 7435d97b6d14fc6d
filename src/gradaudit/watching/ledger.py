"""Each term's value over the audited steps, and how much of each update it accounts for.

A step's values add up to its loss: to what its backward calls were given, less a scaler's factor.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from gradaudit.live.term_values import CONSTANTS, OTHER_TERMS, TermValue
from gradaudit.numerics import thresholds
from gradaudit.report.report import LedgerEntry
from gradaudit.watching.events import Backward, GradientFates

_MOST_LEDGER_POINTS = 200  # for each term; the series is thinned beyond that


class Ledger:
    def __init__(self, fates: GradientFates) -> None:
        self._fates = fates
        self._entries: dict[str, LedgerEntry] = {}
        self._visits: Counter[str] = Counter()
        # The last step's. One that is cleared unused, as SAM's first, drops out of its loss.
        self._backwards: dict[Backward, dict[str, float]] = {}
        self._shares: dict[str, float] = {}

    @property
    def entries(self) -> list[LedgerEntry]:
        self._sum_up_step()
        return list(self._entries.values())

    def add(self, backward: Backward) -> None:
        """Enter its terms. A micro-batch that was not audited counts only if its step was."""
        if not any(other.step == backward.step for other in self._backwards):
            if not backward.audit.is_complete:
                return
            self._sum_up_step()
            self._backwards, self._shares = {}, {}
        terms = self._within_capacity(backward.audit.terms)
        self._backwards[backward] = {term.name: term.value for term in terms}
        for term in terms:
            location = next(iter(term.origin.locations()), None) if term.origin else None
            self._entries.setdefault(term.name, LedgerEntry(term.name, location))
            if term.shares is not None:
                self._enter_shares(term)

    def _within_capacity(self, terms: tuple[TermValue, ...]) -> list[TermValue]:
        """Return the terms that have an entry or room for one, and then all others as one term."""
        room = max(thresholds.MOST_TERMS - len(self._entries), 0)
        known = (*self._entries, OTHER_TERMS, CONSTANTS)
        without_room = [term.name for term in terms if term.name not in known][room:]
        others = [term for term in terms if term.name in (OTHER_TERMS, *without_room)]
        if not without_room:
            return list(terms)
        shares: Counter[str] = Counter()
        for term in others:
            shares.update(term.shares or {})
        joined = TermValue(OTHER_TERMS, None, sum(term.value for term in others))
        if others[0].shares is not None:
            joined = replace(joined, shares=shares, share=sum(term.share for term in others))
        return [*(term for term in terms if term not in others), joined]

    def _enter_shares(self, term: TermValue) -> None:
        entry, shares = self._entries[term.name], term.shares or {}
        self._visits[term.name] += 1
        self._shares.setdefault(term.name, term.share)
        for name in [*entry.parameters, *(n for n in shares if n not in entry.parameters)]:
            mean = entry.parameters.get(name, 0.0)
            entry.parameters[name] = mean + (shares.get(name, 0.0) - mean) / self._visits[term.name]

    def _sum_up_step(self) -> None:
        """Write the last step's point of each series, or write it again as the step goes on."""
        totals: dict[str, float] = {}
        any_is_used = not all(map(self._fates.was_discarded, self._backwards))
        for backward, values in self._backwards.items():
            counts = not (any_is_used and self._fates.was_discarded(backward))
            for name, value in values.items():
                totals[name] = totals.get(name, 0.0) + (value if counts else 0.0)
        for name, total in totals.items():
            entry, step = self._entries[name], next(iter(self._backwards)).step
            series: list[list[Any]] = [entry.steps, entry.values, entry.shares]
            if entry.steps[-1:] == [step]:
                for points in series:
                    points.pop()
            if not math.isfinite(total):
                continue
            new = step, total, self._shares.get(name, 0.0)
            for points, point in zip(series, new, strict=True):
                if len(points) >= _MOST_LEDGER_POINTS:
                    del points[1::2]
                points.append(point)
