"""What a tape shows of each term of its loss: its value, its mean, its share of the gradient."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.terms import Term
from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import read_numbers
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import finite
from gradaudit.tape.graph import Value
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.forward import contents
from gradaudit.torch_api import private

OTHER_TERMS, CONSTANTS = "(all other terms)", "(constants)"
_MEAN, _SUM = 1, 2  # torch's codes for a reduction


@dataclass(frozen=True)
class Mean:
    """A term that averages over ``count`` tokens or samples."""

    count: float
    share: float  # the weight of all of them together
    origin: Origin


@dataclass(frozen=True)
class TermValue:
    name: str
    origin: Origin | None
    value: float  # without a gradient scaler's factor
    mean: Mean | None = None
    shares: Mapping[str, float] | None = None  # of each parameter's update, if they were worked out
    share: float = 0.0  # of the whole update


def values_of(terms: list[Term]) -> tuple[TermValue, ...]:
    """Return the terms' values, which add up to the loss."""
    if not terms:
        return ()
    tape, terms = terms[0].tape, _within_capacity(terms)
    numbers, scale = [term.value for term in terms], tape.loss_scale or 1.0
    values = [
        TermValue(term.name, term.origin, number / scale, _mean_of(term))
        for term, number in zip(terms, numbers, strict=True)
    ]
    rest, rounding = tape.total - sum(numbers), eps(next(iter(tape.seeds)).dtype)
    if abs(rest) > thresholds.ROUNDINGS_OF_A_KERNEL * rounding * sum(map(abs, numbers)):
        values.append(TermValue(CONSTANTS, None, rest / scale))
    return tuple(values)


def values_and_shares(analysis: Analysis, adaptive: Collection[str]) -> tuple[TermValue, ...]:
    """Also work out how much of each update each term accounts for.

    ``adaptive`` names the parameters whose optimizer ignores a gradient's scale.
    """
    if not analysis.terms:
        return ()
    weights = analysis.tape.weights.items()
    sizes = {name: w.shape.numel() for name, w in weights if w.stored_grad is not None}
    shares = _shares(_within_capacity(analysis.terms), analysis, adaptive)

    def with_shares(value: TermValue) -> TermValue:
        own = shares.get(value.name)
        moved = sum(share * sizes[name] for name, share in (own or {}).items())
        return replace(value, shares=own, share=moved / (sum(sizes.values()) or 1))

    return tuple(map(with_shares, values_of(analysis.terms)))


def _within_capacity(terms: list[Term]) -> list[Term]:
    """Return the first terms, and then all others as one."""
    listed, rest = terms[: thresholds.MOST_TERMS], terms[thresholds.MOST_TERMS :]
    parts = {value: factor for term in rest for value, factor in term.parts.items()}
    return [*listed, Term(OTHER_TERMS, None, terms[0].tape, parts)] if rest else terms


def _shares(
    terms: list[Term], analysis: Analysis, adaptive: Collection[str]
) -> dict[str, dict[str, float]]:
    """Return each term's share of each parameter's update, by their names."""
    tape = analysis.tape
    # The largest term is what the others leave over, which saves its backward pass.
    reached = {t: {v.name for op in t.ops for v in op.outputs if v.name} for t in terms}
    main = max(terms, key=lambda term: len(reached[term]))
    keep = tape.store.budget.keep
    gradients = {
        term: LoadedOnUse({name: keep(g) for name, g in term.gradients(analysis.black_boxes)})
        for term in terms
        if term is not main
    }
    shares: dict[str, dict[str, float]] = {term.name: {} for term in terms}
    amounts: dict[str, dict[Term, Tensor]] = {}
    for name, weight in tape.weights.items():
        if weight.stored_grad is None or not weight.shape.numel():
            continue
        parts = {term: own[name] for term, own in gradients.items() if name in own}
        if not parts:
            shares[main.name][name] = 1.0
            continue
        if name in reached[main]:
            others = reduce(Tensor.add, parts.values())
            rest = finite(weight.stored_grad.load() - others)
            rounding = thresholds.ROUNDINGS_OF_A_DIFFERENCE * eps(weight.dtype) * abs(others)
            parts[main] = rest * (rest.abs() > rounding)
        amounts[name] = dict(zip(parts, _amounts([*parts.values()], name in adaptive), strict=True))
    numbers = iter(read_numbers(each for own in amounts.values() for each in own.values()))
    for name, own in amounts.items():
        by_term = {term: next(numbers) for term in own}
        for term, amount in by_term.items():
            if amount and (share := amount / sum(by_term.values())):
                shares[term.name][name] = share
    return shares


def _amounts(parts: list[Tensor], is_adaptive: bool) -> list[Tensor]:
    """Measure a gradient by what it moves: under Adam each weight alike, under SGD by its size."""
    sizes = [finite(part).abs() for part in parts]
    if is_adaptive:
        total = sum(sizes[1:], sizes[0])
        sizes = [size / total.where(total > 0, 1) for size in sizes]
    return [size.sum() for size in sizes]


def _mean_of(term: Term) -> Mean | None:
    """Return the mean that a term is. A sum counts too, as a mean times its number of elements."""
    if len(term.parts) != 1 or term.origin is None:
        return None
    ((value, coefficient),) = term.parts.items()
    if (found := _reduction(value)) is None:
        return None
    count, reduction = found
    return Mean(count, coefficient * count if reduction == _SUM else coefficient, term.origin)


def _reduction(value: Value) -> tuple[float, int] | None:
    op = value.op
    if op is None or not op.inputs or not op.traits.builtin:
        return None
    name, source = op.traits.name, op.inputs[0]
    if name == "mean":
        return source.shape.numel(), _MEAN
    if name == "sum":  # what a mask has left
        return int(contents(source).count_nonzero()), _SUM
    arguments = private.schema_arguments(op.func)
    place = next((n for n, argument in enumerate(arguments) if argument.name == "reduction"), None)
    if place is None:
        return None
    reduction = op.args[place] if place < len(op.args) else op.kwargs.get("reduction", _MEAN)
    if name.startswith("nll_loss"):  # its second result is the weight of the labels that count
        return float(contents(op.outputs[1])), reduction
    return source.shape.numel(), reduction
