"""Audits each backward of a piece of code that names no model, and gathers the results."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.auditing.examination import Examination
from gradaudit.auditing.kernels import Kernels
from gradaudit.live.audit import IN_PARTS, Auditor, AuditTask
from gradaudit.live.each_backward.leaf_recording import LeafRecording
from gradaudit.live.each_backward.prepared_data import are_prepared
from gradaudit.live.finding_log import FindingLog
from gradaudit.live.inventory import Inventory
from gradaudit.live.rollouts import breaks_behind
from gradaudit.live.tracked import Tracked, weights_sample
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Location, Severity
from gradaudit.report.report import Report
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api.optimizers import parameters_of

_UNTRAINED_MODEL = (
    "no weight of that model gets a gradient from this loss, so it may be a teacher or a target; "
    "requires_grad_(False) would say so"
)


@dataclass(kw_only=True)
class _Task(AuditTask):
    origin: Origin  # of the backward
    untrained: set[str]  # the weights of models that get no gradient at all
    prepared: set[Location | None] = field(default_factory=set)  # lines whose results may be data

    def review(self, examination: Examination, view: TapeView) -> None:
        for finding in examination.findings:
            is_detached = finding.rule == "detached" and finding.severity is Severity.ERROR
            if is_detached and self.untrained.issuperset(finding.parameters):
                finding.severity, finding.advice = Severity.WARNING, _UNTRAINED_MODEL
            breaks = breaks_behind(finding, examination)
            if breaks and are_prepared(breaks, view.tape, self.origin):
                self.prepared.add(finding.location)


class LeafAuditor:
    def __init__(self, acceptance: Acceptance) -> None:
        self.log = FindingLog(acceptance)
        self.has_scaler = False  # whose overflows are no faults
        self._audited = 0
        self._inventory = Inventory(None, None)
        acceptance.aliases = self._inventory.aliases
        self._auditor = Auditor(self._inventory, acceptance, Kernels(), in_a_test=True)
        self._prepared: set[Location | None] = set()
        self._updates = 0  # how often weights have moved between two backward calls
        self._last_weights: list[weakref.ref[Tensor]] = []
        self._last_sample: dict[int, int] = {}

    def audit(
        self,
        recording: LeafRecording,
        origin: Origin,
        leaves: Sequence[Tensor],
        optimizers: Iterable[Optimizer],
    ) -> None:
        """Audit the backward that has just run. ``leaves`` are those of its graph."""
        log, backward = self.log, f"the backward{origin.at_line()}"
        if recording.failure is not None:
            raise recording.failure
        assert recording.view is not None
        if not math.isfinite(recording.view.tape.total):
            raise UncheckedError(f"{backward}: its loss is NaN or infinite")
        weights = recording.name_weights(self._inventory)
        if not weights:
            raise UncheckedError(f"{backward}: it reaches no recorded weight")
        self._count_update(weights)
        reached = _reached(weights, leaves, recording.view)
        trained = _trained_with(reached, optimizers)
        task = _Task(
            self._updates,
            meant=[p.name for p in weights if p.key in trained | reached] if trained else None,
            skips_overflows=self.has_scaler,
            origin=origin,
            untrained=set() if trained else self._weights_of_untrained_models(reached),
            prepared=self._prepared,
        )
        self._auditor.kernels.begin_audit(trusts_earlier_ones=False)
        result = self._auditor.audit_backward(recording, task)
        if not result.is_complete:
            log.unchecked.mark(f"{backward}: it overflows under a gradient scaler")
        for finding in (*(finding for finding, _ in result.other_findings), *result.findings):
            log.add(finding, self._audited)
        for item in result.unchecked:
            log.unchecked.mark(item)
        for note in (*result.notes, *[IN_PARTS] * self._auditor.caches.drop_delivered()):
            log.note(note)
        self._audited += 1

    def give_up_waiting(self) -> None:
        """Enter the deferred findings, since no later backward will explain them."""
        for item in self._auditor.numbers.terms.unsettled():
            self.log.unchecked.mark(str(item))  # a test has no steps
        for finding, _ in self._auditor.caches.give_up():
            self.log.add(finding, self._audited)
        for finding, _ in self._auditor.rollouts.give_up(math.inf):
            if finding.location in self._prepared:
                self.log.unchecked.mark(
                    f"what is computed from weights at {finding.location} before the loss begins: "
                    "it may be the test's data; computed in a fixture, it is taken for that"
                )
            else:
                self.log.add(finding, self._audited)

    def report(self, calls: int) -> Report:
        report = self.log.report_on(list(self._inventory.sizes.values()))
        report.coverage.scope = f"{self._audited:,} audited of {calls:,} backward calls"
        for finding in report.findings:  # a test has no steps
            finding.step = finding.last_step = None
        return report

    def _count_update(self, weights: list[Tracked]) -> None:
        earlier = [Tracked(t) for t in (ref() for ref in self._last_weights) if t is not None]
        sample = weights_sample(earlier)
        self._updates += any(number != self._last_sample[key] for key, number in sample.items())
        self._last_weights = [weakref.ref(weight.tensor) for weight in weights]
        self._last_sample = weights_sample(weights)

    def _weights_of_untrained_models(self, reached: set[int]) -> set[str]:
        """Name the weights of models that the backward does not train, such as a teacher."""
        models = map(self._inventory.parameters_in, self._inventory.models)
        untrained = (own for own in models if reached.isdisjoint(p.key for p in own))
        return {parameter.name for own in untrained for parameter in own}


def _reached(weights: list[Tracked], leaves: Sequence[Tensor], view: TapeView) -> set[int]:
    """Return the keys of the leaves, and of the weights inside reentrant checkpoints."""
    on_tape = view.tape.weights
    with_gradient = {name for name, value in on_tape.items() if value.stored_grad is not None}
    return {*map(id, leaves), *(weight.key for weight in weights if weight.name in with_gradient)}


def _trained_with(reached: set[int], optimizers: Iterable[Optimizer]) -> set[int]:
    """Return the keys of all parameters of the optimizers that hold any of these."""
    held = (set(map(id, parameters_of(optimizer))) for optimizer in optimizers)
    return {key for keys in held if not keys.isdisjoint(reached) for key in keys}
