"""Tells an honest formula in its flat region from a term that hides in one.

A trained model drives its activations and losses far out on their tails. There the value rounds to
a constant, while autograd still passes on the little slope that is left. That is a rounding error
like any other, unless the loss is built to make something of it.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.shake import Stuck, operand_gradients
from gradaudit.auditing.terms import Term
from gradaudit.numerics import thresholds
from gradaudit.numerics.black_box import BlackBox
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.probes import slopes_along
from gradaudit.numerics.reductions import dot, mostly
from gradaudit.numerics.tensors import computable, dense
from gradaudit.tape.graph import Kind, Op, Tape, Value, ancestors
from gradaudit.tape.operators import EXACT, LINEAR, PRODUCTS
from gradaudit.tape.replay.forward import ReplayError, contents, run
from gradaudit.tape.replay.point import Point

_START_OF_TAILS = 2.0  # the earliest, that of erf in bfloat16, is flat from here on
# Adam takes a whole step along a gradient of any size, down to its default epsilon.
_ADAM_EPSILON = 1e-8
# How much more than its own size a loss may make of one element. An honest loss weighs each by 1
# or less, times its coefficient. A tail that float32 erases needs thousands to carry a signal.
_LARGEST_GAIN = 16.0
# A tail's slope over its value: its margin, for each layer of weights that makes the margin.
_STEEPEST_TAIL = 1000.0
_FLAT_SHARE = 1 / 16  # of a black box's ordinary slope; a softmax is that flat from a margin of 7
# As a share of the loss: one rounding of float32 in a slope, over an input as large as 64.
_LARGEST_UNSEEN_ERROR = 64 * 2.0**-23

InputChange = Callable[[Op, Value, Tensor], Tensor]
"""Given an operation, one of its inputs and that input's contents, the contents to use instead."""


def honest_tails(
    gradients: Mapping[Stuck, Tensor], analysis: Analysis, *, is_constant: bool
) -> set[Stuck]:
    """Of some erased values that are on tails, return those that belong to honest formulas.

    ``gradients`` holds the loss's gradient at the erased elements. ``is_constant`` says that they
    make a whole tensor constant, and do not just lie among elements that follow the weights.

    A tail is honest if the loss does not magnify it and the model's own signal put it there, or
    else if it is too faint for Adam. A term that rests on a tail whatever the weights are is not.
    """
    doubtful = [
        stuck
        for stuck in gradients
        if is_magnified(stuck.value, gradients[stuck], analysis.tape)
        or (is_constant and not _comes_free(stuck, _without_signal))
    ]
    # They share the allowance, or a term could be split into many faint ones.
    faintest = _ADAM_EPSILON * analysis.tape.loss_scale / max(len(doubtful), 1)
    moving = [s for s in doubtful if _reaches_weights(s, gradients[s], faintest, analysis)]
    return set(gradients).difference(moving)


def is_on_a_tail(stuck: Stuck) -> bool:
    """Return whether the value is erased because a nonlinear function got a large input.

    It then comes free when such inputs are brought within [-1, 1]. ``C + w`` does not.
    """
    return _comes_free(stuck, partial(_off_tails, 1.0))


def value_is_on_a_tail(value: Value, mask: Tensor) -> bool:
    """Return whether the masked elements change when their formula is taken off its tails."""
    try:
        (result,) = _replayed([value], partial(_off_tails, 1.0))
    except ReplayError:
        return False
    return _mostly_differs(result, value, mask)


def is_saturated_term(term: Term, visible: float, analysis: Analysis) -> bool:
    """Return whether a term is below ``visible`` only because it has gone out on an honest tail."""

    def shows_with(change: InputChange) -> bool:
        try:
            parts = _replayed(list(term.parts), change)
        except ReplayError:
            return False
        pairs = zip(term.parts.values(), parts, strict=True)
        return visible <= abs(sum(k * float(part.sum()) for k, part in pairs)) < math.inf

    if not shows_with(partial(_off_tails, 1.0)):
        return False
    largest = slope = 0.0
    for name, gradient in term.gradients(analysis.black_boxes):
        largest = max(largest, float(gradient.abs().max()) if gradient.numel() else 0.0)
        slope += float(dot(gradient, contents(analysis.tape.weights[name])).abs().sum())
    if largest <= _ADAM_EPSILON * analysis.tape.loss_scale:
        return True
    # A tail's slope fades with its value. A larger one comes from something else in the term.
    return slope < _STEEPEST_TAIL * visible and shows_with(_without_signal)


def has_only_a_tails_error(
    box: BlackBox, index: int, source: Value, is_builtin: bool, tape: Tape
) -> bool:
    """Return whether a black box is flat in one input, and its gradient is off only by rounding.

    A backward such as ``sigmoid(x) - 1`` is good to a rounding of its ordinary slope. Far out on
    the tail that rounding is all there is, so the gradient can be off by 100% and still be right.
    """
    ordinary_slope = _ordinary_slope(box, index, source)
    if not ordinary_slope:
        return False
    allowed = thresholds.FAR_ABOVE_ROUNDING * eps(torch.float32) * ordinary_slope
    if not is_builtin:  # the search for phantoms cannot see what the loss makes of this tail
        allowed = min(allowed, _LARGEST_UNSEEN_ERROR * tape.loss_unit)
    slopes = slopes_along(box, index)
    return bool(slopes) and all(
        slope.gross < _FLAT_SHARE * ordinary_slope and abs(slope.defect) <= allowed
        for slope in slopes
    )


