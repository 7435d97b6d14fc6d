"""Judges what only whole steps have: updates, edits between steps, and losses in several parts."""

import math
from dataclasses import dataclass
from operator import ne

from gradaudit.comparing.findings import RULE, Cause, common_factor, finding_for
from gradaudit.comparing.gaps import Offset
from gradaudit.comparing.measurement import FROM_THE_FORWARD, Measurement
from gradaudit.comparing.sample import Key, Quantity, Step
from gradaudit.comparing.step_files import RecordedRun
from gradaudit.comparing.verdict import enter
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.reductions import finite, norm
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import Report

# Adam divides by 1 - beta**step, which keeps few digits where a kernel works it out in float32.
_ROUNDING_OF_A_RATE = 1e-3
_SAME_SETTING = 1e-6  # a rate may be kept as a float32 tensor
_SAME_FACTOR = 0.02

Layout = list[int]  # the backward calls of each rank


@dataclass(frozen=True)
class StepComparison:
    """The measured steps of two programs, and the report that the findings go into."""

    measurement: Measurement
    theirs: RecordedRun
    ours: RecordedRun
    acceptance: Acceptance
    report: Report

    def allow_for_weights(self) -> None:
        """An update is known only to the rounding of the weight that it is added to."""
        for key, gap in self.measurement.gaps.by_key.items():
            if key.quantity not in (Quantity.UPDATE, Quantity.WEIGHT):
                continue
            rounding = max(eps(run.pieces(key)[0].file.dtype) for run in (self.theirs, self.ours))
            if key.quantity is Quantity.WEIGHT:
                gap.floor = Offset(*[2 * rounding * gap.size] * 2)
                continue
            least = rounding * norm(finite(self.theirs.weights_after(key)))
            if is_low_precision(rounding):  # then so are its moments
                least += thresholds.ROUNDINGS_OF_A_DIFFERENCE * rounding * gap.size
            gap.allow(least + _ROUNDING_OF_A_RATE * gap.size, least)

    def set_aside_split_losses(self) -> None:
        """A sum over other micro-batches or ranks may differ, though the step is the same."""
        measurement = self.measurement
        if not all(measurement.of(Quantity.LOSS, step) for step in measurement.steps):
            note = "the loss was not compared, since no backward began at one"
            self.report.coverage.notes.append(note)
        losses = (key for key in measurement.gaps.by_key if key.quantity is Quantity.LOSS)
        measurement.gaps.advisory = {key for key in losses if ne(*self._layouts(key))}

    def judge_edits(self) -> None:
        """Report weights that part between steps, and drop the gradients taken at them."""
        measurement = self.measurement
        if not (wrong := _differing_by_step(measurement, Quantity.WEIGHT)):
            return
        first = next(iter(wrong))
        finding = finding_for(measurement, wrong[first])
        finding.message = (
            f"between steps, the programs change weights differently: {finding.message}"
        )
        finding.label = "the weights were equal after this step"
        finding.advice = "look for code that clamps, decays, averages or loads weights"
        place = measurement.plain[1].place_of(Quantity.UPDATE, (first or 0) - 1, finding.parameters)
        enter(Cause(finding, place), list(wrong), self.acceptance, self.report)
        gaps = measurement.gaps
        gaps.by_key = {
            key: gap
            for key, gap in gaps.by_key.items()
            if not (key.step in wrong and key.quantity in FROM_THE_FORWARD)
        }
        if finding.severity is not Severity.ERROR:
            self.report.unchecked.append(
                f"the gradients from step {first} on: they are of other weights"
            )

    def judge_updates(self) -> None:
        """Both optimizers were given the reference's gradient, so this is a cause of its own."""
        measurement = self.measurement
        lacking = {
            key.name
            for keys in _differing_by_step(measurement, Quantity.GRADIENT).values()
            for key in keys
            if not (self.theirs.pieces(key) and self.ours.pieces(key))  # None cannot be given
        }
        by_step = _differing_by_step(measurement, Quantity.UPDATE)
        by_step = {
            step: [k for k in keys if k.name not in lacking] for step, keys in by_step.items()
        }
        if not (wrong := {step: keys for step, keys in by_step.items() if keys}):
            return
        first = next(iter(wrong))
        finding = finding_for(measurement, wrong[first])
        finding.label = "given the same gradient, this step moves the weights differently"
        if (factor := common_factor(measurement, Quantity.UPDATE, first)) is not None:
            finding.message = f"the update is {factor.text} times the reference's"
        settings = [
            _settings_of(run, first, finding.parameters[0]) for run in (self.theirs, self.ours)
        ]
        if changes := _changed_settings(*settings):
            finding.message += f": {'; '.join(changes)}"
        else:
            finding.advice = "its settings are the same: look at the optimizer's code and its state"
        place = measurement.plain[1].place_of(Quantity.UPDATE, first, finding.parameters)
        enter(Cause(finding, place), list(wrong), self.acceptance, self.report)

    def judge_split_losses(self) -> None:
        """Judge the losses of steps that are split differently, if nothing else in them differs."""
        measurement, gaps = self.measurement, self.measurement.gaps
        if any(key.quantity in FROM_THE_FORWARD for key in gaps.differing()):
            return
        wrong = [key for key in gaps.by_key if key in gaps.advisory and gaps.by_key[key].differs]
        if not wrong:
            return
        theirs, ours = (float(sample.tensors[wrong[0]]) for sample in measurement.plain)
        text = f"the losses of its backward calls come to {ours:.6g}"
        text += f", and the reference's to {theirs:.6g}"
        if theirs and _is_a_count(ours / theirs, *self._layouts(wrong[0])):
            self.report.coverage.notes.append(
                f"the candidate divides the gradient, not the loss: {text}"
            )
            return
        finding = Finding(RULE, Severity.WARNING, f"the gradient agrees, but {text}")
        finding.step, finding.label = wrong[0].step, "the loss differs"
        finding.advice = (
            "this is harmless if the gradient is divided later, unless clipping hides it"
        )
        place = measurement.plain[1].place_of(Quantity.LOSS, wrong[0].step)
        enter(Cause(finding, place), [key.step for key in wrong], self.acceptance, self.report)

    def _layouts(self, key: Key) -> list[Layout]:
        steps = (run.entries(key.step or 0) for run in (self.theirs, self.ours))
        return [[len(entry.losses) for entry in entries] for entries in steps]


