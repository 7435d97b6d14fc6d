"""Splits the loss of an autograd graph into terms, as ``auditing/terms.py`` does on a tape."""

from collections import Counter
from typing import NamedTuple

from gradaudit.auditing.addends import Addend, addends_of
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import NO_GRADIENT, Graph

_ADDITIONS = {"AddBackward0", "SubBackward0"}
_STACKS = {"StackBackward0", "CatBackward0"}
_DIVISIONS = {"DivBackward0", "DivBackward1"}
_LINEAR_IN_ONE_INPUT = {
    *_ADDITIONS,
    *_DIVISIONS,
    *("AddBackward1", "SubBackward1", "RsubBackward1", "MulBackward0", "MulBackward1"),
    *("NegBackward0", "ToCopyBackward0", "CloneBackward0", "SumBackward0", "MeanBackward0"),
    *("ViewBackward0", "ReshapeAliasBackward0", "SqueezeBackward0", "UnsqueezeBackward0"),
}


class Link(NamedTuple):
    """The way to the node at ``place``: an input of its ``consumer``, or without one a root."""

    consumer: int | None
    slot: int
    place: int


def terms_of(graph: Graph) -> list[Addend[Link]]:
    """Return the terms from left to right. A sum that several nodes use is not split."""
    uses = Counter([*graph.links, *graph.starts])

    def inputs_of(place: int) -> list[Link]:
        parents = enumerate(graph.parents[place])
        return [Link(place, slot, parent) for slot, parent in parents if parent != NO_GRADIENT]

    def size_of(place: int) -> int:
        return private.output_size(graph.nodes[place])

    def only_scales(place: int) -> bool:
        name, inputs = graph.nodes[place].name(), inputs_of(place)
        is_linear = name in _LINEAR_IN_ONE_INPUT and len(inputs) == 1
        return uses[place] == 1 and is_linear and (name not in _DIVISIONS or not inputs[0].slot)

    def parts_of(link: Link) -> list[tuple[Link, float]] | None:
        place = link.place
        if size_of(place) != 1:
            return None
        while only_scales(place):  # down to the next scalar, or to a stack of them
            (inner,) = inputs_of(place)
            if size_of(inner.place) == 1:
                return [(inner, 1.0)]
            place = inner.place
        name = graph.nodes[place].name()
        adds = name in _ADDITIONS and place == link.place
        stacks = name in _STACKS and size_of(place) == len(graph.parents[place])
        is_sum = uses[place] == 1 and (adds or stacks)
        return [(part, 1.0) for part in inputs_of(place)] if is_sum else None

    return addends_of([Link(None, *start) for start in enumerate(graph.starts)], parts_of)