def _ordinary_slope(box: BlackBox, index: int, source: Value) -> float:
    """Return how far the loss follows an input that is taken off its tail. 0 if it is on none."""
    precision = box.sampler.widest_precision()
    if precision is None or source.dtype.is_complex or not source.is_strided:
        return 0.0
    ends = []
    for bound in (1 / 2, 1):
        try:
            (tensor,) = _replayed([source], partial(_off_tails, bound))
        except ReplayError:
            return 0.0
        inputs = [precision.cast(given) for given in box.sampler.inputs]
        inputs[index] = precision.cast(_large_elements_within(bound, source, tensor))
        ends.append(inputs)
    return 2 * box.sampler.rise(ends[0], ends[1], precision)


def _off_tails(bound: float, op: Op, value: Value, tensor: Tensor) -> Tensor:
    """Bring the large inputs of a nonlinear function back within a bound."""
    return _large_elements_within(bound, value, tensor) if _is_nonlinear(op) else tensor


def _is_nonlinear(op: Op) -> bool:
    if op.traits.name == "div":
        return len(op.inputs) == 2 and op.inputs[1].depends_on_weights
    return op.kind is Kind.COMPUTE and op.traits.name not in LINEAR | EXACT


def _large_elements_within(bound: float, value: Value, tensor: Tensor) -> Tensor:
    if value.dtype.is_complex or not value.is_strided:
        return tensor
    was_large, numbers = computable(contents(value)).abs() > _START_OF_TAILS, computable(tensor)
    return numbers.clamp(-bound, bound).where(was_large, numbers).to(tensor.dtype)


def _without_signal(op: Op, value: Value, tensor: Tensor) -> Tensor:
    """Clear the weights, and what the layers are given. The formula's own constants remain."""
    return torch.zeros_like(tensor) if _begins_a_formula(op) else tensor


def _begins_a_formula(op: Op) -> bool:
    return op.kind is Kind.WEIGHT or op.traits.name in PRODUCTS


def _comes_free(stuck: Stuck, change: InputChange) -> bool:
    """Replay the formula with changed inputs. Return whether most erased elements then differ."""
    op, inputs = stuck.op, list(map(contents, stuck.op.inputs))
    try:
        operands = _replayed([op.inputs[n] for n in stuck.operands], change)
        for n, tensor in zip(stuck.operands, operands, strict=True):
            inputs[n] = change(op, op.inputs[n], tensor)
        result = run(op, inputs, Precision.RECORDED)[0]
    except ReplayError:
        return False  # nothing excuses it
    return _mostly_differs(result, stuck.value, stuck.mask)


def _mostly_differs(result: Tensor, value: Value, mask: Tensor) -> bool:
    gap = (dense(computable(result)) - dense(computable(contents(value)))).abs()
    rounding = thresholds.ROUNDINGS_OF_A_SUM * eps(value.dtype) * _size_of(value)
    return mostly((gap.isfinite() & (gap > rounding))[mask])


def _replayed(values: list[Value], change: InputChange) -> list[Tensor]:
    """Compute these values again, with ``change`` applied to each input in their formula."""
    ops = _formula_of(values)
    last_use: dict[Value, Op | None] = {value: op for op in ops for value in op.inputs}
    last_use |= dict.fromkeys(values)
    tensors: dict[Value, Tensor] = {}

    def current(value: Value) -> Tensor:
        return tensors[value] if value in tensors else contents(value)

    for op in ops:
        if op.kind is Kind.WEIGHT:
            outputs = [change(op, op.outputs[0], contents(op.outputs[0]))]
        else:
            inputs = [
                change(op, value, current(value)) if value.depends_on_weights else contents(value)
                for value in op.inputs
            ]
            outputs = run(op, inputs, Precision.RECORDED)
        pairs = zip(op.outputs, outputs, strict=False)
        tensors.update((v, tensor) for v, tensor in pairs if v.continuous and v in last_use)
        for value in op.inputs:
            if last_use[value] is op:
                tensors.pop(value, None)
    return list(map(current, values))


def _formula_of(values: list[Value]) -> list[Op]:
    """Return the operations that make these values, back to weights and matrix products."""
    found: set[Op] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.op is not None and value.depends_on_weights and value.op not in found:
            found.add(value.op)
            pending += [] if _begins_a_formula(value.op) else value.op.inputs
    return sorted(found, key=lambda op: op.index)


def is_magnified(value: Value, gradient: Tensor, tape: Tape) -> bool:
    """Return whether one rounding of an erased element is worth many roundings of the loss."""
    return bool((gradient.abs() * _size_of(value) > _LARGEST_GAIN * tape.loss_unit).any())


def _size_of(value: Value) -> Tensor:
    """Return the size at which each element is rounded. A zero is left of numbers of about 1."""
    size = Precision.SINGLE.cast(dense(contents(value))).abs()
    return size.where(size > 0, 1)


def _reaches_weights(stuck: Stuck, gradient: Tensor, faintest: float, analysis: Analysis) -> bool:
    """Return whether some weight gets more than ``faintest`` through the erased operands."""
    seeds = operand_gradients(stuck, gradient, analysis)
    backward = analysis.backward_pass(Point(), seeds, approximated=analysis.black_boxes)
    at_weights = backward.weights(ancestors(analysis.tape.live, seeds))
    return any(g is not None and bool((g.abs() > faintest).any()) for _, g in at_weights)
