"""Gradients that differ from what the later operations imply: hooks, checkpoints, overwrites."""

from collections.abc import Iterator

from torch import Tensor

from gradaudit.auditing.analysis import Analysis, gradient_of
from gradaudit.auditing.blame.cause import NOT_THE_DERIVATIVE, Cause
from gradaudit.auditing.blame.idioms import idiom_of_backward
from gradaudit.auditing.blame.suspects import describe, suspect_among
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics.noise import Difference
from gradaudit.numerics.reductions import finite, norm
from gradaudit.tape.graph import Value
from gradaudit.tape.replay.backward import grad_sources, up_to_observed_grads
from gradaudit.tape.replay.point import Point

_UNSEEN_PATH = "{loss} depends on {weights} in a way that autograd does not see"


def check_gradients(analysis: Analysis) -> Iterator[Cause]:
    for value, difference in analysis.disputes.wrong.items():
        if analysis.feeds_black_box(value):
            analysis.unchecked.mark(
                f"{gradient_of(value)}: a checkpoint or Function uses it out of the tape's sight; "
                "use_reentrant=False lets it be checked"
            )
        else:
            yield _explain(value, difference, analysis.rederivation)


def _explain(value: Value, difference: Difference, found: Rederivation) -> Cause:
    def error(point: Point) -> dict[Value, Tensor]:
        return {value: finite(found.residual(value, point))}

    ops = up_to_observed_grads(grad_sources(value))
    rule, origin, label = suspect_among(value, ops)
    summary = NOT_THE_DERIVATIVE if rule == "wrong-backward" else _UNSEEN_PATH
    cause = Cause(rule, origin, summary, label, ops, error)
    expected = found.expected(value, Point())
    describe(cause, difference, norm(expected))
    cause.advice = idiom_of_backward(value.observed_grad, expected, ())
    return cause
