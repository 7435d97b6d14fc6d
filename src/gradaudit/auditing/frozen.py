"""Finds values that rounding has made constant, whatever arithmetic did it.

A value is frozen if the shake leaves all of it bit-identical. That is a fault if its own gradient
predicts a change far above its resolution. No operation need be recognised for this, so it finds
``(C + w).sum() - n * C`` as it finds ``frac(C + w)``.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.saturation import is_magnified, is_on_a_tail, value_is_on_a_tail
from gradaudit.auditing.shake import (
    Stuck,
    changes_of,
    operand_groups,
    output_with,
    shaken_replay,
)
from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import read_numbers
from gradaudit.numerics.noise import eps, is_significant
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import dot, rms, rms_on_device
from gradaudit.numerics.tensors import computable, dense, is_large_on_host, is_plain
from gradaudit.tape.flags import Flag, Inquiries, Inquiry, answered_now, bits_differ
from gradaudit.tape.graph import Kind, Op, Tape, Value, ancestors, lies_within
from gradaudit.tape.operators import REARRANGEMENTS
from gradaudit.tape.replay.backward import zeros
from gradaudit.tape.replay.derivatives import jvp, vjp
from gradaudit.tape.replay.forward import ReplayError, contents
from gradaudit.tape.replay.jitter import GradientJitter
from gradaudit.tape.replay.point import Point

# Shares of the shake, for a term so near the end of a flat region that the shake leaves it.
_GENTLER_PUSHES = (1 / 4, 1 / 32, 1 / 256)


class FrozenValues:
    """Fed with the steps of a shaken replay, in any order, it keeps what did not move."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._moves: dict[Value, dict[Value, Tensor]] = {}
        self._like_their_inputs: set[Value] = set()

    def follows_its_inputs(self, op: Op) -> bool:
        """Whether the step can be judged without a look at its result. If so, it is noted."""
        follows = op.traits.name in REARRANGEMENTS and op.outputs[0].dtype is op.inputs[0].dtype
        if follows and op.outputs[0].depends_on_weights and op.outputs[0].shape.numel():
            self._like_their_inputs.add(op.outputs[0])
        return follows

    def observe(
        self, op: Op, inputs: list[Tensor], outputs: list[Tensor], first_has_moved: bool
    ) -> Inquiry[None]:
        for value, tensor in list(zip(op.outputs, outputs, strict=False))[first_has_moved:]:
            if not value.depends_on_weights or not value.shape.numel():
                continue
            if not value.consumers and value not in self._tape.seeds:
                continue  # a side output, which no gradient reaches
            if value.stored is None:
                self._like_their_inputs.add(value)
            elif is_plain(tensor) and not (yield _changed(tensor, value.recorded)):
                moving = [n for n, source in enumerate(op.inputs) if source.depends_on_weights]
                moves = zip(op.inputs, changes_of(op, moving, inputs), strict=True)
                self._moves[value] = {source: move for source, move in moves if move is not None}

    @cached_property
    def changes(self) -> dict[Value, dict[Value, Tensor]]:
        """For each frozen value, in order, how far the inputs of its operation moved."""
        changes: dict[Value, dict[Value, Tensor]] = {}
        for op in self._tape.live if self._moves else ():
            for value in op.outputs:
                if value in self._moves:
                    moves = self._moves[value].items()
                    changes[value] = {v: move for v, move in moves if v not in changes}
                elif value in self._like_their_inputs and all(
                    source in changes for source in op.inputs if source.depends_on_weights
                ):
                    changes[value] = {}
        return changes


def gradients_at(
    frozen: FrozenValues, analysis: Analysis
) -> tuple[dict[Value, Tensor], list[Value]]:
    """The loss's derivative at each frozen value, and apart those at which it is zero for now."""
    if not frozen.changes:
        return {}, []
    tape, first = analysis.tape, next(iter(frozen.changes)).op
    assert first is not None
    backward = analysis.pass_from_loss(tape.seeds)
    if analysis.looks_ahead:
        backward.gross = dict.fromkeys(frozen.changes, 0.0)
    found, dormant = {}, []
    for value, gradient in backward.run([op for op in tape.live if op.index >= first.index]):
        if value not in frozen.changes or gradient is None:
            continue
        assert value.op is not None
        if lies_within(value.op, analysis.black_boxes):  # those are measured
            continue
        if gradient.any():
            found[value] = gradient
        elif not torch.as_tensor(backward.gross.get(value, 1.0)).any():  # else its parts cancel
            dormant.append(value)
    return dict(reversed(found.items())), dormant[::-1]


