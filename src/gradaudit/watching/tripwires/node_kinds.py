"""Gives each node of autograd's graph a kind, by which it is known again on another step."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit.numerics.tensors import is_plain
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph

OTHER_LEAF = "a leaf"
# Under a dispatch mode, as while a step is recorded, torch gives these operations another node.
# A comparison of all its operators and modules with and without one found no others.
_AS_RECORDED = {"ReshapeAliasBackward0": "ViewBackward0", "CtcLossBackward0": "CtcLossBackward1"}
_names_by_type: dict[type, str] = {}


class Weight(NamedTuple):
    """The kind of the node that stands for a parameter."""

    key: int


NodeKind = Hashable  # the name of a node of torch's own, a Weight, or the identity of a Function


def kinds_of(graph: Graph) -> list[NodeKind]:
    """Return the kind of each node. This runs on every step, so it does little."""
    return [_names_by_type.get(type(node)) or _kind_of(node) for node in graph.nodes]


def name_of(kind: NodeKind) -> str:
    """Return the kind as a message shows it."""
    return str(kind[0] if isinstance(kind, tuple) else kind)


def _key_of(parameter: Tensor) -> int:
    """Identify a transposed matrix by its memory, and any other parameter by its identity.

    A layer may wrap the transpose of its weight in a new Parameter on each call, as DoRA does on
    GPT-2. By identity, every step would then have a graph that no audit has seen.
    """
    is_strided_matrix = parameter.dim() == 2 and parameter.layout is torch.strided
    if is_strided_matrix and not parameter.is_contiguous() and is_plain(parameter):
        return hash((private.storage_id(parameter), parameter.storage_offset()))
    return id(parameter)


def _kind_of(node: Node) -> NodeKind:
    if type(node) is private.LeafNode:
        leaf = node.variable  # type: ignore[attr-defined]
        return Weight(_key_of(leaf)) if isinstance(leaf, nn.Parameter) else OTHER_LEAF
    if (function := private.function_class_of(node)) is not None:
        return private.identity_of_function(function)
    name = _AS_RECORDED.get(node.name(), node.name())
    if node.name() == type(node).__name__:  # all Functions written in C++ share one type
        _names_by_type[type(node)] = name
    return name
