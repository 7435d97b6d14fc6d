"""Finds the errors in which a gradient is only multiplied by a constant factor.

One rank cannot tell whether that is wrong. An expert collects all ranks' losses, and a loop may sum
gradients, so dividing by the number of ranks may be what gives the derivative of their mean.
"""

from collections.abc import Sequence

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.examination import Examination
from gradaudit.distributed.ddp import declared_of
from gradaudit.live.inventory import Inventory
from gradaudit.numerics.noise import Difference
from gradaudit.numerics.reductions import dot, norm
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.graph import Tape, Value
from gradaudit.tape.replay.backward import observed_grad_at
from gradaudit.tape.replay.jitter import points
from gradaudit.tape.replay.point import Point
from gradaudit.torch_api import distributed
from gradaudit.watching.optimizers import WatchedOptimizer

# A rank's share changes a weight's gradient by half of it or more. An error far below that stays
# with the rank, which can see smaller ones than the comparison between ranks can.
_LEAST_CHANGE = 0.25

Scalings = dict[Cause, Finding]


def take_scalings(
    examination: Examination, optimizers: Sequence[WatchedOptimizer], inventory: Inventory
) -> Scalings:
    """Remove such errors from this rank's findings, and return them for the ranks to judge."""
    errors = {
        cause: finding
        for cause, finding in examination.by_cause.items()
        if cause.rule in ("wrong-backward", "detached") and cause.exact
        if finding.severity is Severity.ERROR and finding in examination.findings
    }
    if distributed.world_size() == 1 or not errors:
        return {}
    undecided = _with_an_open_factor(examination.analysis.tape, optimizers, inventory)
    scalings = {
        cause: finding
        for cause, finding in errors.items()
        if undecided.issuperset(finding.parameters) and only_scales(cause)
    }
    faint = _changed_little(scalings, examination.analysis)
    scalings = {
        c: finding for c, finding in scalings.items() if faint.isdisjoint(finding.parameters)
    }
    for cause in scalings:
        examination.findings.remove(examination.by_cause.pop(cause))
    return scalings


def _with_an_open_factor(
    tape: Tape, optimizers: Sequence[WatchedOptimizer], inventory: Inventory
) -> set[str]:
    """Name the weights whose gradient may need a factor.

    If the ranks' losses are independent, those that DDP, FSDP or DeepSpeed averages need none.
    """
    if not tape.collectives.isdisjoint(tape.live):
        return set(tape.weights)
    stepped = [p for each in optimizers if not each.is_by_hand for p in each.parameters]
    averaged = declared_of(inventory, {parameter.key for parameter in stepped}).groups
    return {
        p.name
        for p in stepped
        if not (p.key in averaged or p.is_partitioned or distributed.is_dtensor(p.tensor))
    }


def _changed_little(scalings: Scalings, analysis: Analysis) -> set[str]:
    """Name the weights whose gradient all these together change too little for a rank's share."""
    point = Point()
    backward = analysis.backward_pass(point, approximated=analysis.black_boxes)
    for cause in scalings:
        for value, error in cause.errors(point).items():
            backward.add(value, error)
    weights = analysis.tape.weights
    return {
        name
        for name, change in (backward.weights(analysis.tape.ops) if scalings else ())
        if norm(change) < _LEAST_CHANGE * norm(weights[name].observed_grad)
    }


def only_scales(cause: Cause) -> bool:
    """Return whether each disputed gradient is the derivative times a positive number."""
    factors: dict[Value, float] = {}
    residuals: dict[Value, list[Tensor]] = {}
    for point in points():
        for value, error in cause.errors(point).items():
            observed = observed_grad_at(value, point)
            if observed is None:
                return False
            derivative = observed - error
            if value not in factors:
                square = float(dot(derivative, derivative).sum())
                factors[value] = float(dot(observed, derivative).sum()) / square if square else 0.0
            if factors[value] <= 0:
                return False
            residuals.setdefault(value, []).append(observed - factors[value] * derivative)
    differences = (Difference.judge(samples) for samples in residuals.values())
    return bool(residuals) and all(each.significant is None for each in differences)
