"""Shakes the weights, and finds elements that carry gradient yet fail to follow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.numerics import thresholds
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import moved_by_a_share
from gradaudit.numerics.tensors import (
    computable,
    dense,
    is_large_on_host,
    like_layout,
)
from gradaudit.tape import operators
from gradaudit.tape.flags import Flag, Inquiry, are_alike, side_by_side
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.replay.derivatives import jvp
from gradaudit.tape.replay.forward import ReplayError, contents, replay, run
from gradaudit.tape.replay.point import Point

_STUCK_BY_CHANCE = 1 / 16  # up to this share of a tensor, elements are first pushed on their own

_DEFINED_EVERYWHERE = operators.EXACT | operators.LINEAR | {"tanh", "sigmoid", "silu", "gelu"}
_VECTORISED = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

Carrying = Mapping[Value, Tensor]
"""For each value that has any, a tensor that is nonzero where it carries gradient."""


class Stuck:
    """Elements of an operation's first output that stay put while their inputs move."""

    def __init__(
        self, op: Op, operands: list[int], mask: Tensor, predicted: Tensor, widespread: bool
    ) -> None:
        self.op = op
        self.operands = operands  # the inputs that were moved
        # Most of the elements that should have moved, however hard they are pushed.
        self.widespread = widespread
        self._mask, self._predicted = StoredTensor(mask), StoredTensor(predicted)

    def keep_within(self, budget: MemoryBudget) -> None:
        self._mask, self._predicted = budget.keep(self.mask), budget.keep(self.predicted)

    @property
    def mask(self) -> Tensor:
        return self._mask.load()

    @property
    def predicted(self) -> Tensor:
        """The change that the derivative promised."""
        return self._predicted.load()

    @property
    def value(self) -> Value:
        return self.op.outputs[0]


def shaken_replay(
    analysis: Analysis, ops: Sequence[Op] | None = None, moves: Mapping[Value, Tensor] | None = None
) -> Iterator[tuple[Op, list[Tensor], list[Tensor]]]:
    """The forward pass with every decision frozen, and all weights moved at random or as given."""

    def moved(value: Value) -> Tensor | None:
        if moves is None:
            return _shaken(value) if value.name else None
        return _moved(value, moves[value]) if value in moves else None

    ops = analysis.tape.live if ops is None else ops
    return replay(ops, moved, Precision.RECORDED, repair=partial(_keep_moving, analysis))


def unmoved(op: Op, outputs: list[Tensor]) -> Inquiry[Tensor | None]:
    """The elements of the first output that a shaken replay left as they were, if any."""
    new, old = outputs[0], contents(op.outputs[0])
    if is_large_on_host(new) and new.dtype in _VECTORISED and are_alike(new, old):
        # On the host a comparison is vectorised only if its result has the operands' own dtype.
        ones = torch.eq(new, old, out=torch.empty_like(new))
        return ones.bool() if ones.sum() else None
    mask = new == old
    return mask if (yield mask) else None


def stuck_elements(
    op: Op, inputs: list[Tensor], together: Tensor | None, carrying: Carrying
) -> Inquiry[list[Stuck]]:
    """What is stuck in one step of a shaken replay. ``together`` is what ``unmoved`` found."""
    if not may_round(op):
        return []
    if (together is None and not may_absorb_alone(op)) or op.outputs[0] not in carrying:
        return []
    moving, gradient = _moving(op, inputs), carrying[op.outputs[0]]

    def try_alone(operands: list[int]) -> Inquiry[Stuck | None]:
        mask = together
        if operands != moving:
            mask = yield from unmoved(op, [output_with(op, operands, inputs)])
        return None if mask is None else (yield from _probe(op, operands, inputs, mask, gradient))

    groups = yield from operand_groups(op, inputs)
    judged = [operands for operands in groups if all(is_judged(op.inputs[n]) for n in operands)]
    return list(filter(None, (yield from side_by_side(map(try_alone, judged)))))


def may_round(op: Op) -> bool:
    """If not, no single element can be stuck, and only the result as a whole needs a look."""
    return op.kind is Kind.COMPUTE and op.traits.name not in operators.EXACT


def may_absorb_alone(op: Op) -> bool:
    """Whether one operand may be lost although the result moves."""
    return op.traits.name in operators.ADDITIONS or op.traits.name in operators.BIASED_PRODUCTS


