"""Finds dependence that left the tape: through .item(), NumPy or a raw pointer.

Whatever comes back looks like a constant. So call the real loss with moved weights, and see
whether any constant moves with them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import DETACHED, Cause
from gradaudit.auditing.changed_constants import (
    Change,
    applied_if,
    changes_between,
    python_numbers,
    real_part,
    same_program,
)
from gradaudit.auditing.loss import Direction, Loss
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import dot, norm
from gradaudit.numerics.tensors import dense
from gradaudit.report.failures import logger, raise_if_out_of_memory
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Escape, Kind, Op, Tape, Value, ancestors, lies_within
from gradaudit.tape.memory.spill import DiskFullError
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.forward import contents, replay
from gradaudit.tape.replay.point import Point

_RERUN_STEP_16_BITS, _RERUN_STEP = 2.0**-3, 2.0**-9  # of a tensor's RMS: some ten roundings or more
_RERUN_SHRINK_16_BITS, _RERUN_SHRINK = 4, 64  # a second, smaller step tells a slope from a jump
_RERUN_RETRIES = 2  # with smaller steps, where a step leaves the loss's domain
_MOST_LINES_TRIED = 8  # past this a finding may name a later read; its verdict stands
_MOST_CHANGES_TRIED_ALONE = 4  # enough for the size of what cancels
_LARGEST_CANCELLED_SHARE = 0.1  # of the separate effects: the most that rounding can leave
_LARGEST_GROSS_SHARE = 0.02  # likewise, of the products within one effect
_ROUNDINGS_OF_A_CONSTANT = 100  # a constant from outside may have been through a long computation

T = TypeVar("T")
_NOT_REPEATABLE = (
    "the loss as a whole: loss_fn gave another value when called again with the same weights and "
    "random state; it must use the same batch on every call, and the same draws from any "
    "generator of its own"
)


class _RerunFailedError(UncheckedError):
    """The user's loss raised an exception when it was called again."""


def check_by_rerunning(analysis: Analysis) -> Iterator[Cause]:
    if analysis.loss is not None:
        yield from _RerunCheck(analysis.loss, analysis).causes()


