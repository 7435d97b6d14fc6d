"""What is compared of a graph: its shape, but for rearrangements, and the parts that make it."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from gradaudit.torch_api.autograd_graph import NO_GRADIENT
from gradaudit.watching.tripwires.node_kinds import NodeKind, Weight
from gradaudit.watching.tripwires.shape import EdgeKind, GraphTerm, Shape

# A node that has an input without a gradient: its kind, and those of all its inputs.
DeadEnd = tuple[NodeKind | None, ...]


@dataclass(eq=False)
class Outline:
    digest: int  # of the exact shape
    size: int
    edges: set[EdgeKind]
    consumers: dict[Weight, set[NodeKind]]
    forms: dict[Weight, Hashable]  # the shape and dtype of each weight
    endings: frozenset[Hashable]  # of its terms
    dead_ends: set[DeadEnd]

    @staticmethod
    def of_whole(shape: Shape) -> "Outline":
        return _outline(shape, shape.starts, shape.terms)

    @staticmethod
    def of_terms(shape: Shape, terms: Collection[GraphTerm]) -> "Outline":
        """Outline these terms without the head, which changes when others are added to them."""
        return _outline(shape, [term.core for term in terms], terms)


def _outline(shape: Shape, starts: list[int], terms: Collection[GraphTerm]) -> Outline:
    starts = [shape.source_of(place) for place in starts]
    order = list(dict.fromkeys(starts))
    numbers = {place: number for number, place in enumerate(order)}
    code: list[Hashable] = [numbers[place] for place in starts]
    numbers[NO_GRADIENT] = NO_GRADIENT
    consumers: dict[Weight, set[NodeKind]] = {}
    for place in order:  # which grows meanwhile
        code.append(shape.kinds[place])
        for parent in shape.sources[place]:
            if parent not in numbers:
                numbers[parent] = len(order)
                order.append(parent)
            code.append(numbers[parent])
            if parent != NO_GRADIENT and isinstance(weight := shape.kinds[parent], Weight):
                consumers.setdefault(weight, set()).add(shape.kinds[place])
    forms: dict[Weight, Hashable] = {weight: shape.forms[weight] for weight in consumers}
    endings = frozenset(map(shape.ending_of, terms))
    dead_ends = {
        (shape.kinds[place], *(None if s == NO_GRADIENT else shape.kinds[s] for s in sources))
        for place in order
        if NO_GRADIENT in (sources := shape.sources[place])
    }
    edges = shape.edges_from(order)
    return Outline(hash(tuple(code)), len(order), edges, consumers, forms, endings, dead_ends)
