"""Traces a NaN or infinite gradient back to the operation that made it."""

from collections.abc import Iterator
from itertools import compress

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.blame.suspects import suspect_among
from gradaudit.auditing.first_non_finite import first_example
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.reductions import is_non_finite
from gradaudit.tape.flags import read_together
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.backward import grad_sources, up_to_observed_grads
from gradaudit.tape.replay.derivatives import vjp
from gradaudit.tape.replay.forward import ReplayError
from gradaudit.tape.replay.point import AsRecorded

_SUMMARY = "{loss} is finite, yet the gradient of {weights} is NaN or infinite"


def check_non_finite(analysis: Analysis) -> Iterator[Cause]:
    by_line: dict[object, Cause] = {}
    weights = analysis.tape.weights
    sums = {n: g.sum() for n, weight in weights.items() if (g := weight.observed_grad) is not None}
    # A number less itself is zero only if it is finite.
    for name in compress(sums, read_together([total - total for total in sums.values()])):
        weight, gradient = weights[name], weights[name].observed_grad
        if gradient is None or not is_non_finite(gradient):
            continue
        origin, label, ops = _source_of(weight, analysis.rederivation)
        cause = Cause("non-finite", origin, _SUMMARY, label, ops)
        cause = by_line.setdefault(origin.line() if origin else None, cause)
        cause.affected = cause.affected or AffectedWeights()
        cause.affected.add(name, ~gradient.isfinite())
    yield from by_line.values()


def _source_of(value: Value, found: Rederivation) -> tuple[Origin | None, str, list[Op]]:
    """The line, a label for it and its operations."""
    while True:
        ops = up_to_observed_grads(grad_sources(value))
        spoiled = (
            v
            for op in ops
            for v in op.outputs
            if v.grad_observed and is_non_finite(v.observed_grad)
        )
        further = next(spoiled, None)
        if further is None:
            break
        value = further
    if value.op is not None and value.op.kind is Kind.ENTER and value.op.function_call is not None:
        call = value.op.function_call
        return call.origin, f"the backward of {call.name} returns it", call.ops
    for op in reversed(ops):
        if (gradient := _spoiled_by(op, found)) is not None:
            label = f"the derivative of {op.traits.name} is not finite here"
            where = first_example(gradient, found.tape)
            return op.origin, f"{label}{where}, even in elements that are discarded later", [op]
    _, origin, label = suspect_among(value, ops)
    return origin, label, ops


def _spoiled_by(op: Op, found: Rederivation) -> Tensor | None:
    """Return the gradient that the operation's derivative makes not finite, if it does."""
    gradients = [found.gradients.get(value) for value in op.outputs]
    grad_outputs = [
        g if g is None else g.to(v.dtype) for g, v in zip(gradients, op.outputs, strict=True)
    ]
    if op.kind is not Kind.COMPUTE or all(gradient is None for gradient in grad_outputs):
        return None
    try:
        return next(filter(is_non_finite, vjp(op, grad_outputs, AsRecorded())), None)
    except ReplayError:
        return None
