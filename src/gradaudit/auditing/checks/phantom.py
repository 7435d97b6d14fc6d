"""Gradient that flows through values which rounding has erased.

Absorption alone is everywhere in honest low precision, and cancellation alone is how compensated
sums work. A phantom needs both, and a gradient that really flows through it.

Two searches find them: ``frozen`` for a value that is constant as a whole, in any arithmetic, and
``cancellation`` for erased elements among healthy ones. ``saturation`` then clears the flat regions
of honest formulas.
"""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis, gradient_through
from gradaudit.auditing.blame.cause import ERASED, Cause, by_line
from gradaudit.auditing.cancellation import cancelled
from gradaudit.auditing.dormant import as_dormant, erased_without_gradient
from gradaudit.auditing.frozen import (
    FrozenValues,
    erased_in_zero_terms,
    erasing_operations,
    gradients_at,
)
from gradaudit.auditing.saturation import honest_tails, is_on_a_tail
from gradaudit.auditing.shake import (
    Carrying,
    Stuck,
    is_judged,
    may_absorb_alone,
    may_round,
    operand_gradients,
    shaken_replay,
    stuck_elements,
    unmoved,
)
from gradaudit.auditing.terms import term_of
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot, mostly
from gradaudit.numerics.tensors import computable
from gradaudit.tape.flags import Flag, Inquiries, Inquiry, either, read_now
from gradaudit.tape.graph import Kind, Op, Value, ancestors
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.tape.replay.forward import contents
from gradaudit.tape.replay.point import Point

_CANCELLED_SHARE = 0.05  # a net gradient below this share of its contributions is their rounding
_ATTENTION_MASK_VALUE = -1e4  # the mildest constant that libraries mask with
_MOST_CASTS_BEFORE_SOFTMAX = 4  # views and casts between a mask and its softmax

_SOFTMAXES = ("_softmax", "_safe_softmax")


def check_phantoms(analysis: Analysis) -> Iterator[Cause]:
    carrying, frozen = _carrying(analysis), FrozenValues(analysis.tape)
    candidates = _shake(analysis, carrying, frozen)
    found = _causes(cancelled(candidates, carrying, analysis), analysis, is_constant=False)
    yield from found
    named = {op for cause in found for op in cause.ops}
    gradients, dormant = gradients_at(frozen, analysis)
    on_edges = erased_in_zero_terms(frozen, analysis)
    by_values = {
        (stuck.op, *stuck.operands): stuck
        for stuck in chain(erasing_operations(frozen, gradients, analysis), on_edges)
        if stuck.op not in named
    }
    constants = _causes(list(by_values.values()), analysis, is_constant=True)
    yield from constants
    if analysis.looks_ahead:
        # A second erased value adds nothing to a term that is known to be a phantom.
        known = {_term_and_mark(cause, analysis) for cause in (*found, *constants)}
        for cause in _dormant_causes(frozen, dormant, analysis):
            if _term_and_mark(cause, analysis) not in known:
                yield cause