def changes_of(op: Op, operands: list[int], inputs: list[Tensor]) -> list[Tensor | None]:
    """How far these operands are from their recorded values; None for the other inputs."""
    changes: list[Tensor | None] = [None] * len(inputs)
    for n in operands:
        new, old = dense(inputs[n]), dense(contents(op.inputs[n]))
        changes[n] = Precision.SINGLE.cast(new) - computable(old)
    return changes


def output_with(op: Op, operands: list[int], inputs: list[Tensor]) -> Tensor:
    """The first output when only these operands leave their recorded values."""
    given = [inputs[n] if n in operands else contents(v) for n, v in enumerate(op.inputs)]
    return run(op, given, Precision.RECORDED)[0]


def operand_gradients(stuck: Stuck, gradient: Tensor, analysis: Analysis) -> dict[Value, Tensor]:
    """Return what a gradient at the stuck value sends to the operands that it has erased."""
    backward = analysis.backward_pass(Point(), {stuck.value: gradient}).finish([stuck.op])
    operands = {stuck.op.inputs[n] for n in stuck.operands}
    return {value: g for value in operands if (g := backward.take(value)) is not None}


def is_judged(value: Value) -> bool:
    return (
        value.depends_on_weights
        and value.dtype.is_floating_point
        and value.is_strided
        and 0 not in value.shape
    )


def _moving(op: Op, inputs: list[Tensor]) -> list[int]:
    return [
        n
        for n, value in enumerate(op.inputs)
        if value.depends_on_weights and 0 not in value.shape and not value.is_recorded_as(inputs[n])
    ]


def operand_groups(op: Op, inputs: list[Tensor]) -> Inquiry[list[list[int]]]:
    """An addend can be absorbed by another that does move, so each is tried alone."""
    name, moving = op.traits.name, _moving(op, inputs)
    if name in operators.ADDITIONS and len(moving) > 1:
        return [[n] for n in moving]
    if name in operators.BIASED_PRODUCTS and len(op.inputs) == 3:
        bias = 2 if name == "convolution" else 0
        factors = [n for n in moving if n != bias]
        if bias in moving and factors and (yield _dominates(op.inputs[bias], op.outputs[0])):
            return [factors]
    return [moving] if moving else []


def _dominates(bias: Value, output: Value) -> Flag:
    if output.dtype.is_complex:
        return False
    low, high = contents(output).aminmax()
    return thresholds.EQUAL_WITHIN * contents(bias).abs().max() >= torch.maximum(-low, high)


def _probe(
    op: Op, operands: list[int], inputs: list[Tensor], mask: Tensor, gradient: Tensor
) -> Inquiry[Stuck | None]:
    """``mask`` holds the elements that one move of these operands has left as they were."""
    recorded, traits = contents(op.outputs[0]), op.traits
    carries = gradient.bool()  # twice as quick as a comparison with zero
    mask = mask & carries
    if traits.pointwise:  # a zero among healthy neighbours is masked out, or has underflown
        is_nonzero = computable(recorded).bool()
        mask &= is_nonzero | ~is_nonzero.any()
    if not (yield mask):
        return None
    start = [contents(value) for value in op.inputs]
    if traits.pointwise and is_large_on_host(mask) and _are_chance(op, operands, inputs, mask):
        return None
    changes = changes_of(op, operands, inputs)

    def surviving(pushes: list[Tensor | None], factor: float) -> Tensor:
        """Take the elements that this push frees out of the mask, and return the mask."""
        pushed = [
            x if push is None else (computable(x) + factor * push).to(x.dtype)
            for x, push in zip(start, pushes, strict=True)
        ]
        with suppress(ReplayError):  # a push that leaves the domain frees no element
            mask.logical_and_(output_with(op, operands, pushed) == recorded)
        return mask

    surviving(changes, -1)
    if not (yield surviving([_magnitude(change) for change in changes], 1)):
        return None
    predicted = jvp(op, start, changes)
    should_move = carries & (predicted != 0) & predicted.isfinite()
    mask &= should_move
    is_left, widespread = yield [mask, 2 * mask.count_nonzero() >= should_move.count_nonzero()]
    if not is_left:
        return None
    erased = None
    if widespread and traits.name in operators.LINEAR:
        # A constant may be only just large enough; then all of the operand is lost in it.
        cleared = [torch.zeros_like(x) if n in operands else x for n, x in enumerate(start)]
        erased = mask & (output_with(op, operands, cleared) == recorded)
    hard = [_at_least_typical(change) for change in changes]
    factors = (thresholds.HARD_PUSH, -thresholds.HARD_PUSH)
    for pushes, factor in product((hard, list(map(_magnitude, hard))), factors):
        surviving(pushes, factor)
    erases_more = erased is not None and erased.count_nonzero() > mask.count_nonzero()
    is_left, is_erased = yield [mask, erases_more]
    if erased is not None and is_erased:
        return Stuck(op, operands, erased, predicted, widespread=False)
    return Stuck(op, operands, mask, predicted, widespread) if is_left else None