def erasing_operations(
    frozen: FrozenValues, gradients: Mapping[Value, Tensor], analysis: Analysis
) -> Iterator[Stuck]:
    """For each value that is frozen against its gradient, where the movement was lost."""
    # A cheap upper bound on the change of the loss that each value's gradient predicts.
    bounds: dict[Value, float] = {}
    operations, budget = 0, thresholds.PASSES_TO_FOLLOW_ALONE * len(analysis.tape.live)
    for value, gradient in gradients.items():
        bounds[value] = _bound(value, gradient, frozen, bounds, analysis)
        visible = thresholds.FAR_ABOVE_RESOLUTION * _resolution(value, gradient)
        if bounds[value] <= visible:
            continue
        if operations > budget:
            analysis.unchecked.mark("values that rounding erases: too many are constant to try")
            return
        test = _OwnGradientTest(value, gradient, analysis)
        operations += len(test.ops)
        bounds[value] = test.predicted_change()
        if bounds[value] > visible:
            is_erased = test.stays_frozen()
            if is_erased:
                yield from test.erasing_operations(frozen)
            # That settles all that follows from it too. But at the end of a tail it comes free by
            # so little that a later operation may still erase it.
            if is_erased or not value_is_on_a_tail(value, gradient != 0):
                bounds[value] = 0.0
        elif is_magnified(value, gradient, analysis.tape):
            yield from _erased_between_paths(value, gradient, frozen, analysis)


def _erased_between_paths(
    value: Value, gradient: Tensor, frozen: FrozenValues, analysis: Analysis
) -> Iterator[Stuck]:
    """Find a tail that is the difference of two paths, as in ``logsigmoid(x) - x``.

    Its slope is a few roundings of either path, which is no finding until the loss magnifies it.
    """
    if not value_is_on_a_tail(value, gradient != 0):
        return
    test = _OwnGradientTest(value, gradient, analysis)
    if test.predicted_change(counts_rounding=True) and test.stays_frozen():
        yield from test.erasing_operations(frozen)


def erased_in_zero_terms(frozen: FrozenValues, analysis: Analysis) -> Iterator[Stuck]:
    """Yield what is erased in terms that are exactly 0.0, though the shake did move them.

    Such a term lies near the end of a flat region, so it is tried with smaller pushes.
    """
    tape = analysis.tape
    if len(analysis.terms) == 1 and tape.total:
        return
    seeds = {
        part: zeros(part, Point()) + 1
        for term in analysis.terms
        if term.has_weight and term.value == 0
        for part in term.parts
        if part.in_autograd_graph and part not in frozen.changes
    }
    backward = analysis.backward_pass(Point(), seeds, approximated=analysis.black_boxes)
    at_weights = backward.weights(ancestors(tape.live, seeds) if seeds else [])
    if not any(gradient is not None and gradient.any() for _, gradient in at_weights):
        return  # as for hinges that are not active
    for part, seed in seeds.items():
        test = _OwnGradientTest(part, seed, analysis)
        if test.predicted_change() and any(map(test.stays_frozen, _GENTLER_PUSHES)):
            # A gentle push is also lost in honest rounding, so only a tail counts.
            yield from filter(is_on_a_tail, test.erasing_operations(frozen))


def _changed(new: Tensor, old: Tensor) -> Flag:
    if new.dtype != old.dtype or new.shape != old.shape or new.itemsize == 1:
        return bits_differ(new, old)
    # Here -0.0 is 0.0. On the host, torch.equal stops at the first difference.
    return not torch.equal(new, old) if is_large_on_host(new) else new != old


def _bound(
    value: Value,
    gradient: Tensor,
    frozen: FrozenValues,
    bounds: Mapping[Value, float],
    analysis: Analysis,
) -> float:
    op, changes = value.op, frozen.changes[value]
    assert op is not None
    bound = sum(bounds.get(source, 0.0) for source in set(op.inputs))
    if not changes:
        return bound
    try:
        passed = vjp(op, [gradient if v is value else None for v in op.outputs], Point())
    except ReplayError as error:
        analysis.mark_not_replayable(op, error)
        return bound
    for source, part in zip(op.inputs, passed, strict=True):
        if part is not None and source in changes:
            # The elements that matter may be stuck among others that move.
            move = changes[source].abs().clamp(min=rms(changes[source]))
            bound += float(dot(part.abs(), move).sum())
    return bound


