"""Derives each step of the backward again, and notes where the user's differs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import finite, rows
from gradaudit.tape.flags import Inquiries, Inquiry, bits_differ, may_differ, read_together
from gradaudit.tape.graph import Kind, Op, Tape, Value, Visibility, identity
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.tape.replay.backward import (
    BackwardPass,
    grad_sources,
    local_backward,
    observed_grad_at,
    up_to_observed_grads,
    zeros,
)
from gradaudit.tape.replay.forward import ReplayError
from gradaudit.tape.replay.point import Point


@dataclass
class Rederivation:
    tape: Tape
    gradients: LoadedOnUse[Value] = field(default_factory=LoadedOnUse)  # along autograd's graph
    suspects: list[Value] = field(default_factory=list)  # differences worth a closer look
    breaks: list[Op] = field(default_factory=list)  # they withhold some gradient
    failed: dict[Op, ReplayError] = field(default_factory=dict)
    unknown: set[Value] = field(default_factory=set)

    def backward_through(self, ops: list[Op], point: Point) -> BackwardPass:
        """Repeat the part of the backward pass that ends with these operations."""
        backward = local_backward(point)
        for root, seed in self.tape.seeds.items():
            backward.add(root, point.precision.cast(seed))
        return backward.finish(up_to_observed_grads(ops))

    def expected(self, value: Value, point: Point) -> Tensor:
        """What the gradients observed just downstream imply for this value."""
        gradient = self.backward_through(grad_sources(value), point).take(value)
        return zeros(value, point) if gradient is None else gradient

    def residual(self, value: Value, point: Point) -> Tensor:
        applied, expected = observed_grad_at(value, point), self.expected(value, point)
        return finite(-expected if applied is None else applied - expected)


class _Literal(Point):
    """As close to autograd's own arithmetic as can be, so that most comparisons are exact."""

    is_literal = True


def rederive(tape: Tape) -> Rederivation:
    result, backward = Rederivation(tape), local_backward(_Literal())
    handles, keep = result.gradients.handles, tape.store.budget.keep
    inquiries = Inquiries(tape.store.budget.most_elements_in_doubt())
    differing: dict[Value, bool] = {}
    for root, seed in tape.seeds.items():
        backward.add(root, Precision.SINGLE.cast(seed))
    for call in tape.function_calls:
        if call.visibility is Visibility.COMPILED:
            backward.unknown.update(call.inputs)
    for value, expected in backward.run(tape.live):
        if value.op is not None and value.op.kind is not Kind.VIEW:
            if value.grad_observed and value.stored_grad is not None:
                handles[value] = value.stored_grad
            elif not value.grad_observed and expected is not None:
                handles[value] = keep(expected)
        if not value.grad_observed or value in backward.unknown:
            continue
        # An addition hands on the very tensor that it got.
        if expected is None or not (value.stored_grad and value.stored_grad.has_loaded(expected)):
            inquiries.start(_compare(value, expected, differing))
    inquiries.finish()
    result.suspects = [value for value, differs in differing.items() if differs]
    withheld = [(op, g) for op, held in backward.withheld.items() for g in held.values()]
    is_held = read_together([gradient for _, gradient in withheld])
    result.breaks = list(dict.fromkeys(op for op, _ in compress(withheld, is_held)))
    for op in result.breaks:
        if op.func is identity:  # autograd may have no derivative for what came before it
            for value, held in backward.withheld[op].items():
                handles.setdefault(value, keep(held))
    result.failed, result.unknown = backward.failed, backward.unknown
    return result


def _compare(value: Value, expected: Tensor | None, differing: dict[Value, bool]) -> Inquiry[None]:
    differing[value] = True  # entered now, to keep the order of the backward
    differing[value] = not (yield from _close(value.observed_grad, expected))


def _close(applied: Tensor | None, expected: Tensor | None) -> Inquiry[bool]:
    """A quick test that clears the common case. What fails it is judged with care."""
    if applied is None or expected is None:
        present = expected if applied is None else applied
        return present is None or not (yield present)
    if applied.shape != expected.shape:
        return False
    if not (yield may_differ(applied, expected)):
        return True
    rounding = eps(applied.dtype)
    allowance = (1 if is_low_precision(rounding) else thresholds.ROUNDINGS_OF_A_KERNEL) * rounding
    for ours, theirs in zip(_in_parts(expected), _in_parts(applied), strict=True):
        magnitude = ours.abs()
        magnitude += magnitude.mean(1, keepdim=True)
        if (yield torch.le((theirs - ours).abs(), magnitude.mul_(allowance)).logical_not_()):
            return not (yield bits_differ(applied, expected))  # the same NaN on both sides
    return True


def _in_parts(gradient: Tensor) -> Sequence[Tensor]:
    """Whole rows. That of a large embedding would otherwise be copied three times over."""
    table = rows(gradient)
    if table.numel() <= thresholds.ELEMENTS_IN_DOUBT[1]:
        return [table]
    return torch.split(table, thresholds.ELEMENTS_IN_DOUBT[1] // table.shape[1] + 1)
