"""Finds the terms of a loss that are means, and over how many tokens or samples."""

from collections.abc import Iterable

from gradaudit.auditing.terms import Term
from gradaudit.tape.graph import Value
from gradaudit.tape.replay.forward import contents
from gradaudit.torch_api import private
from gradaudit.watching.events import Mean

_MEAN, _SUM = 1, 2  # torch's codes for a reduction


def means_of(terms: Iterable[Term]) -> dict[str, Mean]:
    """A sum counts too: divided by its own number of elements, it is a mean."""
    means = {}
    for term in terms:
        if len(term.parts) != 1 or term.origin is None:
            continue
        ((value, coefficient),) = term.parts.items()
        if (found := _reduction(value)) is not None:
            count, reduction = found
            share = coefficient * count if reduction == _SUM else coefficient
            means[term.name] = Mean(count, share, term.origin)
    return means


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
