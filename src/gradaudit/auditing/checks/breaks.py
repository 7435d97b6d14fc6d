"""Paths of the value that autograd does not follow."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import DETACHED, Cause
from gradaudit.auditing.blame.idioms import idiom_of_break
from gradaudit.numerics.noise import Difference, eps
from gradaudit.tape.graph import Kind, Op, Value, with_parents
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.jitter import points
from gradaudit.tape.replay.point import Point

_SIDE_CHANNEL = "this gets no graph inside a Function or reentrant checkpoint, yet is used outside"


def check_breaks(analysis: Analysis) -> Iterator[Cause]:
    found = analysis.rederivation
    if not found.breaks:
        return
    # Uses that cancel to float32's precision are harmless in float64 too. So do those of an
    # adaptive solver's step size, which leave only the solver's own error.
    at_points = points(least_rounding=eps(torch.float32))
    passes = [found.backward_through(found.breaks, point) for point in at_points]
    real = [op for op in found.breaks if _withholds(op, passes)]
    # The first cause on a line speaks for it, and a detach says the most about what was meant.
    real.sort(key=lambda op: op.kind is not Kind.DETACH)
    withheld = _Withheld(analysis, real)
    for op in real:
        origin, label = place_of_break(op)
        error = partial(withheld.at, op)
        yield Cause("detached", origin, DETACHED, label, [op], error, advice=idiom_of_break(op))


def place_of_break(op: Op) -> tuple[Origin, str]:
    if op.side_channel:
        return op.origin, _SIDE_CHANNEL
    if op.kind is Kind.REATTACH:
        return op.origin, "this changes a tensor behind autograd's back"
    for call in with_parents(op.function_call):
        if call.grad_enabled and not call.has_node:
            return call.origin, "no input here requires a gradient, so nothing inside gets one"
    if op.kind is Kind.EXIT:
        return op.origin, "this output is marked as not differentiable"
    if op.grad_switch is not None:
        mark = op.origin.mark or op.grad_switch.mark
        return Origin(op.grad_switch.flat, mark, op.origin), "gradients are turned off here"
    return op.origin, "the value goes on from here; its gradient does not come back"


def _withholds(op: Op, passes: list[BackwardPass]) -> bool:
    """Uses that cancel, like the maximum in a log-sum-exp, withhold only rounding."""
    return any(
        Difference.judge([backward.withheld[op][value] for backward in passes]).significant
        is not None
        for value in passes[0].withheld.get(op, ())
    )


class _Withheld:
    """What each break holds back, derived from the loss itself.

    The observed gradients carry rounding that spoils exact cancellations, such as a softmax's
    indifference to a shift. They are used only where the tape cannot stand in for them.
    """

    def __init__(self, analysis: Analysis, ops: list[Op]) -> None:
        first = min((op.index for op in ops), default=0)
        self._ops = [op for op in analysis.tape.live if op.index >= first]
        self._analysis = analysis
        self._passes: dict[Point, BackwardPass] = {}

    def at(self, op: Op, point: Point) -> dict[Value, Tensor]:
        if point not in self._passes:
            anchored = self._analysis.diverging.__contains__
            backward = self._analysis.backward_pass(
                point, self._analysis.tape.seeds, stops=lambda op: True, anchored=anchored
            )
            self._passes[point] = backward.finish(self._ops)
        return {v: -held for v, held in self._passes[point].withheld.get(op, {}).items()}
