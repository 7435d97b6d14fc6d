"""Finds dependence that left the tape: through .item(), NumPy or a raw pointer.

Whatever comes back looks like a constant. So call the real loss with moved weights, and see
whether any constant moves with them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradaudit.auditing.blame.cause import DETACHED, Cause
from gradaudit.auditing.changed_constants import (
    Change,
    applied_if,
    changes_between,
    is_real,
    python_numbers,
    same_program,
)
from gradaudit.auditing.examination import Examination
from gradaudit.auditing.loss import Loss
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot, norm
from gradaudit.numerics.tensors import dense
from gradaudit.tape.graph import Escape, Kind, Op, Tape, Value, ancestors
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.forward import ReplayError, contents, replay
from gradaudit.tape.replay.point import Point

_MOST_PARAMETERS_TRIED_ALONE = 16
_MOST_LINES_TRIED = 8


class RerunCheck:
    def __init__(self, loss: Loss, tape: Tape) -> None:
        self._loss, self._tape = loss, tape
        values = (v for op in tape.live for v in op.outputs if v.depends_on_weights)
        self._rounding = max(
            map(eps, {value.dtype for value in values}), default=eps(torch.float32)
        )
        self._step = 2.0**-3 if self._rounding > 1e-4 else 2.0**-9

    def causes(self, examination: Examination) -> list[Cause]:
        tape = self._tape
        first = self._direction(seed=0)
        other = self._rerun(first, self._step)
        changes = None if other is None else list(changes_between(self._tape, other))
        if other is not None and not changes and same_program(tape, other):
            return []
        again = self._rerun({}, 0.0)
        if again is None or self._other_loss(again):
            examination.mark_unchecked(
                "the loss as a whole: loss_fn gave another value when called again with the same "
                "weights and random state; it must use the same batch on every call"
            )
            return []
        if changes is None:
            examination.mark_unchecked(
                "paths outside autograd: loss_fn fails when the weights move a little"
            )
            return []
        lines: dict[object, list[Change]] = {}
        for change in changes:
            if is_real(change):
                escapes = self._escapes_for(change)
                lines.setdefault(escapes[-1].origin.line() if escapes else None, []).append(change)
        causes = [self._judge(group) for group in lines.values()]
        return [cause for cause in causes if cause is not None]

    def _judge(self, group: list[Change]) -> Cause | None:
        ops = {change.op for change in group}
        escapes = list(dict.fromkeys(e for change in group for e in self._escapes_for(change)))
        escapes = self._feeding(ops, escapes)
        shift = self._smooth_shift(ops, escapes)
        if shift is None:
            return None
        direction = self._direction(0, escapes)
        only = None
        if len(direction) <= _MOST_PARAMETERS_TRIED_ALONE:
            only = {
                name
                for name in direction
                if any(
                    self._shift(ops, {name: self._direction(seed, escapes)[name]}, self._step)
                    for seed in (0, 1)
                )
            } or None
        escapes = self._nearest(escapes, only)
        marks = {e.value: self._mark(e.value, 0) for e in escapes} or {
            weight: self._mark(weight, 0) for weight in self._tape.weights.values()
        }
        return Cause(
            "detached",
            escapes[-1].origin if escapes else group[0].op.origin,
            DETACHED,
            "the value leaves torch here and comes back as a constant"
            if escapes
            else "a value computed outside torch arrives here as a constant",
            list(ops),
            lambda point: marks,
            size=abs(shift),
            evidence=f"moving the weights adds {shift:.1e} that no gradient predicts",
            exact=False,
            only=only,
        )

    def _feeding(self, ops: set[Op], escapes: list[Escape]) -> list[Escape]:
        """Tell reads that come back from reads for a log, by changing one line's at a time."""
        lines = list(dict.fromkeys(escape.origin.line() for escape in escapes))
        feeding = set()
        for line in lines[-_MOST_LINES_TRIED:] if len(lines) > 1 else ():
            other = self._rerun({}, 0.0, line)
            if other is None or any(
                change.op in ops for change in changes_between(self._tape, other)
            ):
                feeding.add(line)
        return [escape for escape in escapes if escape.origin.line() in feeding] or escapes

    def _smooth_shift(self, ops: set[Op], escapes: list[Escape]) -> float | None:
        """The change of the loss through these constants, if it grows in step with the move.

        A count or a matching also changes with the weights, but in jumps: its derivative is zero.
        """
        for seed in (0, 1):
            direction = self._direction(seed, escapes)
            ahead = self._shift(ops, direction, self._step)
            if not ahead:
                continue
            behind = self._shift(ops, direction, -self._step)
            shrink = 4 if self._rounding > 1e-4 else 64
            near = self._shift(ops, direction, self._step / shrink)
            slope = (ahead - behind) / 2
            if ahead * behind < 0 and 0.5 < shrink * near / slope < 2:
                return slope
        return None

    def _shift(self, ops: set[Op], direction: Mapping[str, Tensor], step: float) -> float:
        """What the moved constants alone do to the loss; 0 if rounding explains it."""
        other = self._rerun(direction, step)
        changes = [c for c in changes_between(self._tape, other) if c.op in ops] if other else []
        changes = [change for change in changes if is_real(change)]
        if not changes:
            return 0.0
        try:
            base = self._replayed_loss([applied_if(c, False) for c in changes])
            shift = self._replayed_loss(changes) - base
            # Uses that cancel, as in a log-sum-exp, leave only the constants' own rounding.
            noise = sum(
                abs(self._replayed_loss([applied_if(c, c is one) for c in changes]) - base)
                for one in changes[:4]
            ) * (min(0.1, 8 * self._rounding / abs(step)) if len(changes) > 1 else 0.0)
        except ReplayError:
            return 0.0
        floor = 1e-13 * abs(base) + noise + self._gross(changes) * min(0.02, 100 * self._rounding)
        return shift if abs(shift) > floor else 0.0

    def _gross(self, changes: list[Change]) -> float:
        """The size of the products that a change's first-order effect sums over."""
        total = 0.0
        for change in changes:
            value = change.op.outputs[0]
            if value.observed_grad is not None:
                ends = [self._output(applied_if(change, wanted)) for wanted in (False, True)]
                total += norm(dot(value.observed_grad, ends[1] - ends[0]))
        return total

    def _output(self, change: Change) -> Tensor:
        op = replace(change.op, args=change.twin.args, kwargs=change.twin.kwargs)
        moved = {v: change.tensors.get(v, contents(v)) for v in op.inputs}
        return next(replay([op], moved, Precision.DOUBLE, start={op}))[2][0]

    def _replayed_loss(self, changes: Sequence[Change]) -> float:
        edited = {c.op: replace(c.op, args=c.twin.args, kwargs=c.twin.kwargs) for c in changes}
        ops = [edited.get(op, op) for op in self._tape.live]
        moved = {value: tensor for change in changes for value, tensor in change.tensors.items()}
        total = 0.0
        for op, _, outputs in replay(ops, moved, Precision.DOUBLE, start=set(edited.values())):
            value = op.outputs[0]
            gradient = self._tape.seeds.get(value)
            if op.kind is Kind.ENTER and op.function_call is not None and op.function_call.opaque:
                gradient = value.observed_grad  # the replay cannot pass through it
            if gradient is not None:
                total += float(dot(gradient, outputs[0]).sum())
        return total

    def _direction(self, seed: int, escapes: Sequence[Escape] | None = None) -> dict[str, Tensor]:
        """Signs for moving the weights: those that move the escaped values most, where known."""
        tape = self._tape
        seen = tape.escapes if escapes is None else escapes
        marks = {escape.value: self._mark(escape.value, seed) for escape in seen}
        gradients = (
            BackwardPass(Point(), marks).weights(ancestors(tape.ops, marks)) if marks else ()
        )
        signs = {name: g.sgn() for name, g in gradients if g is not None and g.any()}
        if escapes and signs:
            return signs
        return {
            name: signs[name]
            if name in signs
            else draw(tensor, 977 * seed + n, away_from_zero=True)
            for n, (name, tensor) in enumerate(self._loss.parameters.items())
            if tensor.layout is torch.strided
        }

    def _mark(self, value: Value, seed: int) -> Tensor:
        pattern = draw(value, seed + (value.op.index if value.op else 0), away_from_zero=True)
        return (pattern if seed else pattern.abs()).to(Precision.SINGLE.dtype(value.dtype))

    def _rerun(
        self,
        direction: Mapping[str, Tensor],
        step: float,
        tampered_line: tuple[str, int] | None = None,
    ) -> Tape | None:
        try:
            return self._loss.rerun(direction, step, self._tape.raw_writes, tampered_line)
        except Exception:  # it ran at the audited point, so the move left its domain
            return None

    def _other_loss(self, again: Tape) -> bool:
        """Whether a second call at the same point saw other inputs and got another value."""
        same_inputs = same_program(self._tape, again) and not any(
            changes_between(self._tape, again)
        )
        return not same_inputs and again.total != self._tape.total

    def _escapes_for(self, change: Change) -> list[Escape]:
        """The reads that a changed constant may come from: those that it equals, if any."""
        earlier = [e for e in self._tape.escapes if e.serial <= change.op.serial]
        numbers = {n for n in python_numbers(change.op) if isinstance(n, float)}
        for value in change.tensors:
            numbers.update(value.recorded.flatten()[:64].tolist())
        unseen = [e for e in self._dead_ends if e.serial <= change.op.serial]
        for reads in (earlier, unseen):
            if equal := [e for e in reads if _first(e.value) in numbers - {0.0}]:
                return equal
        return earlier or unseen

    @cached_property
    def _dead_ends(self) -> list[Escape]:
        """Values that nothing on the tape uses. Some reads, like pickling, leave no other mark."""
        used = {value for op in self._tape.ops for value in op.inputs} | self._tape.seeds.keys()
        return [
            Escape(op.outputs[0], op.origin, op.serial)
            for op in self._tape.ops
            if op.outputs and op.outputs[0].depends_on_weights and used.isdisjoint(op.outputs)
        ]

    def _nearest(self, escapes: list[Escape], culprits: set[str] | None) -> list[Escape]:
        """The reads on the last line that can account for all the culprits."""
        lines: dict[object, list[Escape]] = {}
        for escape in reversed(escapes):
            lines.setdefault(escape.origin.line(), []).insert(0, escape)
        for group in lines.values():
            ops = ancestors(self._tape.ops, [escape.value for escape in group])
            if (culprits or set()) <= {op.outputs[0].name for op in ops if op.outputs}:
                return group
        return escapes


def _first(value: Value) -> Any:
    return dense(contents(value)).flatten()[0].item() if value.shape.numel() else None
