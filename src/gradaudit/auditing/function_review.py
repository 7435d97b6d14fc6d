"""Holds a custom Function's backward against the derivative of its recorded forward."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics import thresholds
from gradaudit.numerics.black_box import BlackBox
from gradaudit.numerics.noise import Difference, eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import dot, finite, rows
from gradaudit.numerics.slopes import is_continuous
from gradaudit.tape.graph import FunctionCall, Kind, Value, Visibility
from gradaudit.tape.replay.backward import BackwardPass, zeros
from gradaudit.tape.replay.forward import ReplayError, contents, replay, replayed_values
from gradaudit.tape.replay.jitter import function_rounding, points
from gradaudit.tape.replay.point import Point

# Two steps that show whether a replayed value is continuous, and one that sees only its slope.
_ARBITRATION_STEPS = (1.6e-3, 1e-4, 1e-7)
_FEWEST_CONVERGENCE_TESTS = 10  # a forward that reads this many scalars iterates to a tolerance
_SMALLEST_NUDGED_MAGNITUDE = 1e-30  # so that an exact zero, the usual kink, moves too


class Method(Enum):
    """How a Function's backward is judged."""

    REDERIVE = auto()  # the tape gives its derivative
    MEASURE_REPLAY = auto()  # the tape gives its value alone, as of a solver
    MEASURE_CALLS = auto()  # the tape gives neither, so its forward is called again
    EAGER_RERUN = auto()  # compiled code, which a watch audits in a call of its own


class Dispute(NamedTuple):
    difference: Difference
    smooth: Tensor  # a mask of the elements that are not at a kink


class FunctionReview:
    """``disputed`` holds the inputs whose gradient is off by more than rounding."""

    def __init__(self, call: FunctionCall, found: Rederivation, may_call_again: bool) -> None:
        self.call, self._found = call, found
        self._inside = [op for op in call.ops if op.kind is not Kind.ENTER]
        self.grad_outputs = {
            value: finite(Precision.SINGLE.cast(found.gradients[value]))
            for value in call.outputs
            if value in found.gradients and value.in_autograd_graph
        }
        self.disputed: dict[Value, Dispute] = {}
        self.method = Method.REDERIVE
        if call.visibility is Visibility.COMPILED:
            self.method = Method.EAGER_RERUN
        elif self.grad_outputs and call.inputs:
            self.disputed = self._find_disputes()
            self.method = self._choose_method(may_call_again)

    def as_black_box(self, function: Callable[[list[Tensor], Precision], list[Tensor]]) -> BlackBox:
        call = self.call
        box = BlackBox(
            function,
            [contents(value) for value in call.inputs],
            [contents(value) for value in call.outputs],
            [self.grad_outputs.get(value) for value in call.outputs],
            [value.observed_grad for value in call.inputs],
            function_rounding(call),
            kernel=self.method is Method.MEASURE_CALLS,
        )
        if call.scalar_reads >= _FEWEST_CONVERGENCE_TESTS:
            # A solver's backward is as good as its tolerance, which is seldom finer than float32.
            box.claim_error = thresholds.CLAIM_ROUNDINGS * eps(torch.float32)
        return box

    def replay(self, inputs: list[Tensor], precision: Precision) -> list[Tensor]:
        """The Function's outputs on other inputs, from the tape."""
        moved = dict(zip(self.call.inputs, inputs, strict=True))
        outputs = self.call.outputs
        return replayed_values(self._inside, moved, outputs, precision, free_decisions=True)

    def _choose_method(self, may_call_again: bool) -> Method:
        replayable = not any(op in self._found.failed for op in self.call.ops)
        whole = self.call.visibility is Visibility.RECORDED and replayable
        if not whole and (self.disputed or may_call_again):
            return Method.MEASURE_CALLS
        if self.disputed and self._measurement_sides_with_backward():
            return Method.MEASURE_REPLAY
        return Method.REDERIVE

    def _find_disputes(self) -> dict[Value, Dispute]:
        disputed = {}
        for value in self.call.inputs:
            if value not in self._found.suspects and value not in self._found.unknown:
                continue
            samples = [self._found.residual(value, point) for point in points()]
            if Difference.judge(samples).significant is None:
                continue
            smooth = ~self._at_kinks(value, samples[0])
            difference = Difference.judge([sample * smooth for sample in samples])
            if difference.significant is not None:
                disputed[value] = Dispute(difference, smooth)
        return disputed

    def _at_kinks(self, value: Value, residual: Tensor) -> Tensor:
        """Elements whose derivative jumps right here, by enough to cover the residual."""
        excused = torch.zeros_like(residual, dtype=torch.bool)
        needed = residual.abs() / thresholds.EQUAL_WITHIN
        for seed in range(thresholds.DIRECTIONS_TRIED):
            try:
                ahead, behind = (self._nudged_gradient(value, seed, sign) for sign in (1, -1))
            except ReplayError:
                continue  # it excuses nothing, so the dispute stands
            jump = (ahead - behind).abs()
            jumps = jump > thresholds.MAJORITY * torch.maximum(ahead.abs(), behind.abs())
            widest = rows(jump).amax(1, keepdim=True).expand_as(rows(jump)).reshape(jump.shape)
            excused |= (needed <= jump) | (jumps & (needed <= widest))
        return excused

    def _nudged_gradient(self, value: Value, seed: int, sign: int) -> Tensor:
        moved, step = {}, sign * function_rounding(self.call)
        for n, source in enumerate(self.call.inputs):
            data = Precision.DOUBLE.cast(contents(source))
            magnitude = finite(data).abs() + _SMALLEST_NUDGED_MAGNITUDE
            signs = draw(data, seed_of(seed, n), away_from_zero=True)
            moved[source] = data + step * magnitude * signs
        point = _Nudged(self.call, moved)
        gradient = BackwardPass(point, self.grad_outputs).finish(self._inside).take(value)
        return zeros(value, point) if gradient is None else gradient

    def _measurement_sides_with_backward(self) -> bool:
        """Differentiating a solver step by step is the wrong one of the two."""
        box = self.as_black_box(self.replay)
        direction: list[Tensor | None] = []
        gap = 0.0  # the backward's slope less the tape's
        for n, value in enumerate(self.call.inputs):
            direction.append(None)
            if value in self.disputed:
                residual = self._found.residual(value, Point()) * self.disputed[value].smooth
                direction[n] = step = residual.sgn() * box.scale(n)
                gap += float(dot(residual, step).sum())
        far, near, close = (
            box.slope(direction, step, Precision.DOUBLE) for step in _ARBITRATION_STEPS
        )
        continuous = far is not None and near is not None and is_continuous(far, near)
        return any(
            abs(slope.defect) < thresholds.EXPLAINED_SHARE * abs(slope.defect + gap)
            for slope in (near if continuous else None, close)
            if slope is not None
        )


class _Nudged(Point):
    """A Function's own values when its inputs are a rounding step to one side."""

    precision = Precision.DOUBLE

    def __init__(self, call: FunctionCall, moved: dict[Value, Tensor]) -> None:
        self._values = dict(moved)
        inside = [op for op in call.ops if op.kind is not Kind.ENTER]
        for op, _, outputs in replay(inside, moved, self.precision, free_decisions=True):
            self._values.update(zip(op.outputs, outputs, strict=False))

    def value(self, value: Value) -> Tensor:
        return self.precision.cast(self._values.get(value, contents(value)))
