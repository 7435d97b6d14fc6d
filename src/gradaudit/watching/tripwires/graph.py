"""Reads autograd's graph before a backward. This runs on every step, so it does little."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit.numerics.tensors import is_plain
from gradaudit.torch_api import private

NO_GRADIENT = -1  # stands among a node's parents for an input that needs none
OTHER_LEAF = "a leaf"
# Under a dispatch mode, as while a step is recorded, torch gives these operations another node.
# A comparison of all its operators and modules with and without one found no others.
_AS_RECORDED = {"ReshapeAliasBackward0": "ViewBackward0", "CtcLossBackward0": "CtcLossBackward1"}
_names_by_type: dict[type, str] = {}


class Weight(NamedTuple):
    """The kind of the node that stands for a parameter."""

    key: int


Kind = Hashable  # the name of a node of torch's own, a Weight, or the identity of a Function


class Graph:
    """``code`` lists each node's kind and then the places of its parents, breadth first."""

    def __init__(self, roots: Sequence[Tensor]) -> None:
        self.roots = [root for root in roots if root.grad_fn is not None]
        nodes: list[Node] = list(dict.fromkeys(r.grad_fn for r in self.roots if r.grad_fn))
        places: dict[Node | None, int] = {node: place for place, node in enumerate(nodes)}
        self.starts = [places[root.grad_fn] for root in self.roots]
        places[None] = NO_GRADIENT
        code: list[Hashable] = []
        for node in nodes:  # which grows meanwhile
            code.append(_names_by_type.get(type(node)) or _kind_of(node))
            for parent, _ in node.next_functions:
                place = places.get(parent)
                if place is None:
                    assert parent is not None
                    place = places[parent] = len(nodes)
                    nodes.append(parent)
                code.append(place)
        self.nodes, self.code = nodes, code
        self.digest = hash((*self.starts, *code))

    @property
    def leaves(self) -> list[Tensor]:
        return [node.variable for node in self.nodes if hasattr(node, "variable")]


def name_of(kind: Kind) -> str:
    """For a message."""
    return str(kind[0] if isinstance(kind, tuple) else kind)


def _key_of(parameter: Tensor) -> int:
    """A transposed matrix goes by its memory, and any other parameter by its identity.

    A layer may wrap the transpose of its weight in a new Parameter on each call, as DoRA does on
    GPT-2. By identity, every step would then have a graph that no audit has seen.
    """
    if parameter.dim() == 2 and is_plain(parameter) and not parameter.is_contiguous():
        return hash((private.storage_id(parameter), parameter.storage_offset()))
    return id(parameter)


def _kind_of(node: Node) -> Kind:
    if type(node) is private.LeafNode:
        leaf = node.variable  # type: ignore[attr-defined]
        return Weight(_key_of(leaf)) if isinstance(leaf, nn.Parameter) else OTHER_LEAF
    if (function := private.function_class_of(node)) is not None:
        return private.identity_of_function(function)
    name = _AS_RECORDED.get(node.name(), node.name())
    if node.name() == type(node).__name__:  # all Functions written in C++ share one type
        _names_by_type[type(node)] = name
    return name
