"""The numbers from Python that a recorded loss uses, and whether it depends on them."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot
from gradaudit.tape.graph import Escape, Op, Value
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.forward import contents, run
from gradaudit.tape.replay.point import Point

Site = Hashable  # a place in the code


@dataclass(frozen=True)
class Constant:
    """Numbers from Python that an operation uses: one argument, or a new tensor's first ones."""

    op: Op
    argument: int | str | None
    numbers: list[float]

    @property
    def site(self) -> Site:
        return self.op.origin.instruction(), self.op.traits.name, self.argument


def constants_of(op: Op) -> list[Constant]:
    if not any(value.continuous for value in op.outputs):
        return []  # a threshold only decides
    if op.traits.name == "lift_fresh":
        found = [Constant(op, None, first_numbers(op.inputs[0]))]
    else:
        arguments: list[tuple[int | str, object]] = [*enumerate(op.args), *op.kwargs.items()]
        found = [Constant(op, key, [item]) for key, item in arguments if isinstance(item, float)]
    return [c for c in found if c.numbers and all(map(math.isfinite, c.numbers))]


def first_numbers(value: Value) -> list[float]:
    if not value.dtype.is_floating_point or not value.is_strided:
        return []
    return contents(value).flatten()[: thresholds.NUMBERS_COMPARED].tolist()


def reads_that_count(uses: dict[Escape, list[Constant]], view: TapeView) -> list[Escape]:
    """Leave out the numbers whose uses cancel, as a maximum that is taken away and added again."""
    if not uses:
        return []
    results = {constant.op.index for own in uses.values() for constant in own}
    gradients = _gradients_at(results, view)
    counting = []
    for escape, constants in uses.items():
        changes = [
            dot(gradients[constant.op.index], _change_by(constant))
            for constant in constants
            if constant.op.index in gradients
        ]
        net = abs(sum(float(change.sum()) for change in changes))
        gross = sum(float(change.abs().sum()) for change in changes)
        rounding = thresholds.ROUNDINGS_OF_A_SUM * eps(escape.value.dtype)
        is_drawn_with = any(c.op.traits.seeded for c in constants)  # a replay repeats the draw
        if is_drawn_with or net > max(thresholds.SAME_GRADIENT_WITHIN, rounding) * gross:
            counting.append(escape)
    return counting


def _gradients_at(operations: set[int], view: TapeView) -> dict[int, Tensor]:
    """Return the loss's derivative at these operations' results, as if they came from weights."""
    tape = view.derive().tape
    try:
        for op in tape.live:
            if op.index in operations or any(value.depends_on_weights for value in op.inputs):
                for value in op.outputs:
                    value.depends_on_weights = value.continuous
        ops = [op for op in tape.live if op.index >= min(operations)]
        return {
            value.op.index: gradient
            for value, gradient in BackwardPass(Point(), tape.seeds).run(ops)
            if gradient is not None and value.op and value.op.index in operations
        }
    finally:
        tape.unlink()


def _change_by(constant: Constant) -> Tensor:
    """Return how the operation's result changes when the constant grows by a small share."""
    op, factor = constant.op, 1 + thresholds.JVP_STEP
    inputs = list(map(contents, op.inputs))
    if constant.argument is None:
        scattered = draw(inputs[0], op.index).abs() if inputs[0].dim() else 1.0
        return Precision.SINGLE.cast(inputs[0]) * scattered * thresholds.JVP_STEP
    args, kwargs = list(op.args), dict(op.kwargs)
    arguments = args if isinstance(constant.argument, int) else kwargs
    arguments[constant.argument] *= factor  # type: ignore[index]
    moved = replace(op, args=tuple(args), kwargs=kwargs)
    return torch.sub(*(run(each, inputs, Precision.DOUBLE)[0] for each in (moved, op)))
