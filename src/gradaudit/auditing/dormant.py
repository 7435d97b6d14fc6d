"""Phantoms that lie in wait: an erased value leads to the loss, and has no gradient yet.

A weight of zero or a closed gate is all that holds such a term back. So each of those values is
tried with a gradient of our own.
"""

from collections.abc import Iterator

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.frozen import FrozenValues, erasing_operations
from gradaudit.auditing.shake import Stuck
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.tensors import computable, dense
from gradaudit.tape.graph import Value, ancestors
from gradaudit.tape.replay.backward import zeros
from gradaudit.tape.replay.forward import contents
from gradaudit.tape.replay.point import Point


def erased_without_gradient(
    frozen: FrozenValues, values: list[Value], analysis: Analysis
) -> Iterator[Stuck]:
    """``values`` are the frozen ones whose gradient is zero."""
    # An infinity absorbs everything, and is no rounding: an online softmax begins with one.
    trial_gradients = {
        value: zeros(value, Point()) + dense(computable(contents(value))).isfinite()
        for value in values
        if value.dtype.is_floating_point
    }
    return erasing_operations(frozen, trial_gradients, analysis)


def as_dormant(cause: Cause, analysis: Analysis) -> Cause:
    """Reword a phantom that was found with a trial gradient, whose size means nothing."""
    seeds = cause.errors(Point())
    backward = analysis.backward_pass(Point(), seeds, approximated=analysis.black_boxes)
    cause.affected, cause.dormant = AffectedWeights(), True
    for name, gradient in backward.weights(ancestors(analysis.tape.live, seeds)):
        if gradient is not None and gradient.any():
            cause.affected.add(name, gradient != 0)
    cause.summary = "rounding erases a value here, which will move {weights} once it has a gradient"
    cause.evidence = "the value stays the same, bit for bit; its gradient is 0 for now"
    return cause