def _resolution(value: Value, gradient: Tensor) -> float:
    """What one representable step of each element does to the loss."""
    step = Precision.DOUBLE.cast(contents(value)).abs() * eps(value.dtype)
    step = step.clamp(min=torch.finfo(value.dtype).tiny * eps(value.dtype))
    return float(dot(gradient.abs(), step).sum())


class _OwnGradientTest:
    """Moves the weights along one value's own gradient, which changes an honest value most."""

    def __init__(self, value: Value, gradient: Tensor, analysis: Analysis) -> None:
        self._value, self._gradient, self._analysis = value, gradient, analysis
        self.ops = ancestors(analysis.tape.live, [value])
        self._moves: dict[Value, Tensor] = {}

    def predicted_change(self, counts_rounding: bool = False) -> float:
        """Choose the move, and return the change of the loss that the gradient predicts for it.

        Unless ``counts_rounding`` is set, the rounding of paths that cancel, as in ``x / x``, is
        no gradient.
        """
        jittered = map(GradientJitter, range(0 if counts_rounding else thresholds.NOISE_SAMPLES))
        passes = [self._backward(point) for point in (Point(), *jittered)]
        changes: list[Tensor] = []

        def move(weight: Value, exact: Tensor, counts: Flag) -> Inquiry[None]:
            if (yield counts):
                # Weights that start near zero get a hard push, or 16 bits would absorb it honestly.
                least = thresholds.HARD_PUSH * thresholds.SMALLEST_WEIGHT_SCALE
                size = rms_on_device(dense(contents(weight))).clamp(min=least)
                self._moves[weight] = thresholds.SHAKE_SHARE * size * exact.sgn()
                changes.append(dot(exact, self._moves[weight]).sum())

        inquiries = Inquiries(self._analysis.tape.store.budget.most_elements_in_doubt())
        for results in zip(*passes, strict=True):
            weight, exact = results[0]
            if weight.name is not None and exact is not None:
                samples = [zeros(weight, Point()) if g is None else g for _, g in results]
                counts = counts_rounding or is_significant(samples)
                inquiries.start(move(weight, exact, counts), exact.numel())
        inquiries.finish()
        return sum(read_numbers(changes))

    def stays_frozen(self, share: float = 1.0) -> bool:
        """Push both ways by a share of the move. If the value stays, that becomes the move."""
        carries = self._gradient != 0
        recorded = computable(contents(self._value))
        for sign in (1, -1):
            moves = {weight: sign * share * move for weight, move in self._moves.items()}
            for op, _, outputs in shaken_replay(self._analysis, self.ops, moves):
                if op is self._value.op:
                    new = computable(outputs[op.outputs.index(self._value)])
                    if (carries & (new != recorded)).any():
                        return False
        self._moves = {weight: share * move for weight, move in self._moves.items()}
        return True

    def erasing_operations(self, frozen: FrozenValues) -> list[Stuck]:
        """The operations before the value that ignore an operand which moves."""
        carrying = {v: g != 0 for v, g in self._backward(Point()) if g is not None}
        found: list[Stuck] = []
        last_resort = []
        for op, inputs, _ in shaken_replay(self._analysis, self.ops, self._moves):
            value = op.outputs[0]
            if op.kind is not Kind.COMPUTE or value not in carrying:
                continue
            for operands in answered_now(operand_groups(op, inputs)):
                changes = changes_of(op, operands, inputs)
                if not any(change is not None and change.any() for change in changes):
                    continue
                predicted = jvp(op, [contents(source) for source in op.inputs], changes)
                should_move = carrying[value] & (predicted != 0)
                stuck = Stuck(op, operands, should_move, predicted, widespread=True)
                moved = computable(output_with(op, operands, inputs)) != computable(contents(value))
                if should_move.any() and not (should_move & moved).any():
                    found.append(stuck)
                elif frozen.changes.get(value):
                    last_resort.append(Stuck(op, operands, carrying[value], predicted, True))
        # An honest layer further back may absorb a small addend too.
        return [stuck for stuck in found if stuck.value in frozen.changes] or found or last_resort

    def _backward(self, point: Point) -> Iterator[tuple[Value, Tensor | None]]:
        analysis = self._analysis
        seeds = {self._value: self._gradient}
        return analysis.backward_pass(point, seeds, approximated=analysis.black_boxes).run(self.ops)
