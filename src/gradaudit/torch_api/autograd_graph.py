"""The one walk of autograd's graph."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

Edge = tuple[Node, int]
"""A node, and which output of its forward is meant."""

NO_GRADIENT = -1  # stands among a node's parents for an input that needs no gradient
_END_OF_PARENTS = -2


class _Farewell:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


def when_freed(node: Node, action: Callable[[], None]) -> None:
    """Run an action once autograd has let go of a node, which takes no weak reference."""
    metadata: Any = node.metadata
    metadata.setdefault("gradaudit.farewells", []).append(_Farewell(action))


class Graph:
    """All nodes that a backward from some edges would run, breadth first.

    A node's *place* is its index in ``nodes``. The walk does not cross an edge for which
    ``ends_at`` is true, and lists it in ``borders``. A watch walks a graph on every step, so the
    walk writes only one flat list, ``links``: each node's parents, and then an end mark.
    """

    def __init__(
        self, roots: Iterable[Edge], ends_at: Callable[[Node, int], bool] | None = None
    ) -> None:
        self.roots = list(roots)
        nodes = list(dict.fromkeys([node for node, _ in self.roots]))
        places: dict[Node | None, int] = {node: place for place, node in enumerate(nodes)}
        self.starts = [places[node] for node, _ in self.roots]
        places[None] = NO_GRADIENT
        links: list[int] = []
        self.borders: list[Edge] = []
        for node in nodes:  # which grows meanwhile
            edges = node.next_functions
            for parent, _ in edges if ends_at is None else self._within_borders(edges, ends_at):
                if parent not in places:
                    places[parent] = len(nodes)
                    nodes.append(parent)  # type: ignore[arg-type]  # None has its place
                links.append(places[parent])
            links.append(_END_OF_PARENTS)
        self.nodes, self.links = nodes, links

    @staticmethod
    def behind(tensors: Iterable[Tensor]) -> "Graph":
        return Graph([(t.grad_fn, t.output_nr) for t in tensors if t.grad_fn is not None])

    @staticmethod
    def from_nodes(nodes: Iterable[Node]) -> "Graph":
        return Graph([(node, 0) for node in nodes])

    @cached_property
    def parents(self) -> list[list[int]]:
        """For each node, the places of the nodes that made its inputs."""
        parents: list[list[int]] = [[]]
        for link in self.links:
            if link == _END_OF_PARENTS:
                parents.append([])
            else:
                parents[-1].append(link)
        return parents[:-1]

    @cached_property
    def leaves(self) -> list[Tensor]:
        """The tensors whose ``.grad`` the backward would write."""
        return [node.variable for node in self.nodes if hasattr(node, "variable")]

    def _within_borders(
        self, edges: Iterable[tuple[Node | None, int]], ends_at: Callable[[Node, int], bool]
    ) -> Iterator[tuple[Node | None, int]]:
        """Yield the edges, with None for the node of each that is a border, and list those."""
        for parent, output in edges:
            if parent is not None and ends_at(parent, output):
                self.borders.append((parent, output))
                parent = None
            yield parent, output


NO_GRAPH = Graph([])
