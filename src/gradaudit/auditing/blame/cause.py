"""A place where the observed gradient parts from the derivative of the value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.report.finding import Severity
from gradaudit.tape.graph import Op, Value
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.point import Point

ERASED = "rounding erases a value here, yet its gradient moves {weights}"
NOT_THE_DERIVATIVE = "the gradient of {weights} is not the derivative of {loss}"


@dataclass(eq=False)
class Cause:
    """``error(point)`` is observed minus true gradient, at the values where it arises."""

    rule: str
    origin: Origin | None
    summary: str  # a sentence with {weights} for the number that it reaches, and perhaps {loss}
    label: str = ""  # stands under the line
    ops: list[Op] = field(default_factory=list)
    error: Callable[[Point], Mapping[Value, Tensor]] = lambda point: {}
    severity: Severity = Severity.ERROR
    size: float = 0.0
    noise: float = 0.0
    relative_error: float | None = None  # if it is not to be taken from the traced error
    evidence: str = ""
    advice: str = ""
    exact: bool = True  # otherwise the error only marks what the fault reaches
    only: set[str] | None = None  # the parameters that a measurement confirmed
    reason: str | None = None  # why it is accepted
    affected: AffectedWeights | None = None  # if the check knows them, and nothing is to be traced
    term: str | None = None  # if ``ops`` do not say
    dormant: bool = False  # it has no gradient yet
    others: list["Cause"] = field(default_factory=list)  # more occurrences on the same line

    def errors(self, point: Point) -> dict[Value, Tensor]:
        total: dict[Value, Tensor] = {}
        for cause in (self, *self.others):
            for value, error in cause.error(point).items():
                total[value] = total[value] + error if value in total else error
        return total

    def all_ops(self) -> list[Op]:
        return [op for cause in (self, *self.others) for op in cause.ops]


def by_line(causes: list[Cause]) -> list[Cause]:
    """One cause for each line: a layer that repeats is still one fault."""
    merged: dict[object, Cause] = {}
    for cause in causes:
        place = (cause.origin.line(), cause.origin.mark) if cause.origin else None
        first = merged.setdefault((cause.rule, cause.severity, place), cause)
        if first is not cause:
            first.others.append(cause)
            first.exact = first.exact and cause.exact
            both = first.only is not None and cause.only is not None
            first.only = {*(first.only or ()), *(cause.only or ())} if both else None
    return list(merged.values())


DETACHED = "{loss} depends on {weights} in a way that autograd does not follow"
