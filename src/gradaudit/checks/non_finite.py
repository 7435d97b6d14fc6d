"""Traces a NaN or infinite gradient back to the operation that made it."""

from torch import Tensor

from gradaudit.checks.blame import AsRecorded, suspect_among
from gradaudit.checks.rederive import Rederivation
from gradaudit.checks.sweep import feeders, neighbourhood
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.pullback import pullback
from gradaudit.tape.replay import ReplayError


def is_non_finite(gradient: Tensor | None) -> bool:
    return gradient is not None and not gradient.sum().isfinite() and not gradient.isfinite().all()


def source_of(value: Value, found: Rederivation) -> tuple[Origin | None, str, list[Op]]:
    """The line, a label for it and its operations."""
    while True:
        ops = neighbourhood(feeders(value))
        spoiled = (v for op in ops for v in op.outputs if v.tapped and is_non_finite(v.applied))
        further = next(spoiled, None)
        if further is None:
            break
        value = further
    if value.op is not None and value.op.kind is Kind.ENTER and value.op.block is not None:
        block = value.op.block
        return block.origin, f"the backward of {block.name} returns it", block.ops
    for op in reversed(ops):
        if _spoils(op, found):
            label = f"the derivative of {traits_of(op.func).name} is not finite here"
            return op.origin, label + ", even in elements that are discarded later", [op]
    _, origin, label = suspect_among(value, ops)
    return origin, label, ops


def _spoils(op: Op, found: Rederivation) -> bool:
    gradients = [found.gradients.get(value) for value in op.outputs]
    upstream = [
        g if g is None else g.to(v.dtype) for g, v in zip(gradients, op.outputs, strict=True)
    ]
    if op.kind is not Kind.COMPUTE or all(gradient is None for gradient in upstream):
        return False
    try:
        return any(map(is_non_finite, pullback(op, upstream, AsRecorded())))
    except ReplayError:
        return False
