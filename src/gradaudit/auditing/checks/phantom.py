"""Decides which stuck elements are phantom gradients.

Absorption alone is everywhere in honest low precision, and cancellation alone is how compensated
sums work. A phantom needs both, and a gradient that really flows through it.
"""

import heapq
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.rederive import Rederivation
from gradaudit.auditing.shake import Carrying, Stuck, output_with, shaken_replay, stuck_elements
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot
from gradaudit.numerics.tensors import computable
from gradaudit.report.finding import Severity
from gradaudit.tape.graph import Kind, Op, Tape, Value, ancestors
from gradaudit.tape.operators import traits_of
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.forward import ReplayError, contents, replay, run
from gradaudit.tape.replay.point import Point

# How many operations to follow one representable step through, in search of a cancellation.
_HORIZON = 256
_SOFTMAXES = ("_softmax", "_safe_softmax")


@dataclass
class _Cancellation:
    """A later tensor in which one representable step of a stuck element looms large."""

    value: Value
    mask: Tensor
    size: Tensor


def phantom_causes(found: Rederivation, diverging: Collection[Value]) -> list[Cause]:
    tape = found.tape
    carrying: Carrying = found.gradients.get
    if found.breaks:  # the value's own graph also runs through them
        backward = BackwardPass(Point(), tape.seeds, anchored=diverging.__contains__)
        carrying = {
            value: gradient != 0
            for value, gradient in backward.run(tape.live)
            if gradient is not None and value.op is not None and value.op.kind is Kind.COMPUTE
        }.get
    candidates = [
        (stuck, _cancellations(stuck, carrying)) for stuck in stuck_elements(tape, carrying)
    ]
    candidates = [(stuck, jumps) for stuck, jumps in candidates if jumps]
    if not candidates:
        return []
    rigid = _not_following(tape, [jump for _, jumps in candidates for jump in jumps])
    confirmed = [stuck for stuck, jumps in candidates if any(id(j) in rigid for j in jumps)]
    gradients = _net_gradients(tape, {stuck.value for stuck in confirmed}, diverging)
    causes = [
        _cause(stuck, gradients[stuck.value], tape)
        for stuck in confirmed
        if stuck.value in gradients
    ]
    return [cause for cause in causes if cause is not None]


def _cancellations(stuck: Stuck, carrying: Carrying) -> list[_Cancellation]:
    stored = contents(stuck.value)
    recorded, neighbour = computable(stored), computable(_toward_zero(stored))
    step = neighbour - recorded
    swallowed = stuck.mask & (stuck.predicted.abs() > 64 * step.abs())
    if swallowed.any():  # absorbed and cancelled within the one operation
        return [_Cancellation(stuck.value, swallowed, stuck.predicted.abs()[swallowed])]
    half = stuck.mask & (draw(recorded, 0) > 0)
    moved = torch.where(half if half.any() else stuck.mask, neighbour, recorded)
    values = {stuck.value: moved.to(stored.dtype)}
    queue = [(op.index, op) for op in stuck.value.consumers]
    queued, budget = {op for _, op in queue}, _HORIZON
    jumps: list[_Cancellation] = []
    heapq.heapify(queue)
    while queue and budget and len(jumps) < 4:
        op = heapq.heappop(queue)[1]
        try:
            inputs = [values[v] if v in values else contents(v) for v in op.inputs]
            outputs = run(op, inputs, Precision.RECORDED)
        except ReplayError:
            continue
        for value, tensor in zip(op.outputs, outputs, strict=False):
            if not value.depends_on_weights or tensor.layout is not torch.strided:
                continue
            if op.kind is Kind.COMPUTE:
                budget = max(budget - 1, 0)
                # Scattered elements keep their identity only while the shape lasts.
                alike = any(v in values and v.shape == value.shape for v in op.inputs)
                changed = (tensor != contents(value)) & ~contents(value).isnan()
                if not (alike or stuck.widespread) or not changed.any():
                    continue
                if (
                    jump := _cancellation_at(value, tensor, changed, stuck.value, carrying)
                ) is not None:
                    jumps.append(jump)
                    continue
                if not _still_large(tensor, changed, recorded[stuck.mask], op):
                    continue
            values[value] = tensor
            for consumer in set(value.consumers) - queued:
                queued.add(consumer)
                heapq.heappush(queue, (consumer.index, consumer))
    return jumps


def _still_large(tensor: Tensor, changed: Tensor, stuck: Tensor, op: Op) -> bool:
    """Whether a later step could still cancel what absorbed the operand."""
    return (
        traits_of(op.func).pointwise
        or bool(computable(tensor)[changed].abs().median() >= stuck.abs().median() / 64)
        or traits_of(op.func).name == "_to_copy"
    )


def _cancellation_at(
    value: Value, tensor: Tensor, changed: Tensor, source: Value, carrying: Carrying
) -> _Cancellation | None:
    gradient = carrying(value)
    mask = None if gradient is None else changed & (gradient != 0)
    if mask is None or not mask.any():
        return None
    new, old = (Precision.SINGLE.cast(t[mask]) for t in (tensor, contents(value)))
    size = (new - old).abs().nan_to_num(torch.inf)
    share = min(0.5, 1000 * max(eps(source.dtype), eps(value.dtype)))
    return (
        _Cancellation(value, mask, size)
        if (size >= share * old.abs()).float().mean() > 0.5
        else None
    )


def _toward_zero(tensor: Tensor) -> Tensor:
    if tensor.itemsize == 1:  # float8 has no nextafter
        bits = tensor.view(torch.uint8)
        return torch.where(bits & 0x7F == 0, bits + 1, bits - 1).view(tensor.dtype)
    return torch.nextafter(tensor, (tensor == 0).to(tensor.dtype))


