"""Lets go of the parts of autograd's graph that only a recording keeps alive.

A node holds its saved tensors. So a metric that was computed from the logits with gradients on,
and dropped at once, would otherwise take its memory until the end of the backward.
"""

import weakref
from contextlib import suppress
from typing import cast

from torch.autograd.graph import Node

from gradaudit.tape.record.builder import TapeBuilder
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph

_KEY = "gradaudit.leftovers"  # in the metadata of autograd's node


class _Mark:
    """It lives as long as its node, which itself cannot be held weakly."""


def drop_unreachable_nodes(builder: TapeBuilder) -> bool:
    """Let go of all nodes, and take back those that the user's tensors still lead to.

    To walk the graph first would not do, since a dead node keeps its inputs alive. Return whether
    every node that lives on was found again. Run this unobserved.
    """
    builder.tie_to_nodes()
    edges, calls = builder.edges, builder.function_calls.nodes
    outputs = [(_mark(node), index, value) for (node, index), value in edges.items()]
    functions = [(_mark(node), call) for node, call in calls.items()]
    edges.clear()
    calls.clear()
    starts = []
    for tensor in builder.aliasing.held_tensors():
        with suppress(RuntimeError):  # a view that autograd forbids
            starts += [] if tensor.grad_fn is None else [tensor.grad_fn]
    found = {_metadata(node).pop(_KEY, None): node for node in Graph.from_nodes(starts).nodes}
    found.pop(None, None)
    edges.update({(found[mark()], n): value for mark, n, value in outputs if mark() in found})
    calls.update({found[mark()]: call for mark, call in functions if mark() in found})
    marks = [output[0]() for output in outputs] + [function[0]() for function in functions]
    return all(mark is None or mark in found for mark in marks)


def _mark(node: Node) -> "weakref.ref[_Mark]":
    return weakref.ref(_metadata(node).setdefault(_KEY, _Mark()))


def _metadata(node: Node) -> dict[str, _Mark]:
    return cast("dict[str, _Mark]", node.metadata) if private.is_alive(node) else {}
