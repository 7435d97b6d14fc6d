"""Keeps the shapes of recent graphs, so that a steady run only walks its graph."""

from collections.abc import Collection

from gradaudit.numerics import thresholds
from gradaudit.watching.tripwires.graph import Graph
from gradaudit.watching.tripwires.outline import Outline
from gradaudit.watching.tripwires.shape import GraphTerm, Shape


class RecentShapes:
    def __init__(self) -> None:
        self._shapes: dict[int, tuple[Shape, Outline]] = {}
        self._parts: dict[tuple[GraphTerm, ...], Outline] = {}
        self._nodes = 0

    def of(self, graph: Graph) -> tuple[Shape, Outline]:
        if graph.digest not in self._shapes:
            self._make_room(len(graph.nodes))
            shape = Shape(graph)
            self._shapes[graph.digest] = shape, Outline.of_whole(shape)
        return self._shapes[graph.digest]

    def outline_of(self, shape: Shape, terms: Collection[GraphTerm]) -> Outline:
        key = tuple(terms)
        if key not in self._parts:
            self._make_room(len(shape.kinds))
            self._parts[key] = Outline.of_terms(shape, terms)
        return self._parts[key]

    def _make_room(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > thresholds.MOST_NODES_KEPT:
            self._shapes, self._parts, self._nodes = {}, {}, nodes
