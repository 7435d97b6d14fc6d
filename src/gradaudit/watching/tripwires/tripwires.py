"""Inspects every backward for what no audit has seen: a graph, call or hook, or a waking term."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

from gradaudit.auditing.examination import Examination
from gradaudit.live.audit import Auditor, AuditResult
from gradaudit.live.calls.noted_call import Forward, NotedCall
from gradaudit.live.gradient_hooks import HookRun
from gradaudit.live.recording import LiveRecording
from gradaudit.numerics.readings import Reading
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import Refusal
from gradaudit.tape.graph import Op
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.watching.events import Backward, GradientFates
from gradaudit.watching.options import Action
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.scheduler import Scheduler
from gradaudit.watching.tripwires import early_audit
from gradaudit.watching.tripwires.known_calls import KnownCalls
from gradaudit.watching.tripwires.known_graphs import KnownGraphs
from gradaudit.watching.tripwires.node_kinds import kinds_of
from gradaudit.watching.tripwires.outline import Outline
from gradaudit.watching.tripwires.recorded_terms import RecordedTerms
from gradaudit.watching.tripwires.shape import GraphTerm, Shape
from gradaudit.watching.tripwires.taps import Tap
from gradaudit.watching.tripwires.trips import Trip, WaitingTrips
from gradaudit.watching.tripwires.wires import Wire, Wires

_MOST_NODES_KEPT = 200_000  # in the shapes that are remembered, so as not to split them again

_VARIES = (
    "the graph differs from step to step, so between audits its parts were compared, "
    "and not its exact shape"
)


@dataclass(eq=False)
class Inspection:
    """What the tripwires know of one backward, from before it runs until after its audit."""

    graph: Graph
    shape: Shape
    whole: Outline
    scale: Reading | None  # that a gradient scaler gave the loss
    forward: Forward | None = None
    calls: dict[Hashable, NotedCall] = field(default_factory=dict)  # of the loss head, by kind
    new_calls: dict[Hashable, NotedCall] = field(default_factory=dict)
    is_new: bool = False  # its graph or any of those calls, as of before it runs
    is_judged_by_head: bool = False  # all that is new in its graph has been audited there
    has_unjudged_head: bool = False  # a new call uses what a model may have cut from the graph
    hooks: set[HookRun] = field(default_factory=set)
    inner: list[Outline] = field(default_factory=list)  # as of a reentrant checkpoint
    wires: dict[GraphTerm, Wire] = field(default_factory=dict)
    taps: dict[GraphTerm, Tap] = field(default_factory=dict)
    new_terms: list[GraphTerm] = field(default_factory=list)  # cut for want of an audit
    # On a recorded step:
    recorded: RecordedTerms | None = None
    honest_awake: list[GraphTerm] = field(default_factory=list)
    dormant: set[GraphTerm] = field(default_factory=set)
    audited_early: bool = False

    @property
    def faulty_terms(self) -> list[GraphTerm]:
        return [term for term, wire in self.wires.items() if wire.is_cut]

    @property
    def kept_terms(self) -> list[GraphTerm]:
        return [term for term in self.shape.terms if not self.is_cut(term)]

    def is_cut(self, term: GraphTerm) -> bool:
        return term in self.taps and self.taps[term].always_cuts

    def tap(self, term: GraphTerm, cuts: bool = False) -> None:
        self.taps[term] = Tap(term, self.scale, cuts)

    def leave_out_faulty_terms(self, recording: LiveRecording) -> None:
        """Make the audit after the backward one of the loss without them."""
        if self.recorded is not None and (faulty := self.faulty_terms):
            tops = self.recorded.tops
            nodes = {self.graph.nodes[place] for term in faulty for place in term.own}
            recording.leave_out([tops[term] for term in faulty if term in tops], nodes)

    def leave_dormant_terms_to_wires(self, examination: Examination) -> None:
        """Make a dormant error in a quiet term a warning, since a wire will tell when it wakes.

        Elsewhere, as inside a layer or compiled code, nothing would.
        """
        terms = self.recorded
        for cause, finding in examination.by_cause.items():
            if terms is None or not cause.dormant or finding.severity is not Severity.ERROR:
                continue
            guilty = terms.terms_of(cause.all_ops())
            if guilty is not None and guilty <= set(terms.quiet):
                finding.severity = Severity.WARNING
                self.dormant |= guilty

    def feed_empty_terms(self, ops: list[Op]) -> bool:
        """Return whether any of these operations goes only into terms that are zero."""
        if (terms := self.recorded) is None:
            return False
        return any(fed and terms.are_empty(fed) for fed in (terms.terms_of([op]) for op in ops))


class RecentShapes:
    """Keeps the shapes of recent graphs, so that a steady run only walks its graph."""

    def __init__(self) -> None:
        self._shapes: dict[int, tuple[Shape, Outline]] = {}
        self._parts: dict[tuple[GraphTerm, ...], Outline] = {}
        self._nodes = 0

    def of(self, graph: Graph) -> tuple[Shape, Outline]:
        kinds = kinds_of(graph)
        digest = hash((*graph.starts, *kinds, *graph.links))
        if digest not in self._shapes:
            self._make_room(len(kinds))
            shape = Shape(graph, kinds)
            self._shapes[digest] = shape, Outline.of_whole(shape)
        return self._shapes[digest]

    def outline_of(self, shape: Shape, terms: Collection[GraphTerm]) -> Outline:
        key = tuple(terms)
        if key not in self._parts:
            self._make_room(len(shape.kinds))
            self._parts[key] = Outline.of_terms(shape, terms)
        return self._parts[key]

    def _make_room(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > _MOST_NODES_KEPT:
            self._shapes, self._parts, self._nodes = {}, {}, nodes


class Tripwires:
    """A watch clears whatever it has audited. A guard clears only what it found nothing in."""

    def __init__(
        self, log: RunLog, action: Action | None, scheduler: Scheduler, fates: GradientFates
    ) -> None:
        self.waiting = WaitingTrips(log.unchecked, scheduler, fates)
        self.drops = action == "drop"
        self._log, self._shapes, self._wires = log, RecentShapes(), Wires()
        self._audited = KnownGraphs()
        self._cleared = self._audited if action is None else KnownGraphs()
        self.calls = KnownCalls()
        self._gated_sites: set[Hashable] = set()  # whose loss has a detached path behind a zero

    def inspect(
        self, graph: Graph, forward: Forward, scale: Reading | None, origin: Origin
    ) -> Inspection:
        inspection = self.inspect_second_call(graph, scale)
        self._count(self._outlines(inspection))
        reads_gates = bool(self._gated_sites) and tuple(origin.calls()) in self._gated_sites
        inspection.forward, inspection.calls = forward, forward.kinds(reads_gates)
        inspection.hooks = forward.saving_hooks
        if not self.calls.cleared.issuperset(inspection.calls):
            cleared = self.calls.cleared
            inspection.new_calls = {
                k: call for k, call in inspection.calls.items() if k not in cleared
            }
        inspection.is_new = bool(inspection.new_calls) or self.has_new_graph(inspection)
        return inspection

    def inspect_second_call(self, graph: Graph, scale: Reading | None) -> Inspection:
        inspection = Inspection(graph, *self._shapes.of(graph), scale)
        self.attach_wires(inspection)
        return inspection

    def attach_wires(self, inspection: Inspection) -> None:
        for term in inspection.shape.terms if self._wires else ():
            if (wire := self._wires.get(term)) is not None:
                inspection.wires[term] = wire
                inspection.tap(term, cuts=wire.is_cut)

    def inspect_inner(self, inspection: Inspection, graph: Graph) -> None:
        """Add the graph of a backward inside the backward, which did not exist before."""
        _, outline = self._shapes.of(graph)
        if outline not in inspection.inner:
            inspection.inner.append(outline)
            self._count([outline])

    def has_new_graph(self, inspection: Inspection) -> bool:
        return any(self._cleared.surprise(outline) for outline in self._outlines(inspection))

    def knows_interiors(self, inspection: Inspection) -> bool:
        forward = inspection.forward
        return bool(
            forward and self.calls.knows_interiors(forward, inspection.graph, inspection.shape)
        )

    def has_tripped(self, inspection: Inspection) -> bool:
        """Return whether the backward that has just run needs an audit."""
        graphs = self._new_graphs(inspection) if inspection.is_new or inspection.inner else ()
        if any(trip.holds_back or trip.needs_audit for trip in graphs):
            return True
        has_new_calls = not self.calls.cleared.issuperset(
            [*inspection.new_calls, *inspection.hooks]
        )
        return has_new_calls or any(self._woken(inspection))

    def cut_what_is_not_audited(self, inspection: Inspection, audit: Callable[[], None]) -> None:
        """Under "drop", cut new terms, and those that wake unless ``audit`` then clears them."""
        for term, wire in inspection.wires.items():
            if not wire.is_cut and not wire.is_honest_awake:
                inspection.taps[term].wire, inspection.taps[term].before_cutting = wire, audit
        if self.has_new_graph(inspection) and not inspection.is_judged_by_head:
            new = self._cleared.new_terms(inspection.shape, inspection.kept_terms)
            inspection.new_terms = new if all(term.exits for term in new) else []
            for term in inspection.new_terms:
                inspection.tap(term, cuts=True)

    def learn_from_head(
        self, inspection: Inspection, audit: AuditResult, is_judged: bool, backward: Backward
    ) -> None:
        """Learn from an audit of the loss head. Unless it ``is_judged`` whole, a recording must."""
        is_cleared = self._cleared is self._audited or not (audit.errors or audit.is_undecided)
        calls = inspection.new_calls.items()
        inspection.has_unjudged_head = not is_judged and audit.is_complete
        is_left_to_graph = not inspection.has_unjudged_head
        self.calls.learn(
            [k for k, c in calls if is_judged or (c.in_graph and is_left_to_graph)],
            is_cleared and not audit.awaits_a_term,
        )
        if is_judged and (audit.is_undecided or audit.awaits_a_term):
            inspection.new_calls = {}  # on this step they pass, and on the next they are new again
        inspection.is_judged_by_head = is_judged and self.knows_interiors(inspection)
        if audit.has_closed_gate:
            self._gated_sites.add(backward.site)

    def tap_quiet_terms(self, inspection: Inspection, view: TapeView) -> None:
        """Measure how much gradient each quiet term sends in a backward that is to be audited."""
        terms = RecordedTerms(inspection.graph, inspection.shape, view)
        for term in terms.quiet:
            if term not in inspection.taps:
                inspection.tap(term)
        inspection.recorded = terms
        new = filter(self._wires.is_new, terms.quiet)
        if warming_up := list(filter(terms.only_lacks_coefficient, new)):
            inspection.honest_awake = early_audit.honest_without_coefficient(
                terms, warming_up, self._log.acceptance
            )

    def cut_faulty_terms(
        self, inspection: Inspection, view: TapeView, auditor: Auditor
    ) -> list[Finding]:
        """Audit the terms before the backward, cut the faulty ones, and return the findings."""
        terms, findings = RecordedTerms(inspection.graph, inspection.shape, view), []
        for cause, finding, guilty in early_audit.separable_faults(terms, auditor):
            is_asleep = cause.dormant and guilty <= set(terms.quiet)
            if is_asleep:
                finding.severity = Severity.WARNING
            findings.append(finding)
            for term in guilty:
                wire = inspection.wires[term] = self._wires.arm(term, terms.origin(term))
                wire.is_cut = True
                if not is_asleep:
                    wire.fault = f"{finding.rule} in {wire.title}"
                inspection.tap(term, cuts=True)
        return findings

    def stop_dropping(self, reason: str) -> None:
        """Skip whole steps from now on, where terms would have been cut."""
        self.drops = False
        self._log.note(reason)

    def conclude(self, inspection: Inspection, backward: Backward) -> list[Trip]:
        """Learn from the backward's audit if it had one, and return what has tripped."""
        audit, log = backward.audit, self._log
        if audit.is_complete or audit.has_failed:
            self._learn(inspection, backward)
        trips = list(self._new_graphs(inspection)) if inspection.is_new or inspection.inner else []
        if (inspection.new_calls or inspection.hooks) and not audit.is_complete:
            trips += self.calls.trips(
                inspection.new_calls, inspection.hooks, inspection.has_unjudged_head
            )
        if inspection.wires:
            trips += self._wakings(inspection)
        if self.drops and inspection.taps:
            cut = [trip.description for trip in trips if trip.needs_audit and not trip.holds_back]
            sending = (term for term in inspection.faulty_terms if inspection.taps[term].peak)
            cut += filter(None, (inspection.wires[term].fault for term in sending))
            if cut:
                log.refuse(
                    Refusal(backward.step, "trimmed", "; ".join(dict.fromkeys(cut)), log.rank)
                )
        log.covered("new-graph", backward.step)
        log.covered("waking-term", backward.step)
        return trips

    def _learn(self, inspection: Inspection, backward: Backward) -> None:
        audit = backward.audit
        is_clean = audit.is_complete and not (audit.errors or backward.doubts)
        is_cleared = is_clean or self._cleared is self._audited
        is_settled = self._cleared is self._audited or not audit.is_undecided
        is_settled = is_settled and not audit.awaits_a_term
        self.calls.learn([*inspection.calls, *inspection.hooks], is_cleared and is_settled)
        if is_cleared and inspection.forward is not None:
            self.calls.learn_interiors(inspection.forward, inspection.graph, inspection.shape)
        (self._gated_sites.add if audit.has_closed_gate else self._gated_sites.discard)(
            backward.site
        )
        body = self._shapes.outline_of(inspection.shape, inspection.kept_terms)
        for outline in (body, *self._outlines(inspection)):
            self._audited.learn(outline)
            if is_cleared:
                self._cleared.learn(outline)
            else:
                self._cleared.doubt(outline)
        if inspection.faulty_terms:
            self._audited.learn(inspection.whole)
        self.arm_wires(inspection, is_cleared)
        self.waiting.drop_the_cleared()

    def _outlines(self, inspection: Inspection) -> list[Outline]:
        """Outline all that runs in the backward, but for the terms that are known to be faulty."""
        if not (faulty := inspection.faulty_terms):
            return [inspection.whole, *inspection.inner]
        rest = [term for term in inspection.shape.terms if term not in faulty]
        outer = [self._shapes.outline_of(inspection.shape, rest)] if rest else []
        return [*outer, *inspection.inner]

    def _count(self, outlines: list[Outline]) -> None:
        did_vary = self._cleared.vary
        for known in {self._audited, self._cleared}:
            for outline in outlines:
                known.count(outline)
        if self._cleared.vary and not did_vary:
            self._log.note(_VARIES)
            self.waiting.drop_the_cleared()

    def _new_graphs(self, inspection: Inspection) -> Iterator[Trip]:
        settled = self._audited if self.drops else self._cleared  # a fault in it will be cut
        for outline in self._outlines(inspection):
            if (surprise := self._cleared.surprise(outline)) is None:
                continue
            is_cut = bool(inspection.new_terms) and outline not in inspection.inner
            is_judged = inspection.is_judged_by_head and outline not in inspection.inner
            yield Trip(
                surprise.key,
                surprise.description,
                was_audited=partial(_is_known, self._audited, outline),
                was_cleared=partial(_is_known, settled, outline),
                holds_back=not (is_cut or is_judged),
                needs_audit=(surprise.adds_something or is_cut) and not is_judged,
            )

    def _woken(self, inspection: Inspection) -> Iterator[tuple[GraphTerm, Wire]]:
        for term, wire in inspection.wires.items():
            if not wire.fault and inspection.taps[term].peak > wire.limit:
                yield term, wire

    def _wakings(self, inspection: Inspection) -> Iterator[Trip]:
        for term, wire in self._woken(inspection):
            tap = inspection.taps[term]
            yield Trip(
                wire,
                f"{wire.title} now sends gradient, and was audited only while too small to see",
                was_audited=partial(wire.was_audited_at, tap.peak),
                was_cleared=partial(wire.was_cleared_at, tap.peak),
                holds_back=not wire.is_honest_awake and not tap.has_cut,
                needs_audit=not wire.is_honest_awake,
            )

    def arm_wires(self, inspection: Inspection, is_cleared: bool) -> None:
        recorded = inspection.recorded
        if recorded is None:
            return
        for term in recorded.tops:
            if inspection.is_cut(term):
                wire = inspection.wires[term]
                if inspection.taps[term].peak and not wire.fault:
                    wire.fault = f"a dormant phantom-gradient in {wire.title}"
                continue
            if term not in recorded.quiet:
                self._wires.saw_visible(term, is_cleared)
                continue
            if self._wires.has_been_visible(term) and term not in inspection.dormant:
                continue
            wire = inspection.wires[term] = self._wires.arm(term, recorded.origin(term))
            if math.isfinite(peak := inspection.taps[term].peak):  # or no gradient could pass it
                wire.saw(peak, is_cleared)
            was_honest = wire.is_honest_awake or term in inspection.honest_awake
            wire.is_honest_awake = was_honest and is_cleared and term not in inspection.dormant


def _is_known(known: KnownGraphs, outline: Outline) -> bool:
    return known.surprise(outline) is None
