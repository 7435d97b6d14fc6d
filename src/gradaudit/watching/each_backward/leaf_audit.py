"""Judges each backward of a piece of code from its tape, and gathers the results."""

import math
import weakref
from collections.abc import Iterable, Sequence
from contextlib import closing

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.examination import Examination, examine
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Location, Severity
from gradaudit.report.report import Coverage, Report
from gradaudit.report.unchecked import UncheckedError
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.watching.audits.cached_gradients import CachedGradients
from gradaudit.watching.audits.compiled_code import audit_compiled_calls
from gradaudit.watching.audits.returned_numbers import returned_numbers
from gradaudit.watching.audits.rollouts import Rollouts, breaks_behind
from gradaudit.watching.each_backward.leaf_recording import LeafRecording
from gradaudit.watching.each_backward.prepared_data import are_prepared
from gradaudit.watching.events import Backward
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.tracked import Tracked, weights_sample

_UNTRAINED_MODEL = (
    "no weight of that model gets a gradient from this loss, so it may be a teacher or a target; "
    "requires_grad_(False) would say so"
)


class LeafAuditor:
    def __init__(self, acceptance: Acceptance) -> None:
        self.log = RunLog(acceptance)
        self.audited = 0
        self.has_scaler = False  # whose overflows are no faults
        self._inventory = Inventory(None, None)
        acceptance.aliases = self._inventory.aliases
        self._rollouts, self._caches = Rollouts(), CachedGradients()
        self._prepared: set[Location | None] = set()  # the lines whose results may be data
        self._updates = 0  # how often weights have moved between two backward calls
        self._last_weights: list[weakref.ref[Tensor]] = []
        self._last_sample: dict[int, int] = {}

    def audit(
        self,
        recording: LeafRecording,
        backward: Backward,
        leaves: Sequence[Tensor],
        optimizers: Iterable[Optimizer],
    ) -> None:
        """The backward has run. ``leaves`` are those of its graph."""
        tape, log, where = recording.tape, self.log, backward.origin.at_line()
        if recording.failure is not None:
            raise recording.failure
        if not math.isfinite(tape.total):
            raise UncheckedError(f"the backward{where}: its loss is NaN or infinite")
        weights = recording.name_weights(self._inventory)
        if not weights:
            raise UncheckedError(f"the backward{where}: it reaches no recorded weight")
        self._count_update(weights)
        reached = _reached(weights, leaves, recording)
        if trained := _trained_with(reached, optimizers):
            # A critic's loss depends on the generator's weights, but is not meant to move them.
            recording.restrict_to(p.name for p in weights if p.key in trained | reached)
            tape.link()
        tape.store.budget.require_room_to_work()
        analysis = Analysis(tape)
        examination = examine(analysis, log.acceptance)
        if not trained:
            self._excuse_untrained_models(examination.findings, reached)
        with log.unchecked.guard("detached paths"):
            self._hold_back_early_verdicts(examination, recording, weights, backward)
        self._enter(examination, backward)
        calls = audit_compiled_calls(recording, analysis, self._inventory, log, backward)
        with log.unchecked.guard("compiled code"), closing(calls):
            for eager in calls:
                self._enter(eager, backward)
        for note in recording.notes:
            log.note(note)
        if self._caches.delivered():
            log.note("a backward in several parts was held against the whole derivative")
        self.audited += 1

    def give_up_waiting(self) -> None:
        """No later backward will explain the findings that wait for one."""
        self._enter_late(self._caches.give_up())
        for finding, _ in self._rollouts.give_up(math.inf):
            if finding.location in self._prepared:
                self.log.unchecked.mark(
                    f"what is computed from weights at {finding.location} before the loss begins: "
                    "it may be the test's data; computed in a fixture, it is taken for that"
                )
            else:
                self.log.add(finding, self.audited)

    def report(self, calls: int) -> Report:
        report = self.log.report(0, list(self._inventory.sizes.values()), [], {})
        coverage, scope = report.coverage, f"{self.audited:,} audited of {calls:,} backward calls"
        report.coverage = Coverage(scope, coverage.parameters, coverage.weights, coverage.notes)
        report.unchecked = self.log.unchecked.items
        for finding in report.findings:  # a test has no steps
            finding.step = finding.last_step = None
        return report

    def _count_update(self, weights: list[Tracked]) -> None:
        earlier = [Tracked(t) for t in (ref() for ref in self._last_weights) if t is not None]
        sample = weights_sample(earlier)
        self._updates += any(number != self._last_sample[key] for key, number in sample.items())
        self._last_weights = [weakref.ref(weight.tensor) for weight in weights]
        self._last_sample = weights_sample(weights)

    def _excuse_untrained_models(self, findings: list[Finding], reached: set[int]) -> None:
        """A module's weights require a gradient unless someone says otherwise."""
        untrained: set[str] = set()
        for model in self._inventory.models:
            parameters = self._inventory.parameters_in(model)
            if reached.isdisjoint(parameter.key for parameter in parameters):
                untrained.update(parameter.name for parameter in parameters)
        for finding in findings:
            is_open = finding.rule == "detached" and finding.severity is Severity.ERROR
            if is_open and untrained.issuperset(finding.parameters):
                finding.severity, finding.advice = Severity.WARNING, _UNTRAINED_MODEL

    def _hold_back_early_verdicts(
        self,
        examination: Examination,
        recording: LeafRecording,
        weights: list[Tracked],
        backward: Backward,
    ) -> None:
        """A stored rollout and a backward in parts both show themselves in a later backward."""
        self._enter_late(self._rollouts.decide(recording.builder, self._updates))
        by_name = {weight.name: weight for weight in weights}
        self._caches.hold_back(examination, recording, by_name, self._updates)
        for finding in examination.findings:
            breaks = breaks_behind(finding, examination)
            if breaks and are_prepared(breaks, recording.tape, backward.origin):
                self._prepared.add(finding.location)
        self._rollouts.hold_back(examination, recording.builder, self._updates)

    def _enter_late(self, late: list[tuple[Finding, int]]) -> None:
        for finding, _ in late:
            self.log.add(finding, self.audited)

    def _enter(self, examination: Examination, backward: Backward) -> None:
        log = self.log
        for finding in examination.findings:
            if finding.rule == "non-finite" and self.has_scaler:
                where = backward.origin.at_line()
                log.unchecked.mark(f"the backward{where}: it overflows under a gradient scaler")
            else:
                log.add(finding, self.audited)
        for item in examination.unchecked:
            log.unchecked.mark(item)
        with log.unchecked.guard("numbers that leave torch"):
            for item in returned_numbers(examination.analysis):
                log.unchecked.mark(item)


def _reached(
    weights: list[Tracked], leaves: Sequence[Tensor], recording: LeafRecording
) -> set[int]:
    """Only their gradient shows the weights inside a reentrant checkpoint."""
    on_tape = recording.tape.weights
    with_gradient = {name for name, value in on_tape.items() if value.stored_grad is not None}
    return {*map(id, leaves), *(weight.key for weight in weights if weight.name in with_gradient)}


def _trained_with(reached: set[int], optimizers: Iterable[Optimizer]) -> set[int]:
    """All the parameters of the optimizers that hold any of these."""
    held = (set(map(id, parameters_of(optimizer))) for optimizer in optimizers)
    return {key for keys in held if not keys.isdisjoint(reached) for key in keys}
