"""Which term moves which weights, and how much of each update it accounts for."""

import math
from collections import Counter
from collections.abc import Collection
from functools import reduce

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.terms import Term
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import finite
from gradaudit.report.report import LedgerEntry

_OTHER_TERMS = "(all other terms)"


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[str, LedgerEntry] = {}
        self._visits: Counter[str] = Counter()

    @property
    def entries(self) -> list[LedgerEntry]:
        return list(self._entries.values())

    def record(self, analysis: Analysis, adaptive: Collection[str], step: int) -> None:
        """``adaptive`` names the parameters whose optimizer ignores a gradient's scale."""
        if not analysis.terms:
            return
        terms, tape = self._within_capacity(analysis.terms), analysis.tape
        # The largest term is what the others leave over, which saves its backward pass.
        reached = {t: {v.name for op in t.ops for v in op.outputs if v.name} for t in terms}
        main = max(terms, key=lambda term: len(reached[term]))
        gradients = {
            term: dict(term.gradients(analysis.black_boxes)) for term in terms if term is not main
        }
        shares: dict[Term, dict[str, float]] = {term: {} for term in terms}
        sizes = {}
        for name, weight in tape.weights.items():
            if weight.observed_grad is None or not weight.observed_grad.numel():
                continue
            sizes[name] = weight.observed_grad.numel()
            parts = {term: own[name] for term, own in gradients.items() if name in own}
            if not parts:
                shares[main][name] = 1.0
                continue
            if name in reached[main]:
                others = reduce(Tensor.add, parts.values())
                rest = finite(weight.observed_grad - others)
                parts[main] = rest * (
                    rest.abs()
                    > thresholds.ROUNDINGS_OF_A_DIFFERENCE * eps(weight.dtype) * abs(others)
                )
            for term, share in zip(parts, _split([*parts.values()], name in adaptive), strict=True):
                shares[term].update({name: share} if share else {})
        for term in terms:
            overall = sum(s * sizes[n] for n, s in shares[term].items()) / (
                sum(sizes.values()) or 1
            )
            self._enter(term, step, shares[term], overall)

    def _within_capacity(self, terms: list[Term]) -> list[Term]:
        """The terms that have an entry or room for one, and then all others as one term."""
        room = max(thresholds.MOST_TERMS - len(self._entries), 0)
        without_entry = [term for term in terms if term.name not in self._entries][room:]
        if not without_entry:
            return terms
        others = Term(_OTHER_TERMS, None, terms[0].tape, terms[0].scale)
        for term in without_entry:
            others.parts.update(term.parts)
        return [*(term for term in terms if term not in without_entry), others]

    def _enter(self, term: Term, step: int, shares: dict[str, float], overall: float) -> None:
        location = next(iter(term.origin.locations()), None) if term.origin else None
        entry = self._entries.setdefault(term.name, LedgerEntry(term.name, location))
        self._visits[term.name] += 1
        for name in [*entry.parameters, *(n for n in shares if n not in entry.parameters)]:
            mean = entry.parameters.get(name, 0.0)
            entry.parameters[name] = mean + (shares.get(name, 0.0) - mean) / self._visits[term.name]
        value = term.value / (term.scale or 1.0)
        if math.isfinite(value) and entry.steps[-1:] != [step]:
            if len(entry.steps) >= thresholds.MOST_LEDGER_POINTS:
                entry.steps, entry.values, entry.shares = (
                    entry.steps[::2],
                    entry.values[::2],
                    entry.shares[::2],
                )
            entry.steps.append(step)
            entry.values.append(value)
            entry.shares.append(overall)


def _split(parts: list[Tensor], adaptive: bool) -> list[float]:
    """Under Adam each weight that moves counts alike; under SGD, by the size of its gradient."""
    sizes = [finite(part).abs() for part in parts]
    if adaptive:
        total = sum(sizes[1:], sizes[0])
        sizes = [size / total.where(total > 0, 1) for size in sizes]
    sums = [float(size.sum()) for size in sizes]
    return [part / sum(sums) if part else 0.0 for part in sums]
