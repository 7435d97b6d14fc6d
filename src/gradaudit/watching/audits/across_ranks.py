"""The part of an audit that needs the other ranks: what their losses make of this one's weights.

The result is held against the step only later, when all ranks' statements are in.
"""

import math

from torch import Tensor

from gradaudit.auditing.between_ranks import BetweenRanks
from gradaudit.auditing.examination import Examination
from gradaudit.auditing.kernels import why_not_called_again
from gradaudit.auditing.terms import last_multipliers
from gradaudit.numerics.reductions import dot, norm
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Severity
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import FunctionCall, Kind, Op, Visibility, differentiating_call
from gradaudit.tape.record.builder import TapeBuilder
from gradaudit.tape.record.on_ranks import RankBuilder
from gradaudit.tape.replay.jitter import points
from gradaudit.torch_api import distributed
from gradaudit.watching.audits.job_backward import JobBackward, exchanges_of
from gradaudit.watching.audits.messages import messages_of
from gradaudit.watching.audits.scalings import Scalings
from gradaudit.watching.audits.sites import regions_of, sites_of, sites_of_scalings
from gradaudit.watching.ranks.crossings import Crossings
from gradaudit.watching.ranks.job import Ranks
from gradaudit.watching.ranks.lockstep import WHAT
from gradaudit.watching.ranks.sketch import sketch
from gradaudit.watching.ranks.statement import group_id


class AuditAcrossRanks:
    def __init__(
        self,
        examination: Examination,
        builder: TapeBuilder,
        scalings: Scalings,
        ranks: Ranks,
        acceptance: Acceptance,
    ) -> None:
        self._examination, self._builder, self._ranks = examination, builder, ranks
        self._scalings = scalings
        self._tape = tape = builder.tape
        self._between = BetweenRanks(tape, acceptance)
        self._exchanges = exchanges_of(tape)
        self._ratios: dict[FunctionCall, float] = {}
        self.crossings = Crossings(tape.total, last_multipliers(tape))
        self.crossings.groups = {group_id(each.members) for each, _ in self._exchanges}
        self.crossings.scaled = {name for each in scalings.values() for name in each.parameters}
        if isinstance(builder, RankBuilder):
            self.crossings.messages = messages_of(tape, builder.traffic, acceptance)

    @property
    def is_needed(self) -> bool:
        return bool(self._exchanges or self._examination.for_the_job or self._scalings)

    def run(self, occasion: str, wait: float) -> None:
        crossings, tape, at_points = self.crossings, self._tape, points()
        crossings.bits = {name: 1 << place for place, name in enumerate(tape.weights)}
        crossings.regions = regions_of(tape)
        stops, trusted = self._stops(), self._trusted_functions()
        lockstep = self._ranks.lockstep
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
        tensors = {value: tensor for tensor, value in self._builder.parameters.values()}
        sketches = {}
        for value, gradient in backward.run(self._tape.live):
            if gradient is None or value.op is None:
                continue
            if value.name is not None and value in tensors:
                offsets, shape = (0,) * gradient.dim(), gradient.shape
                if distributed.is_dtensor(tensor := tensors[value]):
                    offsets, shape = (
                        distributed.part_of(tensor, self._ranks.rank).offsets,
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
        """The breaks that this rank has reported or accepted by itself. They count only once."""
        reported = (cause for cause in self._examination.by_cause if cause.rule == "detached")
        stops = {op for cause in reported for op in cause.all_ops()}
        breaks = (op for op in self._tape.live if not op.passes_grad or op.kind is Kind.REATTACH)
        tracked = (op for op in breaks if any(value.in_autograd_graph for value in op.inputs))
        return stops | set(filter(self._between.is_accepted_break, tracked))

    def _trusted_functions(self) -> set[FunctionCall]:
        """Those that this rank has judged by itself, and whose backward the tape does not give."""
        examination = self._examination
        trusted = set(examination.analysis.black_boxes)
        for cause, finding in examination.by_cause.items():
            if cause.rule != "wrong-backward":
                continue
            calls = {differentiating_call(op) for op in cause.all_ops() if op.kind is Kind.EXIT}
            if not calls:
                how = "accepted" if finding.severity is Severity.INTENDED else "reported"
                raise UncheckedError(f"{WHAT}: it passes a change that has been {how}")
            trusted.update(filter(None, calls))
        for call in trusted:
            if call.visibility is Visibility.COMPILED:
                raise UncheckedError(f"{WHAT}: it passes compiled code")
            if (obstacle := why_not_called_again(call, self._tape)) is not None:
                raise UncheckedError(f"{WHAT}: it passes {call.name}, and {obstacle}")
        return trusted
