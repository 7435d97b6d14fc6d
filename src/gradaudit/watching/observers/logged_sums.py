"""Hears sums that are read for a log, and finds terms in them that no backward ran through.

It reads autograd's graph, which keeps its shape after a backward, so the read may come at any time.
"""

import re
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.numerics import thresholds
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.watching.events import TermLeftOut
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.phase import Phase

_ADDS = re.compile(r"(Add|Sub|Stack)Backward")
_SCALES = re.compile(r"(Mul|Div|Neg|ToCopy|Clone|Sum|Mean)Backward")


@dataclass(eq=False, slots=True)
class _Outline:
    """What is needed of one of autograd's nodes, without the tensors that it has saved."""

    sequence: int
    is_leaf: bool
    is_linear: bool
    key: int | None  # of a watched parameter
    parents: list["_Outline"] = field(default_factory=list)


_Terms = list[Node | _Outline]


class LoggedSums:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._reads: dict[object, tuple[_Terms, Origin]] = {}
        # Numbers that are made of detached terms, by id, each with the nodes of those terms.
        self._detached: dict[int, tuple[weakref.ref[Tensor], _Terms]] = {}
        # For each of the last steps: autograd's count at its start, and the nodes that ran in it.
        self._steps: deque[tuple[int, set[int]]] = deque(maxlen=thresholds.PLANS_KEPT)

    def start(self) -> None:
        if not self._steps:
            self.begin_step(recorded=True)

    def begin_step(self, recorded: bool) -> None:
        """What was read is judged by the next step at the latest, and then lets go of its graph."""
        self._detached.clear()
        if recorded:
            self._steps.append((private.next_sequence(), set()))
            self.let_go_of_nodes()
        else:
            self._steps.clear()
            self._reads.clear()

    def read(self, tensor: Tensor) -> None:
        nodes = self._terms_in(tensor)
        if nodes and self._steps and len(self._reads) < thresholds.MOST_TERMS:
            origin = Origin.here()
            self._reads[origin.instruction()] = nodes, origin

    def combined(self, result: Tensor, parts: Sequence[Tensor], adds: bool) -> None:
        """Follow a sum outside autograd's graph, such as ``task.detach() + balance.detach()``."""
        terms = [nodes for part in parts if (nodes := self._terms_in(part))]
        if terms and (adds or len(terms) == 1) and len(self._detached) < thresholds.MOST_WRITES:
            self._detached[id(result)] = weakref.ref(result), list({*chain(*terms)})
        else:
            self._detached.pop(id(result), None)

    def _terms_in(self, tensor: Tensor) -> _Terms:
        if tensor.grad_fn is not None:
            return [tensor.grad_fn]
        known, nodes = self._detached.get(id(tensor), (lambda: None, []))
        return nodes if known() is tensor else []

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        if self._steps:
            nodes = private.nodes_behind([root.grad_fn for root in roots if root.grad_fn])
            self._steps[-1][1].update(map(private.node_sequence, nodes))
        self.let_go_of_nodes()

    def let_go_of_nodes(self) -> None:
        """Keep outlines in their place. A term that is only logged would hold its activations."""
        if not (self._reads or self._detached):
            return
        self._detached = {k: pair for k, pair in self._detached.items() if pair[0]() is not None}
        held = [terms for terms, _ in self._reads.values()]
        held += [terms for _, terms in self._detached.values()]
        outlines = self._outlines([t for t in chain(*held) if not isinstance(t, _Outline)])
        for terms in held:
            terms[:] = [term if isinstance(term, _Outline) else outlines[term] for term in terms]

    def left_out(self, phase: Phase) -> Iterator[TermLeftOut]:
        """Terms that only this optimizer could have trained, in sums of which it trained others."""
        self.let_go_of_nodes()
        for line, (terms, origin) in list(self._reads.items()):
            trained, untrained = self._split([t for t in terms if isinstance(t, _Outline)])
            if untrained and phase.keys.isdisjoint(_keys_behind(trained + untrained)):
                continue  # another optimizer's
            del self._reads[line]
            if not untrained or phase.keys.isdisjoint(_keys_behind(trained)):
                continue
            for term in untrained:
                keys = _keys_behind([term])
                if keys and keys <= phase.keys:
                    parameters = [p for p in phase.parameters if p.key in keys]
                    yield TermLeftOut(dict.fromkeys(parameters), origin, origin.mark)

    def _split(self, roots: list[_Outline]) -> tuple[list[_Outline], list[_Outline]]:
        trained, untrained, pending, seen = [], [], list(roots), set()
        while pending:
            node = pending.pop()
            if node in seen or node.sequence < self._steps[0][0] or node.is_leaf:
                continue  # of an older node it is not known whether it ran
            seen.add(node)
            if any(node.sequence in ran for _, ran in self._steps):
                trained.append(node)
            elif node.is_linear:
                pending += node.parents
            else:
                untrained.append(node)
        return trained, untrained

    def _outlines(self, roots: list[Node]) -> dict[Node, _Outline]:
        """Return an outline for each of these nodes, and for all behind them."""
        parents = {
            node: [parent for parent, _ in node.next_functions if parent is not None]
            for node in private.nodes_behind(list(filter(private.is_alive, roots)))
        }
        outlines = {root: _Outline(0, True, False, None) for root in roots}
        for node, own in parents.items():
            leaf = getattr(node, "variable", None)
            key = None if leaf is None or self._inventory.get(leaf) is None else id(leaf)
            is_linear = _is_linear_in_scalars(node, own)
            outlines[node] = _Outline(private.node_sequence(node), leaf is not None, is_linear, key)
        for node, own in parents.items():
            outlines[node].parents = [outlines[parent] for parent in own]
        return outlines


def _keys_behind(roots: list[_Outline]) -> set[int]:
    seen, pending = set(roots), list(roots)
    while pending:
        fresh = set(pending.pop().parents) - seen
        seen |= fresh
        pending += fresh
    return {node.key for node in seen if node.key is not None}


def _is_linear_in_scalars(node: Node, parents: list[Node]) -> bool:
    if not (_ADDS.match(node.name()) or (_SCALES.match(node.name()) and len(parents) == 1)):
        return False
    return all(private.output_size(p) == 1 or p.name().startswith("Stack") for p in parents)
