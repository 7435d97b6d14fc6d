"""Carries each cause's error to the weights, and keeps what stands out from rounding there.

The errors of all causes add up to the whole gap between the applied gradient and the derivative.
So causes that undo each other, or that the layers before them ignore, are no fault.
"""

from collections.abc import Iterator

from torch import Tensor

from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.blame.precision_loss import could_be_lost, judge_loss
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.noise import Difference
from gradaudit.numerics.reductions import norm
from gradaudit.tape.graph import Kind, Tape, Value
from gradaudit.tape.replay.backward import BackwardPass, zeros
from gradaudit.tape.replay.jitter import points
from gradaudit.tape.replay.point import Point

# Below this many times the noise, three samples of it may have been small by chance.
_CLEAR = 30.0


def trace(causes: list[Cause], tape: Tape) -> dict[Cause, AffectedWeights]:
    causes = [c for c in causes if c.rule != "precision-loss" or _is_large(c, causes, tape)]
    affected_by = _trace(causes, tape, points())
    if any(cause.exact and r.error < _CLEAR * r.noise for cause, r in affected_by.items()):
        return _trace(causes, tape, points(samples=10))
    return affected_by


def _is_large(cause: Cause, causes: list[Cause], tape: Tape) -> bool:
    """Most local losses of precision come to nothing at the weights, so spare their floors."""
    return any(
        could_be_lost(samples[0], tape.weights[name].observed_grad)
        for name, samples in _effects(cause, causes, tape, [Point()])
        if samples
    )


def _trace(causes: list[Cause], tape: Tape, at_points: list[Point]) -> dict[Cause, AffectedWeights]:
    streams = [_effects(cause, causes, tape, at_points) for cause in causes]
    affected_by = {cause: AffectedWeights() for cause in causes}
    # All streams meet the parameters in the same order, so only one is held at a time.
    for results in zip(*streams, strict=True):
        name = results[0][0]
        effects = {c: samples for c, (_, samples) in zip(causes, results, strict=True) if samples}
        additive = [
            c for c in effects if c.exact and c.reason is None and c.rule != "precision-loss"
        ]
        undone = _undone({cause: effects[cause] for cause in additive})
        for cause, samples in effects.items():
            if cause not in undone and (cause.only is None or name in cause.only):
                _add_if_significant(affected_by[cause], cause, tape.weights[name], samples)
    return {cause: affected for cause, affected in affected_by.items() if affected.regions}


def _undone(effects: dict[Cause, list[Tensor]]) -> list[Cause]:
    """The causes that others cancel. A noisy neighbour alone must not drown one."""
    if len(effects) < 2:
        return []
    totals = [sum(parts[1:], parts[0]) for parts in zip(*effects.values(), strict=True)]
    total = Difference.judge(totals)
    if total.significant is not None:
        return []
    return [cause for cause, samples in effects.items() if total.size < 0.5 * norm(samples[0])]


def _add_if_significant(
    affected: AffectedWeights, cause: Cause, weight: Value, samples: list[Tensor]
) -> None:
    difference = Difference.judge(samples)
    mask = difference.significant
    if cause.rule == "precision-loss":
        mask = judge_loss(samples, weight.observed_grad)
    elif not cause.exact and samples[0].any():
        mask = samples[0] != 0
    if mask is not None and weight.name is not None:
        affected.add(weight.name, mask, samples[0], difference.size, difference.noise)


def _effects(
    cause: Cause, causes: list[Cause], tape: Tape, at_points: list[Point]
) -> Iterator[tuple[str, list[Tensor]]]:
    # An accepted surrogate is taken at its word, or it would hide the faults that flow through it.
    accepted = [other for other in causes if other.reason is not None and cause.reason is None]
    breaks = {op for other in accepted if other.rule == "detached" for op in other.all_ops()}
    approximated = {call for call in tape.function_calls if call.opaque} | {
        op.function_call
        for other in accepted
        for op in other.all_ops()
        if other.rule == "wrong-backward" and op.kind is Kind.EXIT and op.function_call is not None
    }
    passes = []
    for point in at_points:
        errors = cause.errors(point)
        own = {
            v.op.function_call for v in errors if v.op is not None and v.op.kind is not Kind.EXIT
        }
        backward = BackwardPass(
            point, errors, stops=breaks.__contains__, approximated=approximated - own
        )
        passes.append(backward.weights(tape.ops))
    for results in zip(*passes, strict=True):
        name = results[0][0]
        if results[0][1] is None:
            yield name, []
        else:
            yield (
                name,
                [zeros(tape.weights[name], at_points[0]) if g is None else g for _, g in results],
            )
