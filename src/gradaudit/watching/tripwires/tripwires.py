"""Inspects every backward for a graph that no audit has seen, and for a quiet term that wakes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from gradaudit.watching.events import Backward
from gradaudit.watching.options import Action
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.tripwires.graph import Graph
from gradaudit.watching.tripwires.inspection import Inspection
from gradaudit.watching.tripwires.known_graphs import KnownGraphs
from gradaudit.watching.tripwires.outline import Outline
from gradaudit.watching.tripwires.recent_shapes import RecentShapes
from gradaudit.watching.tripwires.shape import GraphTerm
from gradaudit.watching.tripwires.taps import ALWAYS, NEVER
from gradaudit.watching.tripwires.trips import Trip, WaitingTrips
from gradaudit.watching.tripwires.wires import Wire, Wires

_VARIES = (
    "the graph differs from step to step, so between audits its parts were compared, "
    "and not its exact shape"
)


class Tripwires:
    """A watch clears whatever it has audited. A guard clears only what it found nothing in."""

    def __init__(self, log: RunLog, action: Action | None) -> None:
        self.waiting = WaitingTrips(log.unchecked, is_guarded=action is not None)
        self.wires = Wires()
        self.drops = action == "drop"
        self._log, self._shapes = log, RecentShapes()
        self._audited = KnownGraphs()
        self._cleared = self._audited if action is None else KnownGraphs()

    def inspect(self, graph: Graph, scale: Tensor | None) -> Inspection:
        inspection = Inspection(graph, *self._shapes.of(graph), scale)
        if self.wires:
            for term in inspection.shape.terms:
                if (wire := self.wires.get(term)) is not None:
                    inspection.wires[term] = wire
                    inspection.tap(term, ALWAYS if wire.is_cut else NEVER)
        self._count(self._outlines(inspection))
        return inspection

    def inspect_inner(self, inspection: Inspection, roots: Sequence[Tensor]) -> None:
        """A backward inside the backward runs a graph that did not exist before."""
        _, outline = self._shapes.of(Graph(roots))
        if outline not in inspection.inner:
            inspection.inner.append(outline)
            self._count([outline])

    def has_new_graph(self, inspection: Inspection) -> bool:
        return any(self._cleared.surprise(outline) for outline in self._outlines(inspection))

    def has_tripped(self, inspection: Inspection) -> bool:
        """Once the backward has run."""
        return self.has_new_graph(inspection) or any(self._woken(inspection))

    def cut_what_was_not_audited(self, inspection: Inspection) -> None:
        """Under "drop", before a backward that will have no audit."""
        for term, wire in inspection.wires.items():
            if not wire.is_cut and not wire.is_honest_awake:
                inspection.tap(term, wire.limit)
        if self.has_new_graph(inspection):
            new = self._cleared.new_terms(inspection.shape, inspection.kept_terms)
            inspection.new_terms = new if all(term.exits for term in new) else []
            for term in inspection.new_terms:
                inspection.tap(term, ALWAYS)

    def learn(self, inspection: Inspection, is_clean: bool) -> None:
        """The backward has been audited."""
        is_cleared = is_clean or self._cleared is self._audited
        body = self._shapes.outline_of(inspection.shape, inspection.kept_terms)
        for outline in (body, *self._outlines(inspection)):
            self._audited.learn(outline)
            if is_cleared:
                self._cleared.learn(outline)
            else:
                self._cleared.doubt(outline)
        if inspection.faulty_terms:
            self._audited.learn(inspection.whole)
        self._arm_wires(inspection, is_cleared)
        self.waiting.drop_the_cleared()

    def enter_trips(self, inspection: Inspection, backward: Backward) -> None:
        """Tell the backward what a guard must do about it, and wait for the audits it needs."""
        trips = [*self._new_graphs(inspection), *self._wakings(inspection)]
        for trip in trips:
            self.waiting.add(trip, backward)
            if trip.holds_back:
                backward.doubts.append(trip.description)
            elif self.drops and trip.needs_audit:
                backward.trimmed.append(trip.description)
        for term in inspection.faulty_terms:
            if (fault := inspection.wires[term].fault) and inspection.taps[term].peak:
                backward.trimmed.append(fault)
        self._log.covered("new-graph", backward.step)
        self._log.covered("waking-term", backward.step)

    def _outlines(self, inspection: Inspection) -> list[Outline]:
        """Of all that runs in the backward, but for the terms that are known to be faulty."""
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
            yield Trip(
                surprise.key,
                surprise.description,
                was_audited=partial(_is_known, self._audited, outline),
                was_cleared=partial(_is_known, settled, outline),
                holds_back=not is_cut,
                needs_audit=surprise.adds_something or is_cut,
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
                f"{wire.title} was too small to see when it was audited, and now sends gradient",
                was_audited=partial(wire.was_audited_at, tap.peak),
                was_cleared=partial(wire.was_cleared_at, tap.peak),
                holds_back=not wire.is_honest_awake and not tap.has_cut,
                needs_audit=not wire.is_honest_awake,
            )

    def _arm_wires(self, inspection: Inspection, is_cleared: bool) -> None:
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
                self.wires.saw_visible(term, is_cleared)
                continue
            if self.wires.has_been_visible(term) and term not in inspection.dormant:
                continue
            wire = inspection.wires[term] = self.wires.arm(term, recorded.origin(term))
            if math.isfinite(peak := inspection.taps[term].peak):  # or no gradient could pass it
                wire.saw(peak, is_cleared)
            was_honest = wire.is_honest_awake or term in inspection.honest_awake
            wire.is_honest_awake = was_honest and is_cleared and term not in inspection.dormant


def _is_known(known: KnownGraphs, outline: Outline) -> bool:
    return known.surprise(outline) is None
