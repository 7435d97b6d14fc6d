"""Turns a measurement into a report: one finding for each cause, and what could not be judged."""

import math
from collections.abc import Iterator

from gradaudit.comparing.findings import Cause, cause_in_gradient, chance_behind
from gradaudit.comparing.gaps import Gap, share
from gradaudit.comparing.layers import Layers
from gradaudit.comparing.measurement import FROM_THE_FORWARD, ROLES, Measurement, too_noisy
from gradaudit.comparing.sample import Quantity, Step
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import percent, some_of
from gradaudit.report.report import LayerDifference, Report


def judge(measurement: Measurement, acceptance: Acceptance, report: Report) -> None:
    """Add the cause of the first step whose loss or gradient differs, and that step's layers."""
    if measurement.obstacle is not None:
        report.unchecked.append(measurement.obstacle)
    differing = measurement.gaps.differing()
    wrong = list(dict.fromkeys(key.step for key in differing if key.quantity in FROM_THE_FORWARD))
    shown = [*wrong, *(key.step for key in differing), *measurement.steps]
    if not shown:
        return
    layers = Layers(measurement, shown[0])
    report.differences = list(_rows(measurement, layers, shown[0]))
    if measurement.obstacle is not None:
        return
    if wrong:
        cause = cause_in_gradient(measurement, layers, wrong[0])
        if not cause.is_certain and (item := chance_behind(measurement, shown[0])):
            report.unchecked.append(item)
        else:
            enter(cause, wrong, acceptance, report)
    elif item := too_noisy(measurement):
        report.unchecked.append(item)
    elif measurement.resolution and not differing:
        note = f"a difference of {percent(measurement.resolution)} of the gradient would have shown"
        report.coverage.notes.append(note)
    gaps = measurement.gaps.by_key.items()
    if spoiled := [k.name or k.quantity for k, gap in gaps if not (gap.is_finite or gap.differs)]:
        report.unchecked.append(f"{some_of(spoiled)}: not finite on either side")


def enter(cause: Cause, steps: list[Step], acceptance: Acceptance, report: Report) -> None:
    """Add a finding that was seen on these steps."""
    finding, place = cause.finding, cause.place
    finding.count, finding.last_step = len(steps), steps[-1] if len(steps) > 1 else None
    if place is not None and place.locations:
        finding.location, *finding.callers = place.locations
    acceptance.apply(finding, () if place is None else place.scopes, None)
    report.findings.append(finding)


def mark_unpaired(theirs: list[str], ours: list[str], report: Report) -> None:
    """List the trainable parameters of the reference and of the candidate that have no partner."""
    for names, role in zip((theirs, ours), ROLES, strict=True):
        if names:
            report.unchecked.append(f"{some_of(names)}: only the {role} trains such weights")


def _rows(measurement: Measurement, layers: Layers, step: Step) -> Iterator[LayerDifference]:
    for name, gap in layers.outputs():
        yield _row("output", name, step, gap)
    for quantity in (Quantity.LOSS, Quantity.GRADIENT, Quantity.UPDATE):
        worst: dict[str, Gap] = {}
        for key, gap in measurement.of(quantity, step).items():
            worst[key.name] = max(worst.get(key.name, gap), gap, key=lambda each: each.offset.whole)
        yield from (_row(str(quantity), name, step, gap) for name, gap in worst.items())


def _row(quantity: str, name: str, step: Step, gap: Gap) -> LayerDifference:
    """It shows the test that comes nearest to failing, so that the bar tells the result."""
    pairs = zip(map(abs, gap.offset), gap.limit, strict=True)
    error, limit = max(pairs, key=lambda pair: (share(*pair), pair[1]))
    size = gap.size or (gap.offset.whole if math.isfinite(gap.offset.whole) else 0.0) or 1.0
    relative = error / size if math.isfinite(error) else None
    return LayerDifference(quantity, name, relative, limit / size, gap.differs, step)
