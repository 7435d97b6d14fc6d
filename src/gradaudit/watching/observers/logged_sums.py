"""Hears sums that are read for a log, and finds terms in them that no backward ran through.

It reads autograd's graph, which keeps its shape after a backward, so the read may come at any time.
"""

import re
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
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


class LoggedSums:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._reads: dict[object, tuple[list[Node], Origin]] = {}
        # Numbers that are made of detached terms, by id, each with the nodes of those terms.
        self._detached: dict[int, tuple[weakref.ref[Tensor], list[Node]]] = {}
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

    def _terms_in(self, tensor: Tensor) -> list[Node]:
        if tensor.grad_fn is not None:
            return [tensor.grad_fn]
        known, nodes = self._detached.get(id(tensor), (lambda: None, []))
        return nodes if known() is tensor else []

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        if self._steps:
            nodes = private.nodes_behind([root.grad_fn for root in roots if root.grad_fn])
            self._steps[-1][1].update(map(private.node_sequence, nodes))

    def left_out(self, phase: Phase) -> Iterator[TermLeftOut]:
        """Terms that only this optimizer could have trained, in sums of which it trained others."""
        for line, (nodes, origin) in list(self._reads.items()):
            trained, untrained = self._split(nodes)
            if untrained and phase.keys.isdisjoint(self._keys_behind(trained + untrained)):
                continue  # another optimizer's
            del self._reads[line]
            if not untrained or phase.keys.isdisjoint(self._keys_behind(trained)):
                continue
            for term in untrained:
                keys = self._keys_behind([term])
                if keys and keys <= phase.keys:
                    parameters = [p for p in phase.parameters if p.key in keys]
                    yield TermLeftOut(dict.fromkeys(parameters), origin, origin.mark)

    def _split(self, roots: list[Node]) -> tuple[list[Node], list[Node]]:
        trained, untrained, pending, seen = [], [], list(roots), set()
        while pending:
            node = pending.pop()
            sequence = private.node_sequence(node)
            if node in seen or sequence < self._steps[0][0] or hasattr(node, "variable"):
                continue  # of an older node it is not known whether it ran
            seen.add(node)
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            if any(sequence in ran for _, ran in self._steps):
                trained.append(node)
            elif _is_linear_in_scalars(node, parents):
                pending += parents
            else:
                untrained.append(node)
        return trained, untrained

    def _keys_behind(self, nodes: list[Node]) -> set[int]:
        leaves = private.leaves_behind(nodes)
        return {id(leaf) for leaf in leaves if self._inventory.get(leaf) is not None}


def _is_linear_in_scalars(node: Node, parents: list[Node]) -> bool:
    if not all(private.output_size(p) == 1 or p.name().startswith("Stack") for p in parents):
        return False
    return bool(_ADDS.match(node.name()) or (_SCALES.match(node.name()) and len(parents) == 1))
