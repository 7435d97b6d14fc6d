"""Judges each custom autograd Function alone, at its own inputs and outputs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradaudit.auditing.blame.cause import NOT_THE_DERIVATIVE, Cause
from gradaudit.auditing.blame.idioms import idiom_of_backward
from gradaudit.auditing.blame.suspects import describe
from gradaudit.auditing.measurement import MeasuredCode, judge
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics.black_box import BlackBox, is_continuous
from gradaudit.numerics.noise import Difference
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot, finite, norm, rows
from gradaudit.tape.graph import FunctionCall, Kind, Value
from gradaudit.tape.replay.backward import BackwardPass, zeros
from gradaudit.tape.replay.forward import ReplayError, contents, replay, replayed_values
from gradaudit.tape.replay.jitter import function_rounding, points
from gradaudit.tape.replay.point import Point

RerunFunction = Callable[[FunctionCall], Callable[[list[Tensor]], list[Tensor]] | None]


class _Nudged(Point):
    """The block's own values when its inputs are a rounding step to one side."""

    precision = Precision.DOUBLE

    def __init__(self, call: FunctionCall, moved: dict[Value, Tensor]) -> None:
        self._values = dict(moved)
        inside = [op for op in call.ops if op.kind is not Kind.ENTER]
        for op, _, outputs in replay(inside, moved, self.precision, free_decisions=True):
            self._values.update(zip(op.outputs, outputs, strict=False))

    def value(self, value: Value) -> Tensor:
        return self.precision.cast(self._values.get(value, contents(value)))


class FunctionJudge:
    def __init__(
        self, call: FunctionCall, found: Rederivation, rerun_function: RerunFunction | None
    ) -> None:
        self._block, self._found, self._rerun_function = call, found, rerun_function
        self._inside = [op for op in call.ops if op.kind is not Kind.ENTER]
        self._subject = MeasuredCode(call.name, call.origin, call.ops, call.inputs)
        self._grad_outputs = {
            value: finite(Precision.SINGLE.cast(found.gradients[value]))
            for value in call.outputs
            if value in found.gradients and value.in_autograd_graph
        }

    def cause(self) -> Cause | None:
        call = self._block
        if not self._grad_outputs or not call.inputs or call.unseen:
            return None
        call.blind = call.blind or any(op in self._found.failed for op in call.ops)
        disputed = self._disputed()
        if call.blind and (disputed or self._rerun_function is not None):
            return self._as_black_box()
        if not disputed:
            return None
        if self._measurement_sides_with_backward(disputed):
            return self._as_black_box()
        value, (difference, _) = max(disputed.items(), key=lambda item: item[1][0].size)
        smooth = {v: mask for v, (_, mask) in disputed.items()}
        cause = Cause(
            "wrong-backward",
            call.origin,
            NOT_THE_DERIVATIVE,
            f"the backward of {call.name} is not the derivative of its forward",
            call.ops,
            partial(self._errors, smooth),
        )
        expected = self._found.expected(value, Point())
        describe(cause, difference, norm(expected))
        cause.advice = idiom_of_backward(value.observed_grad, expected, self._grad_outputs.values())
        return cause

    def _errors(self, smooth: dict[Value, Tensor], point: Point) -> dict[Value, Tensor]:
        return {value: self._found.residual(value, point) * mask for value, mask in smooth.items()}

    def _disputed(self) -> dict[Value, tuple[Difference, Tensor]]:
        """Inputs whose gradient is off by more than rounding, with a mask that omits kinks."""
        disputed = {}
        for value in self._block.inputs:
            if value in self._found.suspects or value in self._found.unknown:
                samples = [self._found.residual(value, point) for point in points()]
                if Difference.judge(samples).significant is None:
                    continue
                smooth = ~self._at_kinks(value, samples[0])
                difference = Difference.judge([sample * smooth for sample in samples])
                if difference.significant is not None:
                    disputed[value] = (difference, smooth)
        return disputed

    def _at_kinks(self, value: Value, residual: Tensor) -> Tensor:
        """Elements whose derivative jumps right here, by enough to cover the residual."""
        excused = torch.zeros_like(residual, dtype=torch.bool)
        for seed in range(3):
            try:
                ahead, behind = (self._nudged_gradient(value, seed, sign) for sign in (1, -1))
            except ReplayError:
                continue
            jump = (ahead - behind).abs()
            jumps = jump > 0.5 * torch.maximum(ahead.abs(), behind.abs())
            widest = rows(jump).amax(1, keepdim=True).expand_as(rows(jump)).reshape(jump.shape)
            excused |= (residual.abs() <= 1.01 * jump) | (jumps & (residual.abs() <= 1.01 * widest))
        return excused

    def _nudged_gradient(self, value: Value, seed: int, sign: int) -> Tensor:
        moved, step = {}, sign * function_rounding(self._block)
        for n, source in enumerate(self._block.inputs):
            data = Precision.DOUBLE.cast(contents(source))
            magnitude = finite(data).abs() + 1e-30
            moved[source] = data + step * magnitude * draw(data, 31 * seed + n, away_from_zero=True)
        point = _Nudged(self._block, moved)
        gradient = BackwardPass(point, self._grad_outputs).finish(self._inside).take(value)
        return zeros(value, point) if gradient is None else gradient

    def _measurement_sides_with_backward(
        self, disputed: dict[Value, tuple[Difference, Tensor]]
    ) -> bool:
        """Differentiating a solver step by step is the wrong one of the two."""
        box = self._box(self._replay)
        direction: list[Tensor | None] = []
        gap = 0.0  # the backward's slope less the tape's
        for n, value in enumerate(self._block.inputs):
            direction.append(None)
            if value in disputed:
                residual = self._found.residual(value, Point()) * disputed[value][1]
                direction[n] = step = residual.sgn() * box.scale(n)
                gap += float(dot(residual, step).sum())
        far, near, close = (box.slope(direction, h, Precision.DOUBLE) for h in (1.6e-3, 1e-4, 1e-7))
        continuous = far is not None and near is not None and is_continuous(far, near)
        return any(
            slope is not None and abs(slope.defect) < 0.5 * abs(slope.defect + gap)
            for slope in (near if continuous else None, close)
        )

    def _as_black_box(self) -> Cause | None:
        call = self._block
        call.opaque = True
        function = self._replay
        if call.blind:
            rerun_forward = self._rerun_function(call) if self._rerun_function else None
            if rerun_forward is None:
                raise self._subject.unjudged(
                    "it computes out of the tape's sight and is not called again during "
                    "training; test it with audit_op"
                )
            function = lambda inputs, precision: rerun_forward(inputs)  # noqa: E731
        return judge(self._box(function), self._subject, self._found.tape)

    def _replay(self, inputs: list[Tensor], precision: Precision) -> list[Tensor]:
        moved = dict(zip(self._block.inputs, inputs, strict=True))
        outputs = self._block.outputs
        return replayed_values(self._inside, moved, outputs, precision, free_decisions=True)

    def _box(self, function: Callable[[list[Tensor], Precision], list[Tensor]]) -> BlackBox:
        call = self._block
        return BlackBox(
            function,
            [contents(value) for value in call.inputs],
            [contents(value) for value in call.outputs],
            [self._grad_outputs.get(value) for value in call.outputs],
            [value.observed_grad for value in call.inputs],
            function_rounding(call),
            second_opinion=call.blind,
        )
