"""Judges each custom autograd Function alone, at its own inputs and outputs."""

from collections.abc import Iterator

from torch import Tensor

from gradaudit.auditing.analysis import Analysis, gradient_through
from gradaudit.auditing.blame.cause import NOT_THE_DERIVATIVE, Cause
from gradaudit.auditing.blame.idioms import idiom_of_backward, idiom_of_draw
from gradaudit.auditing.blame.suspects import describe
from gradaudit.auditing.function_review import FunctionReview, Method
from gradaudit.auditing.kernels import Forward, why_not_called_again
from gradaudit.auditing.measurement import MeasuredCode, judge
from gradaudit.numerics.reductions import norm
from gradaudit.tape.graph import Value
from gradaudit.tape.replay.point import Point


def check_functions(analysis: Analysis) -> Iterator[Cause]:
    for call, review in analysis.function_reviews.items():
        cause = None
        with analysis.unchecked.guard(gradient_through(call.name, call.origin)):
            if review.method in (Method.MEASURE_REPLAY, Method.MEASURE_CALLS):
                cause = _measure(review, analysis)
            elif review.disputed:
                cause = _wrong_formula(review, analysis)
        if cause is not None:
            yield cause


def _measure(review: FunctionReview, analysis: Analysis) -> Cause | None:
    call = review.call
    code = MeasuredCode(call.name, call.origin, call.ops, call.inputs)
    if review.method is Method.MEASURE_REPLAY:
        replay = analysis.budget.limited(review.replay, code.title)
        return judge(review.as_black_box(replay), code, analysis)

    def judge_with(forward: Forward) -> Cause | None:
        limited = analysis.budget.limited(forward, code.title)
        return judge(review.as_black_box(lambda inputs, _: limited(inputs)), code, analysis)

    if analysis.loss is not None:
        return judge_with(analysis.loss.rerun_function(analysis.tape, call))
    if (obstacle := why_not_called_again(call, analysis.tape)) is not None:
        raise code.unjudged(f"it computes out of the tape's sight, and {obstacle}")
    return analysis.kernels.measure(call, judge_with, analysis.unchecked)


def _wrong_formula(review: FunctionReview, analysis: Analysis) -> Cause:
    call, found = review.call, analysis.rederivation

    def errors(point: Point) -> dict[Value, Tensor]:
        return {
            value: found.residual(value, point) * dispute.smooth
            for value, dispute in review.disputed.items()
        }

    label = f"the backward of {call.name} is not the derivative of its forward"
    cause = Cause("wrong-backward", call.origin, NOT_THE_DERIVATIVE, label, call.ops, errors)
    worst = max(review.disputed, key=lambda value: review.disputed[value].difference.size)
    expected = found.expected(worst, Point())
    describe(cause, review.disputed[worst].difference, norm(expected))
    cause.advice = idiom_of_draw(call.ops) or idiom_of_backward(
        worst.observed_grad, expected, review.grad_outputs.values()
    )
    return cause