def _are_chance(op: Op, operands: list[int], inputs: list[Tensor], mask: Tensor) -> bool:
    """Whether a few stuck elements all come free, which spares a push of millions of others."""
    if op.random or mask.count_nonzero() > _STUCK_BY_CHANCE * mask.numel():
        return False
    places = mask.nonzero(as_tuple=True)

    def picked(tensor: Tensor) -> Tensor:
        return dense(tensor).expand(mask.shape)[places] if tensor.dim() else tensor

    start = [picked(contents(value)) for value in op.inputs]
    changes = {n: Precision.SINGLE.cast(picked(inputs[n])) - computable(start[n]) for n in operands}
    stuck = torch.zeros_like(places[0], dtype=torch.bool)
    for change in changes.values():
        stuck |= change != 0
    try:
        # Not the recorded result: a kernel may round the tail of a vector in another way.
        before = run(op, start, Precision.RECORDED)[0]
        for push in (torch.neg, torch.abs):
            pushed = list(start)
            for n, change in changes.items():
                pushed[n] = (computable(start[n]) + push(change)).to(start[n].dtype)
            stuck &= run(op, pushed, Precision.RECORDED)[0] == before
    except ReplayError:
        return False
    return not stuck.any()


def _magnitude(change: Tensor | None) -> Tensor | None:
    return None if change is None else change.abs()


def _at_least_typical(change: Tensor | None) -> Tensor | None:
    """Among millions of changes, some are tiny by chance."""
    if change is None:
        return None
    size = change.abs()
    largest = size.max()  # so that the squares neither underflow nor overflow
    typical = largest * (size / largest).norm() / size.count_nonzero().sqrt()
    return change.sign() * size.clamp(min=typical.nan_to_num(0))


def _shaken(value: Value) -> Tensor:
    data = contents(value)
    if not data.numel():
        return data
    pattern = draw(data, value.op.index if value.op else 0, away_from_zero=True)
    if data.is_complex():
        pattern = torch.complex(pattern, pattern.roll(1))
    wide = moved_by_a_share(data, pattern, thresholds.SHAKE_SHARE)
    return like_layout(wide.to(data.dtype), data)


def _moved(value: Value, move: Tensor) -> Tensor:
    data = contents(value)
    wide = Precision.SINGLE.cast(dense(data)) + move
    return like_layout(wide.to(data.dtype), data)


def _keep_moving(analysis: Analysis, op: Op, outputs: list[Tensor] | None) -> list[Tensor] | None:
    """Where the shake cannot get through, start it afresh, so that what follows is still tried."""
    hidden = op.kind is Kind.EXIT and op.function_call in analysis.black_boxes
    if outputs is None and op.traits.derivative_trusted:  # the others are measured
        analysis.mark_not_replayable(op, ReplayError("it fails when the weights move"))
    if outputs is None or hidden:
        return [_shaken(v) if v.depends_on_weights else contents(v) for v in op.outputs]
    if op.kind is Kind.COMPUTE and not _is_defined_everywhere(op):
        for n, (value, tensor) in enumerate(zip(op.outputs, outputs, strict=False)):
            if not value.consumers or not is_judged(value):
                continue
            # Elsewhere the repair costs less than the read that would spare it.
            if not is_large_on_host(tensor) or computable(tensor).sum().isnan():
                outputs[n] = torch.where(tensor.isnan(), _shaken(value), tensor)
    return outputs


def _is_defined_everywhere(op: Op) -> bool:
    name = op.traits.name
    return name in _DEFINED_EVERYWHERE or (name == "pow" and op.args[1] in (2, 3))
