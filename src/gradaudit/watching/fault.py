"""What a rule finds. It speaks of tensors, and gets names only on its way into the report."""

from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.numerics.affected_weights import whole_shapes
from gradaudit.numerics.reductions import norm
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.intent import Mark
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.deepspeed import whole_shape
from gradaudit.watching.events import Change
from gradaudit.watching.tracked import Masks, Tracked


@dataclass
class Fault:
    """Repeats are known by their ``summary``, so numbers that vary belong in ``evidence``."""

    rule: str
    severity: Severity
    summary: str  # {weights} becomes their number
    parameters: Masks
    origin: Origin | None = None
    label: str = ""
    advice: str = ""
    evidence: str = ""
    mark: Mark | None = None  # the ``intended`` block that it happened in
    step: int | None = None  # if it is not the record's
    magnitudes: dict[Tracked, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(
        change: Change,
        rule: str,
        summary: str,
        label: str = "",
        advice: str = "",
        severity: Severity = Severity.ERROR,
    ) -> "Fault":
        """The fault that one event is, at its line."""
        fault = Fault(rule, severity, summary, change.parameters, change.origin, label, advice)
        fault.mark = change.mark
        return fault

    @staticmethod
    def of_gradient_edit(edit: Change) -> "Fault":
        summary = "the gradient of {weights} was changed between backward and the step"
        return Fault.of(edit, "gradient-changed", summary, "this changes it")

    def as_finding(self) -> Finding:
        shapes = {p.name: whole_shape(p.tensor) for p, m in self.parameters.items() if m is None}
        affected = whole_shapes(shapes)
        for parameter, mask in self.parameters.items():
            if mask is not None:
                magnitude = self.magnitudes.get(parameter)
                error = 0.0 if magnitude is None else norm(magnitude * mask)
                affected.add(parameter.name, mask, magnitude, error)
        locations = self.origin.locations() if self.origin else []
        finding = affected.finding(self.rule, self.severity, self.summary, locations)
        finding.label = self.label if locations else ""
        finding.advice, finding.evidence = self.advice, self.evidence
        return finding
