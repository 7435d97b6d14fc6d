"""Notes the sums that are read for a log, and finds terms in them that no backward ran through.

It reads autograd's graph, which keeps its shape after a backward, so the read may come at any time.
It keeps no node, since a term that is only logged would then hold on to its activations.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from gradaudit.live.inventory import Inventory
from gradaudit.numerics import thresholds
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import NO_GRADIENT, Graph
from gradaudit.watching.events import TermLeftOut
from gradaudit.watching.graph_terms import terms_of
from gradaudit.watching.optimizers import WatchedOptimizer


@dataclass(frozen=True, eq=False)
class _PlainGraph:
    parents: list[list[int]]
    keys: dict[int, int]  # of the watched parameters, by their places


class _Term(NamedTuple):
    sequence: int  # autograd's number for its node
    graph: _PlainGraph
    place: int


class LoggedSums:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._reads: dict[object, tuple[list[_Term], Origin]] = {}  # by line
        self._split: dict[int, list[_Term]] = {}  # the sums of this step, by their nodes' numbers
        # Numbers that are made of detached terms, by id.
        self._detached: dict[int, tuple[weakref.ref[Tensor], list[_Term]]] = {}
        # For each of the last steps: autograd's count at its start, and the nodes that ran in it.
        self._steps: deque[tuple[int, set[int]]] = deque(maxlen=thresholds.STEPS_BETWEEN_OPTIMIZERS)

    def start(self) -> None:
        if not self._steps:
            self.begin_step(recorded=True)

    def begin_step(self, recorded: bool) -> None:
        self._detached.clear()
        self._split.clear()
        if recorded:
            self._steps.append((private.next_sequence(), set()))
        else:
            self._steps.clear()
            self._reads.clear()

    def read(self, tensor: Tensor) -> None:
        if len(self._reads) < thresholds.MOST_TERMS and (terms := self._terms_in(tensor)):
            origin = Origin.here()
            self._reads[origin.instruction()] = terms, origin

    def combined(self, result: Tensor, parts: Sequence[Tensor], adds: bool) -> None:
        """Follow a sum outside autograd's graph, such as ``task.detach() + balance.detach()``."""
        terms = [own for part in parts if (own := self._terms_in(part))]
        if terms and (adds or len(terms) == 1) and len(self._detached) < thresholds.MOST_WRITES:
            self._detached[id(result)] = weakref.ref(result), list({*chain(*terms)})
        else:
            self._detached.pop(id(result), None)

    def before_backward(self, graph: Graph) -> None:
        if self._steps:
            self._steps[-1][1].update(map(private.node_sequence, graph.nodes))

    def left_out(self, optimizer: WatchedOptimizer) -> Iterator[TermLeftOut]:
        """Yield the terms that only this optimizer could train, in sums that it trains in part."""
        for line, (terms, origin) in list(self._reads.items()):
            # Of an older node it is not known whether it ran.
            recent = [term for term in terms if term.sequence >= self._steps[0][0]]
            trained = [t for t in recent if any(t.sequence in ran for _, ran in self._steps)]
            untrained = [term for term in recent if term not in trained]
            if untrained and optimizer.keys.isdisjoint(_keys_behind(recent)):
                continue  # another optimizer's
            del self._reads[line]
            if not untrained or optimizer.keys.isdisjoint(_keys_behind(trained)):
                continue
            for keys in (_keys_behind([term]) for term in untrained):
                if keys and keys <= optimizer.keys:
                    parameters = [p for p in optimizer.parameters if p.key in keys]
                    yield TermLeftOut(dict.fromkeys(parameters), origin, origin.mark)

    def _terms_in(self, tensor: Tensor) -> list[_Term]:
        if not self._steps:
            return []
        if tensor.grad_fn is None:
            known, terms = self._detached.get(id(tensor), (lambda: None, []))
            return terms if known() is tensor else []
        sequence = private.node_sequence(tensor.grad_fn)
        if sequence not in self._split:
            self._split[sequence] = self._terms_of(Graph.behind([tensor]))
        return self._split[sequence]

    def _terms_of(self, graph: Graph) -> list[_Term]:
        leaves = {
            n: node.variable for n, node in enumerate(graph.nodes) if hasattr(node, "variable")
        }
        keys = {place: id(leaf) for place, leaf in leaves.items() if self._inventory.get(leaf)}
        plain, places = _PlainGraph(graph.parents, keys), [t.core.place for t in terms_of(graph)]
        computed = (place for place in places if place not in leaves)
        return [_Term(private.node_sequence(graph.nodes[n]), plain, n) for n in computed]


def _keys_behind(terms: Iterable[_Term]) -> set[int]:
    """Return the keys of the watched parameters that these terms depend on."""
    pending = [(term.graph, term.place) for term in terms]
    seen = set(pending)
    while pending:
        graph, place = pending.pop()
        new = {(graph, parent) for parent in graph.parents[place] if parent != NO_GRADIENT} - seen
        seen |= new
        pending += new
    return {graph.keys[place] for graph, place in seen if place in graph.keys}