def _is_a_count(factor: float, theirs: Layout, ours: Layout) -> bool:
    """Return whether a factor is that between the numbers of backward calls or of ranks."""
    counts = ours[0] / max(theirs[0], 1), len(theirs) / len(ours)
    options = *counts, math.prod(counts)
    return any(n != 1 and math.isclose(factor, n, rel_tol=_SAME_FACTOR) for n in options)


def _differing_by_step(measurement: Measurement, quantity: Quantity) -> dict[Step, list[Key]]:
    found: dict[Step, list[Key]] = {}
    for key in measurement.gaps.differing():
        if key.quantity is quantity:
            found.setdefault(key.step, []).append(key)
    return found


def _settings_of(run: RecordedRun, step: Step, name: str) -> dict[str, object]:
    return next(e.settings[name] for e in run.entries(step or 0) if name in e.settings)


def _changed_settings(theirs: dict[str, object], ours: dict[str, object]) -> list[str]:
    def differs(their: object, our: object) -> bool:
        if isinstance(their, float) and isinstance(our, float):
            return not math.isclose(their, our, rel_tol=_SAME_SETTING)
        return their != our

    return [
        f"{name} is {_shown(value)}, and the reference's {_shown(theirs[name])}"
        for name, value in ours.items()
        if name in theirs and differs(theirs[name], value)
    ]


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
