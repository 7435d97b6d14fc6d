"""A finding in terms of parameters and masks. It gets names on its way into the report."""

from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.live.tracked import Masks, Tracked
from gradaudit.numerics.affected_weights import whole_shapes
from gradaudit.numerics.reductions import norm
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.intent import Mark, current_mark
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.deepspeed import whole_shape


@dataclass
class Fault:
    """Repeats are known by their ``summary``, so numbers that vary belong in ``evidence``."""

    rule: str
    severity: Severity
    summary: str  # {weights} becomes their number
    parameters: Masks  # each with a mask, or with None for the whole tensor
    origin: Origin | None = None  # the line to show
    label: str = ""  # the words under that line
    advice: str = ""  # how to fix it
    evidence: str = ""  # what was measured
    mark: Mark | None = None  # the ``intended`` block that it happened in
    step: int | None = None  # if it is not the record's
    magnitudes: dict[Tracked, Tensor] = field(default_factory=dict)

    def as_finding(self, acceptance: Acceptance) -> Finding:
        """Return the finding, which is ``intended`` if a mark or an accept entry excuses it."""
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
        origin = self.origin or Origin(())
        is_line_unseen = self.origin is None and self.label  # a label stands under a line
        mark = self.mark or origin.mark or current_mark()
        acceptance.apply(finding, None if is_line_unseen else origin.scopes(), mark)
        return finding
