"""Findings for weights that are NaN or infinite."""

from collections.abc import Iterator, Sequence

from gradaudit.diffing.movement import Elements, Measurement
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import Movement


def non_finite_findings(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    became = _affected([(m.movement, m.became_non_finite) for m in measurements])
    if became.weights:
        finding = became.finding("non-finite", Severity.ERROR, "{weights} became NaN or infinite")
        finding.advice = "go back to an earlier checkpoint; a watch of the run names the line"
        yield finding
    stayed = _affected([(m.movement, m.stayed_nan) for m in measurements])
    if stayed.weights:
        yield stayed.finding(
            "non-finite", Severity.WARNING, "both checkpoints have NaN in {weights}"
        )


def _affected(found: list[tuple[Movement, Elements]]) -> AffectedWeights:
    affected = AffectedWeights()
    for tensor, elements in found:
        if elements.count:
            box = ((elements.start, elements.stop), *((0, size) for size in tensor.shape[1:]))
            affected.regions[tensor.name] = [box[: len(tensor.shape)]]
            affected.weights += elements.count
    return affected