def _shake(analysis: Analysis, carrying: Carrying, frozen: FrozenValues) -> list[Stuck]:
    """Replay with moved weights. Feed ``frozen``, and return the elements that are stuck."""
    budget, candidates = analysis.tape.store.budget, []

    def examine(op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> Inquiry[None]:
        try:
            compared = may_round(op) and is_judged(op.outputs[0])
            mask = (yield from unmoved(op, outputs)) if compared else None
            has_moved = compared and mask is None
            if not has_moved or len(outputs) > 1:
                yield from frozen.observe(op, inputs, outputs, has_moved)
            if not compared or (has_moved and not may_absorb_alone(op)):
                return
            for stuck in (yield from stuck_elements(op, inputs, mask, carrying)):
                stuck.keep_within(budget)  # in 16 bits, most layers have some
                candidates.append(stuck)
        except Exception as error:
            what = gradient_through(op.traits.name, op.origin)
            analysis.unchecked.mark_failure(what, error)

    inquiries = Inquiries(budget.most_elements_in_doubt())
    # If a value is seen to leave torch, the second call moves the weights to suit that value.
    shares_products = analysis.loss is not None and not analysis.tape.escapes
    for op, inputs, outputs in shaken_replay(analysis):
        if shares_products:
            analysis.moved_products.offer(op, outputs, budget)
        if not frozen.follows_its_inputs(op):
            inquiries.start(examine(op, inputs, outputs), max(map(Tensor.numel, inputs), default=0))
    inquiries.finish()
    return sorted(candidates, key=lambda stuck: (stuck.op.index, stuck.operands))


def _term_and_mark(cause: Cause, analysis: Analysis) -> object:
    return term_of(cause.all_ops(), analysis.terms), cause.origin and cause.origin.mark


def _dormant_causes(frozen: FrozenValues, values: list[Value], analysis: Analysis) -> list[Cause]:
    erased = erased_without_gradient(frozen, values, analysis)
    trial_gradients = {stuck: stuck.mask * analysis.tape.loss_scale for stuck in erased}
    causes = _unless_honest(trial_gradients, analysis, is_constant=True)
    return [as_dormant(cause, analysis) for cause in by_line(causes)]


def _causes(erased: list[Stuck], analysis: Analysis, *, is_constant: bool) -> list[Cause]:
    net = _net_gradients({stuck.value for stuck in erased}, analysis)
    gradients = {stuck: net[stuck.value] for stuck in erased if stuck.value in net}
    return _unless_honest(gradients, analysis, is_constant=is_constant)


def _unless_honest(
    gradients: dict[Stuck, Tensor], analysis: Analysis, *, is_constant: bool
) -> list[Cause]:
    """Return a cause for each erased value whose gradient is more than ordinary rounding."""
    phantoms = {stuck: gradient * stuck.mask for stuck, gradient in gradients.items()}
    phantoms = {stuck: phantom for stuck, phantom in phantoms.items() if phantom.any()}
    tails = {stuck: phantom for stuck, phantom in phantoms.items() if is_on_a_tail(stuck)}
    honest = honest_tails(tails, analysis, is_constant=is_constant)
    return [
        _cause(stuck, phantom, stuck in tails, analysis)
        for stuck, phantom in phantoms.items()
        if stuck not in honest
        and not _is_lost_beside(gradients[stuck] * ~stuck.mask, phantom, stuck, analysis)
    ]


def _carrying(analysis: Analysis) -> Carrying:
    found, tape = analysis.rederivation, analysis.tape
    if not found.breaks:
        return found.gradients
    # The value's own graph also runs through the breaks in autograd's.
    backward = analysis.pass_from_loss(tape.seeds)
    masks = {
        value: tape.store.budget.keep(gradient != 0)
        for value, gradient in backward.run(tape.live)
        if gradient is not None and value.op is not None and value.op.kind is Kind.COMPUTE
    }
    return LoadedOnUse(masks)


def _net_gradients(values: set[Value], analysis: Analysis) -> dict[Value, Tensor]:
    """True gradients at these values, without the elements where contributions cancel.

    In an error-free transformation the compensation takes back what the rounded sum receives.
    """
    if not values:
        return {}
    tape = analysis.tape
    backward = analysis.pass_from_loss()
    backward.gross = dict.fromkeys(values, 0.0)
    for root, seed in tape.seeds.items():
        backward.add(root, Precision.SINGLE.cast(seed))
    net = {}
    for value, gradient in backward.run(tape.live):
        if value in values and gradient is not None:
            share = min(_CANCELLED_SHARE, thresholds.FAR_ABOVE_ROUNDING * eps(value.dtype))
            net[value] = gradient * (gradient.abs() > share * backward.gross[value])
    return net


def _cause(stuck: Stuck, gradient: Tensor, is_tail: bool, analysis: Analysis) -> Cause:
    op, errors = stuck.op, operand_gradients(stuck, gradient, analysis)
    predicted = float(dot(gradient, stuck.predicted).abs().sum())
    dtype = str(stuck.value.dtype).removeprefix("torch.")
    cause = Cause(
        "phantom-gradient",
        op.origin,
        ERASED,
        f"{dtype} rounds the value away here; autograd still differentiates it",
        [op],
        lambda point: errors,
        size=predicted,
        exact=not is_tail,  # a tail's slope can be as small as rounding, and was weighed already
        evidence=f"the gradient predicts a change of {predicted:.1e}; measured 0, bit for bit",
    )
    if _is_masked_row(stuck):
        cause.summary = "a fully masked attention row passes a false gradient to {weights}"
        cause.label = "the mask absorbs the scores of a row that it hides entirely"
        cause.advice = (
            "this is left padding with eager attention: pad on the right, use SDPA, or leave the "
            "first real token out of the labels"
        )
    elif _float32_keeps_it(stuck):
        cause.advice = (
            f"the {torch.finfo(stuck.value.dtype).bits} bits of {dtype} erase this value, and "
            "float32 keeps it: cast to float32 before this line, outside autocast"
        )
    return cause


def _is_lost_beside(healthy: Tensor, phantom: Tensor, stuck: Stuck, analysis: Analysis) -> bool:
    """Whether, at every weight, it is below the rounding of what the same operation sends there.

    An epsilon under a logarithm absorbs the emptiest bins of a histogram, and nothing comes of it.
    Each erased element may add one rounding, as the small eigenvalues of a log-determinant do.
    """
    ops = ancestors(analysis.tape.live, [stuck.value])
    if not healthy.any() or any(op.function_call in analysis.black_boxes for op in ops):
        return False
    rounding = eps(stuck.value.dtype)
    share = max(rounding, min(int(stuck.mask.sum()) * rounding, thresholds.NEGLIGIBLE_GRADIENT))
    # Other signs too, since the honest sum is near zero at some weights by chance.
    seeds = [phantom, healthy, *(healthy * draw(healthy, n, away_from_zero=True) for n in (1, 2))]
    passes = [analysis.backward_pass(Point(), {stuck.value: seed}).weights(ops) for seed in seeds]

    def stands_out() -> Iterator[Flag]:
        for (_, faint), *others in zip(*passes, strict=True):
            scale = [gradient.abs() for _, gradient in others if gradient is not None]
            if faint is not None:
                yield not scale or faint.abs() > share * torch.stack(scale).amax(0)

    return not read_now(either(stands_out()))


def _float32_keeps_it(stuck: Stuck) -> bool:
    if not is_low_precision(eps(stuck.value.dtype)) or stuck.value.dtype.is_complex:
        return False
    step = eps(torch.float32) * computable(contents(stuck.value)).abs()
    return mostly((stuck.predicted.abs() > step)[stuck.mask])


def _is_masked_row(stuck: Stuck) -> bool:
    value = stuck.value
    if (
        not value.shape
        or value.dtype.is_complex
        or not (computable(contents(value))[stuck.mask] <= _ATTENTION_MASK_VALUE).all()
    ):
        return False
    for _ in range(_MOST_CASTS_BEFORE_SOFTMAX):
        if any(op.traits.name in _SOFTMAXES for op in value.consumers):
            return True
        value = value.consumers[0].outputs[0] if value.consumers else value
    return False
