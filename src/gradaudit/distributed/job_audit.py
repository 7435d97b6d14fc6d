"""The part of an audit that needs the other ranks: what their losses make of this one's weights.

The result is held against the step only later, when all ranks' statements are in.
"""

import math

from torch import Tensor

from gradaudit.auditing.between_ranks import BetweenRanks
from gradaudit.auditing.examination import Examination
from gradaudit.auditing.kernels import why_not_called_again
from gradaudit.auditing.terms import last_multipliers
from gradaudit.distributed.crossings import Crossings
from gradaudit.distributed.job_backward import JobBackward, exchanges_of
from gradaudit.distributed.lockstep import WHAT, Lockstep
from gradaudit.distributed.message_sources import messages_of
from gradaudit.distributed.scalings import Scalings
from gradaudit.distributed.sites import regions_of, sites_of, sites_of_scalings
from gradaudit.distributed.sketch import sketch
from gradaudit.distributed.statement import group_id
from gradaudit.distributed.transfers import Traffic
from gradaudit.numerics.reductions import dot, norm
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Severity
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import FunctionCall, Kind, Op, Visibility, differentiating_call
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.jitter import points
from gradaudit.torch_api import distributed


class AuditAcrossRanks:
    def __init__(
        self,
        examination: Examination,
        view: TapeView,
        traffic: Traffic | None,
        scalings: Scalings,
        rank: int,
        acceptance: Acceptance,
    ) -> None:
        self._examination, self._view, self._rank = examination, view, rank
        self._scalings = scalings
        self._tape = tape = view.tape
        self._between = BetweenRanks(tape, acceptance)
        self._exchanges = exchanges_of(tape)
        self._ratios: dict[FunctionCall, float] = {}
        self.crossings = Crossings(tape.total, last_multipliers(tape))
        self.crossings.groups = {group_id(each.members) for each, _ in self._exchanges}
        self.crossings.scaled = {name for each in scalings.values() for name in each.parameters}
        if traffic is not None:
            self.crossings.messages = messages_of(tape, traffic.in_view(view), acceptance)

    @property
    def is_needed(self) -> bool:
        return bool(self._exchanges or self._examination.for_the_job or self._scalings)

    def run(self, lockstep: Lockstep, occasion: str, wait: float) -> None:
        crossings, tape, at_points = self.crossings, self._tape, points()
        crossings.bits = {name: 1 << place for place, name in enumerate(tape.weights)}
        crossings.regions = regions_of(tape)
        stops, trusted = self._stops(), self._trusted_functions()
        with lockstep.session(occasion, self._exchanges * len(at_points), wait):
            passes = (JobBackward(tape, point, lockstep, stops, trusted) for point in at_points)
            exact, *jittered = map(self._sketches, passes)
        crossings.true = {}
        for name, true in exact.items():
            squares = [norm(other.get(name, 0) - true) ** 2 for other in jittered]
            crossings.true[name] = true, math.sqrt(sum(squares) / len(squares))
        disputes = self._examination.for_the_job
        crossings.sites = sites_of(tape, disputes, crossings.bits, self._ratios)
        crossings.sites += sites_of_scalings(self._scalings, crossings.bits)

    def _sketches(self, backward: JobBackward) -> dict[str, Tensor]:
        tensors = {value: tensor for tensor, value in self._view.parameters.values()}
        sketches = {}
        for value, gradient in backward.run(self._tape.live):
            if gradient is None or value.op is None:
                continue
            if value.name is not None and value in tensors:
                offsets, shape = (0,) * gradient.dim(), gradient.shape
                if distributed.is_dtensor(tensor := tensors[value]):
                    offsets, shape = (
                        distributed.part_of(tensor, self._rank).offsets,
                        tensor.shape,
                    )
                sketches[value.name] = sketch(gradient, offsets, shape)
            call = value.op.function_call if value.op.kind is Kind.ENTER else None
            if call in self._tape.communicating and call and call not in self._ratios:
                observed, square = value.observed_grad, float(dot(gradient, gradient).sum())
                if observed is not None and square:
                    self._ratios[call] = float(dot(observed, gradient).sum()) / square
        return sketches

    def _stops(self) -> set[Op]:
        """Return the breaks that this rank has reported or accepted, so that they count once."""
        reported = (cause for cause in self._examination.by_cause if cause.rule == "detached")
        stops = {op for cause in reported for op in cause.all_ops()}
        breaks = (op for op in self._tape.live if not op.passes_grad or op.kind is Kind.REATTACH)
        tracked = (op for op in breaks if any(value.in_autograd_graph for value in op.inputs))
        return stops | set(filter(self._between.is_accepted_break, tracked))

    def _trusted_functions(self) -> set[FunctionCall]:
        """Return the Functions that this rank has judged itself, whose backward the tape lacks."""
        examination = self._examination
        trusted = set(examination.analysis.black_boxes)
        for cause, finding in examination.by_cause.items():
            if cause.rule != "wrong-backward":
                continue
            calls = {differentiating_call(op) for op in cause.all_ops() if op.kind is Kind.EXIT}
            if not calls:
                how = "an accepted" if finding.severity is Severity.INTENDED else "a reported"
                raise UncheckedError(f"{WHAT}: it passes through {how} hook or edit")
            trusted.update(filter(None, calls))
        for call in trusted:
            if call.visibility is Visibility.COMPILED:
                raise UncheckedError(f"{WHAT}: it passes compiled code")
            if (obstacle := why_not_called_again(call, self._tape)) is not None:
                raise UncheckedError(f"{WHAT}: it passes {call.name}, and {obstacle}")
        return trusted