def _not_following(tape: Tape, jumps: list[_Cancellation]) -> set[int]:
    """The jumps that dwarf what the shake did to the same elements.

    A difference of two close values also magnifies rounding, but it follows the weights.
    """
    waiting: dict[Value, list[_Cancellation]] = {}
    for jump in jumps:
        waiting.setdefault(jump.value, []).append(jump)
    rigid = set()
    for op, _, outputs in shaken_replay(tape):
        for value, tensor in zip(op.outputs, outputs, strict=False):
            for jump in waiting.pop(value, ()):
                moved = (computable(tensor) - computable(contents(value)))[jump.mask].abs()
                if (jump.size > 2 * moved).float().mean() > 0.5:
                    rigid.add(id(jump))
        if not waiting:
            break
    return rigid


def _net_gradients(
    tape: Tape, values: set[Value], diverging: Collection[Value]
) -> dict[Value, Tensor]:
    """True gradients at these values, without the elements where contributions cancel.

    In an error-free transformation the compensation takes back what the rounded sum receives.
    """
    if not values:
        return {}
    backward = BackwardPass(Point(), anchored=diverging.__contains__)
    backward.gross = dict.fromkeys(values, 0.0)
    for root, seed in tape.seeds.items():
        backward.add(root, Precision.SINGLE.cast(seed))
    net = {}
    for value, gradient in backward.run(tape.live):
        if value in values and gradient is not None:
            share = min(0.05, 1000 * eps(value.dtype))
            net[value] = gradient * (gradient.abs() > share * backward.gross[value])
    return net


def _cause(stuck: Stuck, gradient: Tensor, tape: Tape) -> Cause | None:
    gradient, healthy = gradient * stuck.mask, gradient * ~stuck.mask
    if not gradient.any() or _is_lost_beside(healthy, gradient, stuck, tape):
        return None
    op, operands = stuck.op, stuck.operands
    predicted = float(dot(gradient, stuck.predicted).abs().sum())
    dtype = str(stuck.value.dtype).removeprefix("torch.")
    try:
        through = BackwardPass(Point(), {stuck.value: gradient}).finish([op])
    except ReplayError:
        return None
    errors = {v: g for v in {op.inputs[n] for n in operands} if (g := through.take(v)) is not None}
    cause = Cause(
        "phantom-gradient",
        op.origin,
        "rounding erases a value here, yet its gradient moves {weights}",
        f"{dtype} rounds the value away here; autograd still differentiates it",
        [op],
        lambda point: errors,
        size=predicted,
        evidence=f"the gradient predicts a change of {predicted:.1e}; measured 0, bit for bit",
    )
    if _is_masked_row(stuck):
        cause.summary = "a fully masked attention row passes a false gradient to {weights}"
        cause.label = "the mask absorbs the scores of a row that it hides entirely"
        cause.advice = (
            "this is left padding with eager attention: pad on the right, use SDPA, or leave the "
            "first real token out of the labels"
        )
    elif _is_saturation(stuck, predicted, tape):
        cause.severity = Severity.WARNING
        cause.summary = "a saturated formula rounds to a constant, yet still moves {weights}"
        cause.advice = (
            "the erased value is too small to show; softplus, log1p or expm1 would keep it"
        )
    return cause


def _is_lost_beside(healthy: Tensor, phantom: Tensor, stuck: Stuck, tape: Tape) -> bool:
    """Whether, at every weight, it is below the rounding of what the same operation sends there.

    An epsilon under a logarithm absorbs the emptiest bins of a histogram, and nothing comes of it.
    """
    ops = ancestors(tape.live, [stuck.value])
    if not healthy.any() or any(
        op.function_call is not None and op.function_call.opaque for op in ops
    ):
        return False
    # Other signs too, since the honest sum is near zero at some weights by chance.
    seeds = [phantom, healthy, *(healthy * draw(healthy, n, away_from_zero=True) for n in (1, 2))]
    passes = [BackwardPass(Point(), {stuck.value: seed}).weights(ops) for seed in seeds]
    for (_, faint), *others in zip(*passes, strict=True):
        scale = [gradient.abs() for _, gradient in others if gradient is not None]
        if faint is None:
            continue
        if not scale or (faint.abs() > eps(stuck.value.dtype) * torch.stack(scale).amax(0)).any():
            return False
    return True


def _is_masked_row(stuck: Stuck) -> bool:
    value = stuck.value
    if not value.shape or not (computable(contents(value))[stuck.mask] <= -1e4).all():
        return False
    for _ in range(4):  # through casts and views
        if any(traits_of(op.func).name in _SOFTMAXES for op in value.consumers):
            return True
        value = value.consumers[0].outputs[0] if value.consumers else value
    return False


def _is_saturation(stuck: Stuck, predicted: float, tape: Tape) -> bool:
    """Whether the value is erased only because it lies far out on a tail, and is negligible."""
    total = sum(float(dot(seed, contents(root)).sum()) for root, seed in tape.seeds.items())
    if predicted > 8 * eps(stuck.value.dtype) * max(abs(total), 1.0):
        return False
    op = stuck.op
    sources: list[Op | None] = [op.inputs[n].op for n in stuck.operands]
    if all(source is not None and traits_of(source.func).name == "exp" for source in sources):
        return True
    cleared = {value: torch.zeros_like(value.recorded) for value in tape.weights.values()}
    try:
        for visited, inputs, _ in replay(
            ancestors(tape.live, op.outputs), cleared, Precision.RECORDED
        ):
            if visited is op:
                freed = output_with(op, stuck.operands, inputs) != contents(stuck.value)
                return bool(freed[stuck.mask].float().mean() > 0.5)
    except ReplayError:
        pass
    return False