class _RerunCheck:
    def __init__(self, loss: Loss, analysis: Analysis) -> None:
        self._loss, self._analysis, self._tape = loss, analysis, analysis.tape
        dtypes = {v.dtype for op in self._tape.live for v in op.outputs if v.depends_on_weights}
        self._rounding = max(map(eps, dtypes), default=eps(torch.float32))
        self._step, self._shrink = _RERUN_STEP, _RERUN_SHRINK
        if is_low_precision(self._rounding):
            self._step = _RERUN_STEP_16_BITS
            self._shrink = _RERUN_SHRINK_16_BITS

    def causes(self) -> Iterator[Cause]:
        tape, direction = self._tape, self._direction(seed=0)
        if self._repeats_itself(direction):
            return
        other = self._within_domain(lambda: self._rerun(direction, self._step))
        changes = list(changes_between(tape, other))
        if not changes and same_program(tape, other):
            return
        if self._other_loss(self._rerun({}, 0.0)):
            raise UncheckedError(_NOT_REPEATABLE)
        lines: dict[object, list[Change]] = {}
        for change in self._real(changes):
            escapes = self._escapes_for(change)
            lines.setdefault(escapes[-1].origin.line() if escapes else None, []).append(change)
        for group in lines.values():
            cause = None
            with self._analysis.unchecked.guard("paths outside autograd"):
                cause = self._within_domain(partial(self._judge, group))
            if cause is not None:
                yield cause

    def _repeats_itself(self, direction: Direction) -> bool:
        products = self._analysis.moved_products
        try:
            return self._loss.repeats_itself(direction, self._step, products)
        except Exception as error:  # the recorded call will meet it again, and deal with it
            raise_if_out_of_memory(error)
            return False
        finally:
            products.clear()

    def _within_domain(self, attempt: Callable[[], T]) -> T:
        """Try again with smaller steps while the loss fails. What still fails is unchecked."""
        usual = self._step
        try:
            for _ in range(_RERUN_RETRIES):
                with suppress(_RerunFailedError):
                    return attempt()
                self._step /= self._shrink
            return attempt()
        finally:
            self._step = usual

    def _real(self, changes: Iterable[Change]) -> list[Change]:
        """The changes of real numbers, outside the Functions that were measured whole."""
        outside = (c for c in changes if not lies_within(c.op, self._analysis.black_boxes))
        return [change for change in map(real_part, outside) if change is not None]

    def _judge(self, group: list[Change]) -> Cause | None:
        ops = {change.op for change in group}
        escapes = list(dict.fromkeys(e for change in group for e in self._escapes_for(change)))
        escapes = self._feeding(ops, escapes)
        shift = self._smooth_shift(ops, escapes)
        if shift is None:
            return None
        direction = self._direction(0, escapes)
        only = None
        if len(direction) <= thresholds.MOST_PARAMETERS_TRIED_ALONE:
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
        if len(lines) < 2:
            return escapes
        for line in lines[-_MOST_LINES_TRIED:]:
            try:
                changes = changes_between(self._tape, self._rerun({}, 0.0, line))
                if any(change.op in ops for change in changes):
                    feeding.add(line)
            except _RerunFailedError:  # so something depends on the number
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
            near = self._shift(ops, direction, self._step / self._shrink)
            slope, turns = (ahead - behind) / 2, ahead * behind < 0
            if near and slope and ahead * behind > 0:
                # Curvature can win at the long step that 16 bits need. Both sides cancel it.
                near_behind = self._shift(ops, direction, -self._step / self._shrink)
                near, turns = (near - near_behind) / 2, near * near_behind < 0
            if (
                turns
                and 1 / thresholds.DOMINANCE < self._shrink * near / slope < thresholds.DOMINANCE
            ):
                return slope
        return None

    def _shift(self, ops: set[Op], direction: Direction, step: float) -> float:
        """What the moved constants alone do to the loss; 0 if rounding explains it."""
        changes = changes_between(self._tape, self._rerun(direction, step))
        moved = self._real(change for change in changes if change.op in ops)
        if not moved:
            return 0.0
        base = self._replayed_loss([applied_if(change, False) for change in moved])
        shift = self._replayed_loss(moved) - base
        gross_share = _ROUNDINGS_OF_A_CONSTANT * self._rounding
        floor = thresholds.FLOAT64_NOISE * abs(base)
        floor += self._gross(moved) * min(_LARGEST_GROSS_SHARE, gross_share)
        if len(moved) > 1:
            # Uses that cancel, as in a log-sum-exp, leave only the constants' own rounding.
            separate = sum(
                abs(self._replayed_loss([applied_if(c, c is one) for c in moved]) - base)
                for one in moved[:_MOST_CHANGES_TRIED_ALONE]
            )
            share = thresholds.ROUNDINGS_OF_A_DIFFERENCE * self._rounding / abs(step)
            floor += separate * min(_LARGEST_CANCELLED_SHARE, share)
        return shift if abs(shift) > floor else 0.0

    def _gross(self, changes: list[Change]) -> float:
        """The size of the products that a change's first-order effect sums over."""
        total = 0.0
        for change in changes:
            value = change.op.outputs[0]
            if value.stored_grad is not None:
                ends = [self._output(applied_if(change, wanted)) for wanted in (False, True)]
                total += norm(dot(value.stored_grad.load(), ends[1] - ends[0]))
        return total

    def _output(self, change: Change) -> Tensor:
        op = _edited(change)
        moved = {v: change.tensors.get(v, contents(v)) for v in op.inputs}
        return next(replay([op], moved, Precision.DOUBLE, start={op}))[2][0]

    def _replayed_loss(self, changes: Sequence[Change]) -> float:
        edited = {change.op: _edited(change) for change in changes}
        ops = [edited.get(op) or _drawing_again(op) for op in self._tape.live]
        moved = {value: tensor for change in changes for value, tensor in change.tensors.items()}
        total = 0.0
        for op, _, outputs in replay(ops, moved, Precision.DOUBLE, start=set(edited.values())):
            value = op.outputs[0]
            gradient = self._tape.seeds.get(value)
            if op.kind is Kind.ENTER and op.function_call in self._analysis.black_boxes:
                gradient = value.observed_grad  # the replay cannot pass through it
            if gradient is not None:
                total += float(dot(gradient, outputs[0]).sum())
        return total

    def _direction(self, seed: int, escapes: Sequence[Escape] | None = None) -> Direction:
        """Signs for moving the weights: those that move the escaped values most, where known."""
        tape = self._tape
        seen = tape.escapes if escapes is None else escapes
        marks = {escape.value: self._mark(escape.value, seed) for escape in seen}
        gradients = (
            BackwardPass(Point(), marks).weights(ancestors(tape.ops, marks)) if marks else ()
        )
        keep = tape.store.budget.keep
        signs = {name: keep(g.sgn()).load for name, g in gradients if g is not None and g.any()}
        if escapes and signs:
            return signs
        return {
            name: signs[name]
            if name in signs
            else partial(draw, tensor, seed_of(seed, n), away_from_zero=True)
            for n, (name, tensor) in enumerate(self._loss.parameters.items())
        }

    def _mark(self, value: Value, seed: int) -> Tensor:
        pattern = draw(value, seed + (value.op.index if value.op else 0), away_from_zero=True)
        return (pattern if seed else pattern.abs()).to(Precision.SINGLE.dtype(value.dtype))

    def _rerun(
        self,
        direction: Direction,
        step: float,
        tampered_line: tuple[str, int] | None = None,
    ) -> Tape:
        try:
            return self._loss.rerun(direction, step, self._tape.raw_writes, tampered_line)
        except DiskFullError:
            raise
        except Exception as error:  # it ran at the audited point, so the move left its domain
            raise_if_out_of_memory(error)
            logger.debug("loss_fn failed when it was called again", exc_info=error)
            if not direction:
                raise _RerunFailedError(_NOT_REPEATABLE) from error
            raise _RerunFailedError(
                "paths outside autograd: loss_fn fails when the weights move a little "
                f"({type(error).__name__}), or when it is called again"
            ) from error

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
            numbers.update(value.recorded.flatten()[: thresholds.NUMBERS_COMPARED].tolist())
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


def _edited(change: Change) -> Op:
    return replace(_drawing_again(change.op), args=change.twin.args, kwargs=change.twin.kwargs)


def _drawing_again(op: Op) -> Op:
    """A constant may set the scale of a random draw, so the recorded numbers will not do."""
    return op if op.random is None else replace(op, draws_again=True)


def _first(value: Value) -> Any:
    return dense(contents(value)).flatten()[0].item() if value.shape.numel() else None
