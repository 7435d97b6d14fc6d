"""Which term moves which weights, and how much of each update it accounts for.

A step's values add up to its loss: to what its backward calls were given, less a scaler's factor.
"""

import math
from collections import Counter
from collections.abc import Collection
from functools import reduce
from typing import Any

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.terms import Term
from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import read_numbers
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import finite
from gradaudit.report.report import LedgerEntry
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.watching.events import Backward

_OTHER_TERMS, _CONSTANTS = "(all other terms)", "(constants)"


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[str, LedgerEntry] = {}
        self._visits: Counter[str] = Counter()
        # The last step's. One that is cleared unused, as SAM's first, drops out of its loss.
        self._backwards: dict[Backward, dict[str, float]] = {}
        self._shares: dict[str, float] = {}

    @property
    def entries(self) -> list[LedgerEntry]:
        self._sum_up_step()
        return list(self._entries.values())

    def add_values(self, backward: Backward, terms: list[Term]) -> None:
        """Count a micro-batch toward its step's loss, if that step is in the ledger."""
        if terms and any(other.step == backward.step for other in self._backwards):
            self._keep_values(backward, self._within_capacity(terms))

    def record(self, backward: Backward, analysis: Analysis, adaptive: Collection[str]) -> None:
        """``adaptive`` names the parameters whose optimizer ignores a gradient's scale."""
        if not analysis.terms:
            return
        terms, tape = self._within_capacity(analysis.terms), analysis.tape
        if any(other.step != backward.step for other in self._backwards):
            self._sum_up_step()
            self._backwards, self._shares = {}, {}
        self._keep_values(backward, terms)
        # The largest term is what the others leave over, which saves its backward pass.
        reached = {t: {v.name for op in t.ops for v in op.outputs if v.name} for t in terms}
        main = max(terms, key=lambda term: len(reached[term]))
        keep = tape.store.budget.keep
        gradients = {
            term: LoadedOnUse({name: keep(g) for name, g in term.gradients(analysis.black_boxes)})
            for term in terms
            if term is not main
        }
        shares: dict[Term, dict[str, float]] = {term: {} for term in terms}
        sizes = {}
        amounts: dict[str, dict[Term, Tensor]] = {}
        for name, weight in tape.weights.items():
            if weight.stored_grad is None or not weight.shape.numel():
                continue
            sizes[name] = weight.shape.numel()
            parts = {term: own[name] for term, own in gradients.items() if name in own}
            if not parts:
                shares[main][name] = 1.0
                continue
            if name in reached[main]:
                others = reduce(Tensor.add, parts.values())
                rest = finite(weight.stored_grad.load() - others)
                parts[main] = rest * (
                    rest.abs()
                    > thresholds.ROUNDINGS_OF_A_DIFFERENCE * eps(weight.dtype) * abs(others)
                )
            summed = _amounts([*parts.values()], name in adaptive)
            amounts[name] = dict(zip(parts, summed, strict=True))
        numbers = iter(read_numbers(each for own in amounts.values() for each in own.values()))
        for name, own in amounts.items():
            by_term = {term: next(numbers) for term in own}
            for term, amount in by_term.items():
                if amount and (share := amount / sum(by_term.values())):
                    shares[term][name] = share
        for term in terms:
            overall = sum(s * sizes[n] for n, s in shares[term].items()) / (
                sum(sizes.values()) or 1
            )
            self._enter_shares(term, shares[term], overall)

    def _within_capacity(self, terms: list[Term]) -> list[Term]:
        """The terms that have an entry or room for one, and then all others as one term."""
        room = max(thresholds.MOST_TERMS - len(self._entries), 0)
        without_entry = [term for term in terms if term.name not in self._entries][room:]
        if not without_entry:
            return terms
        others = Term(_OTHER_TERMS, None, terms[0].tape)
        for term in without_entry:
            others.parts.update(term.parts)
        return [*(term for term in terms if term not in without_entry), others]

    def _keep_values(self, backward: Backward, terms: list[Term]) -> None:
        tape, values = terms[0].tape, {term.name: term.value for term in terms}
        for term in terms:
            location = next(iter(term.origin.locations()), None) if term.origin else None
            self._entries.setdefault(term.name, LedgerEntry(term.name, location))
        rest, rounding = tape.total - sum(values.values()), eps(next(iter(tape.seeds)).dtype)
        if abs(rest) > thresholds.ROUNDINGS_OF_A_KERNEL * rounding * sum(map(abs, values.values())):
            self._entries.setdefault(_CONSTANTS, LedgerEntry(_CONSTANTS))
            values[_CONSTANTS] = rest
        scale = 1.0 if backward.scale is None else float(backward.scale) or 1.0
        self._backwards[backward] = {name: value / scale for name, value in values.items()}

    def _enter_shares(self, term: Term, shares: dict[str, float], overall: float) -> None:
        entry = self._entries[term.name]
        self._visits[term.name] += 1
        self._shares.setdefault(term.name, overall)
        for name in [*entry.parameters, *(n for n in shares if n not in entry.parameters)]:
            mean = entry.parameters.get(name, 0.0)
            entry.parameters[name] = mean + (shares.get(name, 0.0) - mean) / self._visits[term.name]

    def _sum_up_step(self) -> None:
        """Write the last step's point of each series, or write it again as the step goes on."""
        totals: dict[str, float] = {}
        any_is_used = not all(backward.discarded for backward in self._backwards)
        for backward, values in self._backwards.items():
            counts = not (backward.discarded and any_is_used)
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
            for points, point in zip(
                series, (step, total, self._shares.get(name, 0.0)), strict=True
            ):
                if len(points) >= thresholds.MOST_LEDGER_POINTS:
                    del points[1::2]
                points.append(point)


def _amounts(parts: list[Tensor], adaptive: bool) -> list[Tensor]:
    """Under Adam each weight that moves counts alike; under SGD, by the size of its gradient."""
    sizes = [finite(part).abs() for part in parts]
    if adaptive:
        total = sum(sizes[1:], sizes[0])
        sizes = [size / total.where(total > 0, 1) for size in sizes]
    return [size.sum() for size in sizes]
