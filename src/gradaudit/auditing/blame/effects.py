"""Carries each cause's error to the weights, and keeps what stands out from rounding there.

The errors of all causes add up to the whole gap between the observed gradient and the derivative.
So causes that undo each other, or that the layers before them ignore, are no fault.
"""

import math
from collections.abc import Iterator

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.lost_rows import could_be_lost, lost_elements
from gradaudit.numerics.noise import Difference
from gradaudit.numerics.reductions import finite, norm
from gradaudit.tape.flags import either, read_now
from gradaudit.tape.graph import FunctionCall, Kind, Op, Value
from gradaudit.tape.replay.backward import zeros
from gradaudit.tape.replay.jitter import points
from gradaudit.tape.replay.point import Point

_NOISE_SAMPLES_WHEN_CLOSE = 10


def trace(
    causes: list[Cause], all_causes: list[Cause], analysis: Analysis
) -> dict[Cause, AffectedWeights]:
    """The weights that each of ``causes`` affects. Those that affect none are left out."""
    tracer = _Tracer(analysis, [cause for cause in all_causes if cause.reason is not None])
    causes = [c for c in causes if c.rule != "precision-loss" or tracer.loses_much(c)]
    affected_by = tracer.trace(causes, points())
    if any(
        c.exact and a.error < thresholds.CLEAR_OF_NOISE * a.noise for c, a in affected_by.items()
    ):
        affected_by = tracer.trace(causes, points(_NOISE_SAMPLES_WHEN_CLOSE))
    return {cause: own.with_weights_for(analysis.stand_ins) for cause, own in affected_by.items()}


class _Tracer:
    def __init__(self, analysis: Analysis, accepted: list[Cause]) -> None:
        self._analysis, self._tape = analysis, analysis.tape
        # An accepted surrogate is taken at its word, or it would hide the faults that flow through.
        self._accepted_breaks: set[Op] = set()
        self._accepted_calls: set[FunctionCall] = set()
        for cause in accepted:
            if cause.rule == "detached":
                self._accepted_breaks.update(cause.all_ops())
            elif cause.rule == "wrong-backward":
                exits = (op for op in cause.all_ops() if op.kind is Kind.EXIT)
                self._accepted_calls.update(op.function_call for op in exits if op.function_call)

    def loses_much(self, cause: Cause) -> bool:
        """Most local losses of precision come to nothing at the weights, so spare their floors."""
        flags = (
            could_be_lost(samples[0], self._tape.weights[name].observed_grad)
            for name, samples in self._effects(cause, [Point()])
            if samples
        )
        return read_now(either(flags))

    def trace(self, causes: list[Cause], at_points: list[Point]) -> dict[Cause, AffectedWeights]:
        streams = [self._effects(cause, at_points) for cause in causes]
        affected_by = {cause: AffectedWeights() for cause in causes}
        # All streams meet the parameters in the same order, so only one is held at a time.
        for results in zip(*streams, strict=True):
            name = results[0][0]
            effects = {c: found for c, (_, found) in zip(causes, results, strict=True) if found}
            undone = _undone(effects)
            for cause, samples in effects.items():
                if cause not in undone and (cause.only is None or name in cause.only):
                    _add_if_significant(
                        affected_by[cause], cause, self._tape.weights[name], samples
                    )
        return {cause: affected for cause, affected in affected_by.items() if affected.regions}

    def _effects(self, cause: Cause, at_points: list[Point]) -> Iterator[tuple[str, list[Tensor]]]:
        """For each parameter, the cause's error at each point; nothing if it gets none."""
        breaks: set[Op] = set()
        approximated = self._analysis.black_boxes
        if cause.reason is None:
            breaks, approximated = self._accepted_breaks, approximated | self._accepted_calls
        passes = []
        for point in at_points:
            errors = cause.errors(point)
            own = {v.op.function_call for v in errors if v.op and v.op.kind is not Kind.EXIT}
            backward = self._analysis.backward_pass(
                point, errors, stops=breaks.__contains__, approximated=approximated - own
            )
            passes.append(backward.weights(self._tape.ops))
        for results in zip(*passes, strict=True):
            name, exact = results[0]
            if exact is None:
                yield name, []
                continue
            weight = self._tape.weights[name]
            yield name, [zeros(weight, at_points[0]) if g is None else g for _, g in results]


def _undone(effects: dict[Cause, list[Tensor]]) -> list[Cause]:
    """The causes that others cancel. A noisy neighbour alone must not drown one."""
    additive = {
        cause: samples
        for cause, samples in effects.items()
        if cause.exact and cause.reason is None and cause.rule != "precision-loss"
    }
    if len(additive) < 2:
        return []
    totals = [sum(parts[1:], parts[0]) for parts in zip(*additive.values(), strict=True)]
    total = Difference.judge(totals)
    if total.significant is not None:
        return []
    return [
        cause
        for cause, samples in additive.items()
        if total.size < thresholds.EXPLAINED_SHARE * norm(samples[0])
    ]


def _add_if_significant(
    affected: AffectedWeights, cause: Cause, weight: Value, samples: list[Tensor]
) -> None:
    difference = Difference.judge(samples)
    mask = difference.significant
    if cause.rule == "precision-loss":
        mask = lost_elements(samples, weight.observed_grad)
    elif not cause.exact and samples[0].any():
        mask = samples[0] != 0
    if mask is not None and weight.name is not None:
        affected.add(weight.name, mask, samples[0], difference.size, difference.noise)
        observed = weight.observed_grad
        true = -samples[0] if observed is None else finite(observed) - samples[0]
        affected.true = math.hypot(affected.true, norm(true))
