"""The graphs that audits have seen, and whether another one is new.

A steady graph is held to its exact shape. Mixtures of experts, LayerDrop and recurrent nets have
a new shape on most steps. Once a run has shown that, only the parts are compared, since those
saturate quickly: the kinds of edge, the terms, and who consumes each weight.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from gradaudit.numerics import thresholds
from gradaudit.watching.tripwires.node_kinds import NodeKind, Weight, name_of
from gradaudit.watching.tripwires.outline import DeadEnd, Outline
from gradaudit.watching.tripwires.shape import ANY_WEIGHT, EdgeKind, GraphTerm, Shape

_SHAPES_THAT_VARY = 4  # new arrangements of known parts, before a graph counts as one that varies

_MOST_NAMES = 3
_NEVER_AUDITED = "the graph changed, and that graph was never audited"


@dataclass(frozen=True)
class Surprise:
    key: Hashable  # the same when it comes again
    description: str
    adds_something: bool  # else it may be no more than a layer or an expert that sat a step out


class KnownGraphs:
    def __init__(self) -> None:
        self._digests: set[int] = set()
        self._kinds: set[NodeKind] = set()
        self._edges: set[EdgeKind] = set()
        self._endings: set[Hashable] = set()
        self._sets_of_endings: set[frozenset[Hashable]] = set()
        self._consumers: dict[Weight, set[NodeKind]] = {}
        self._consumers_by_form: dict[Hashable, set[NodeKind]] = {}
        self._dead_ends: set[DeadEnd] = set()
        self._largest: dict[frozenset[Weight], int] = {}  # size of a graph over these weights
        self._rearranged: set[int] = set()
        self._doubted: set[int] = set()

    @property
    def vary(self) -> bool:
        return len(self._rearranged) >= _SHAPES_THAT_VARY

    def learn(self, outline: Outline) -> None:
        self._doubted.discard(outline.digest)
        if outline.digest in self._digests:
            return
        self._digests.add(outline.digest)
        self._kinds.update(kind for edge in outline.edges for kind in edge)
        self._edges |= outline.edges
        self._endings |= outline.endings
        self._dead_ends |= {*outline.dead_ends, *map(_at_any_weight, outline.dead_ends)}
        self._sets_of_endings.add(outline.endings)
        for weight, kinds in outline.consumers.items():
            self._consumers.setdefault(weight, set()).update(kinds)
            self._consumers_by_form.setdefault(outline.forms[weight], set()).update(kinds)
        if not self.vary:
            weights = frozenset(outline.consumers)
            self._largest[weights] = max(self._largest.get(weights, 0), outline.size)

    def doubt(self, outline: Outline) -> None:
        """Take a known graph for new again, since its latest audit has not passed it."""
        if self.surprise(outline) is None:
            self._doubted.add(outline.digest)

    def count(self, outline: Outline) -> None:
        """Count a backward's graph. Enough new arrangements of known parts end the exact test."""
        if not self.vary and outline.digest not in self._digests and not self._new_parts(outline):
            self._rearranged.add(outline.digest)

    def surprise(self, outline: Outline) -> Surprise | None:
        if outline.digest in self._doubted:
            return Surprise(outline.digest, "the graph did not pass its last audit", False)
        if outline.digest in self._digests:
            return None
        if new_parts := self._new_parts(outline):
            return Surprise(new_parts, self._describe(outline), adds_something=True)
        if dead_ends := self._new_dead_ends(outline):
            return Surprise(dead_ends, _NEVER_AUDITED, adds_something=True)
        if self.vary:
            return None
        has_grown = outline.size > self._largest.get(frozenset(outline.consumers), outline.size)
        return Surprise(outline.digest, _NEVER_AUDITED, has_grown)

    def new_terms(self, shape: Shape, terms: list[GraphTerm]) -> list[GraphTerm]:
        """Return the terms whose removal leaves an audited graph, or ``[]``."""
        unknown = [term for term in terms if self._is_unknown(shape, term)]
        if len(unknown) == len(terms):
            return []  # it may serve an attack or a Fisher estimate, which needs its gradient
        # A new term that is made of known parts is most often the last.
        last = range(max(len(terms) - thresholds.MOST_TERMS, 1), len(terms))[::-1]
        guesses = [unknown, *(terms[n:] for n in last), *([terms[n - 1]] for n in last)]
        for guess in filter(None, guesses):
            rest = Outline.of_terms(shape, [term for term in terms if term not in guess])
            if rest.endings in self._sets_of_endings and self.surprise(rest) is None:
                return guess
        return []

    def _is_unknown(self, shape: Shape, term: GraphTerm) -> bool:
        return shape.ending_of(term) not in self._endings or self._are_new_operations(
            shape.edges_from(term.own)
        )

    def _new_parts(self, outline: Outline) -> frozenset[Hashable]:
        parts: set[Hashable] = set(outline.endings - self._endings)
        if self._are_new_operations(outline.edges):
            parts |= outline.edges - self._edges
        for weight, kinds in outline.consumers.items():
            # An expert that is chosen for the first time is used as the others of its form are.
            usual = self._consumers.get(weight) or self._consumers_by_form.get(
                outline.forms[weight]
            )
            parts.update((weight, kind) for kind in kinds.difference(usual or ()))
        return frozenset(parts)

    def _new_dead_ends(self, outline: Outline) -> frozenset[DeadEnd]:
        """Return where gradient newly stops. A detached path does that, and a skipped layer not."""
        if self.vary:
            return frozenset(map(_at_any_weight, outline.dead_ends)) - self._dead_ends
        known = (
            end
            for end in outline.dead_ends
            if all(kind in self._consumers for kind in end if isinstance(kind, Weight))
        )
        return frozenset(known) - self._dead_ends

    def _are_new_operations(self, edges: set[EdgeKind]) -> bool:
        """Return whether these edges hold a new kind of node, or one with new edges on both sides.

        Leaving a layer out makes a new edge too, but no such node.
        """
        new = edges - self._edges
        consumers, parents = {edge[0] for edge in new}, {edge[1] for edge in new}
        return not consumers.isdisjoint(parents) or not (consumers | parents) <= self._kinds

    def _describe(self, outline: Outline) -> str:
        kinds = {edge[0] for edge in outline.edges} - self._kinds
        names = sorted({name_of(kind) for kind in kinds})
        if not names or not self._kinds:
            return _NEVER_AUDITED
        listed = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
        return f"{_NEVER_AUDITED} (new in it: {listed})"


def _at_any_weight(end: DeadEnd) -> DeadEnd:
    """Leave out which weight it is, and what made the other inputs, since those vary."""
    inputs = (kind and (ANY_WEIGHT if isinstance(kind, Weight) else "a result") for kind in end[1:])
    return end[0], *inputs
