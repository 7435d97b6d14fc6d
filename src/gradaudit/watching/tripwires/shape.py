"""A graph as plain data, split into the terms of its loss.

    Add ── NllLoss ── LogSoftmax ── Addmm ──┐
     └──── Mul ── Sum ── Sub ── Add ── Slice ┴─ weight

The additions at the top are the *head*. The second term's *top* is Mul, which holds its
coefficient, and its *core* is Sum. Its *own* nodes are those that no other term reaches, and its
one *exit* is the edge from Slice to the weight.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from gradaudit.torch_api.autograd_graph import NO_GRADIENT, Graph
from gradaudit.watching.graph_terms import terms_of
from gradaudit.watching.tripwires.node_kinds import NodeKind, Weight

# Which of these a graph has depends on strides and on sizes of 1, and none can change a gradient.
_REARRANGEMENTS = {
    *("ViewBackward0", "UnsafeViewBackward0", "CloneBackward0", "AliasBackward0"),
    *("TBackward0", "TransposeBackward0", "PermuteBackward0", "ExpandBackward0"),
    *("SqueezeBackward0", "SqueezeBackward1", "UnsqueezeBackward0"),
}
# torch picks one of these for each batch: on a GPU, a batch with padding gets another kernel.
_FUSED_ATTENTION = {
    "ScaledDotProductFlashAttentionForCpuBackward0",
    "ScaledDotProductFlashAttentionBackward0",
    "ScaledDotProductEfficientAttentionBackward0",
    "ScaledDotProductCudnnAttentionBackward0",
    "ScaledDotProductFusedAttentionOverrideableBackward0",
}
_ATTENTION = "attention"
_DROPOUT = {"NativeDropoutBackward0", "MulBackward0"}
ANY_WEIGHT = "a weight"
_SHARED = -1

EdgeKind = tuple[NodeKind, NodeKind]  # from a node to one of its parents


@dataclass(eq=False)
class GraphTerm:
    """All numbers are places in the graph."""

    consumer: int | None  # the node of the head that takes it; None for a root
    slot: int  # among that node's inputs, or among the roots
    top: int
    core: int
    own: list[int] = field(default_factory=list)
    exits: dict[int, list[int]] = field(default_factory=dict)  # nodes, with slots of their inputs
    signature: frozenset[EdgeKind] = frozenset()  # the edges among its own nodes
    key: Hashable = None  # by which it is known again in another graph


class Shape:
    def __init__(self, graph: Graph, kinds: list[NodeKind]) -> None:
        self.starts, self.parents, self.kinds = graph.starts, graph.parents, kinds
        # The same without rearrangements.
        self.sources = [[self.source_of(parent) for parent in row] for row in self.parents]
        self.forms = {
            kind: (leaf.shape, leaf.dtype)
            for kind, node in zip(self.kinds, graph.nodes, strict=True)
            if isinstance(kind, Weight) and (leaf := getattr(node, "variable", None)) is not None
        }
        self.terms = [
            GraphTerm(top.consumer, top.slot, top.place, core.place)
            for top, core, _ in terms_of(graph)
        ]
        self._joined: set[int] = set()  # nodes that count as a part of their consumer
        self._join_biases_to_products()
        self._give_attention_one_form()
        self.general_kinds = [ANY_WEIGHT if isinstance(k, Weight) else k for k in self.kinds]
        self._find_own_nodes()
        self._give_keys()

    def inputs_of(self, place: int) -> list[int]:
        return [parent for parent in self.parents[place] if parent != NO_GRADIENT]

    def source_of(self, place: int) -> int:
        while place != NO_GRADIENT and self.kinds[place] in _REARRANGEMENTS:
            place = self.parents[place][0]
        return place

    def edges_from(self, places: Iterable[int]) -> set[EdgeKind]:
        kinds = self.general_kinds
        computing = filter(self.computes, places)
        return {
            (kinds[n], kinds[p]) for n in computing for p in self.sources[n] if p != NO_GRADIENT
        }

    def ending_of(self, term: GraphTerm) -> Hashable:
        """Return the term's last two operations, which stay the same when the graph varies."""
        return frozenset(self.edges_from([self.source_of(term.core)]))

    def computes(self, place: int) -> bool:
        return self.kinds[place] not in _REARRANGEMENTS and place not in self._joined

    def _join_biases_to_products(self) -> None:
        """Make each linear layer one node. torch makes one or two, by the strides of its input."""
        uses = Counter(parent for parents in self.parents for parent in parents)
        for place, sources in enumerate(self.sources):
            if self.kinds[place] != "AddBackward0" or NO_GRADIENT in sources:
                continue
            product, bias = sources
            is_linear = self.kinds[product] == "MmBackward0" and isinstance(
                self.kinds[bias], Weight
            )
            if is_linear and uses[product] == 1:
                self.kinds[place], self.sources[place] = (
                    "AddmmBackward0",
                    [bias, *self.sources[product]],
                )
                self._joined.add(product)

    def _give_attention_one_form(self) -> None:
        """Make each ``scaled_dot_product_attention`` one node, whichever kernel torch chose."""
        for place, kind in enumerate(self.kinds):
            if kind in _FUSED_ATTENTION:
                # Only some kernels have a place for the gradient of a mask.
                query, key, value, *mask = self.sources[place]
                operands = [query, key, value, *(m for m in mask if m != NO_GRADIENT)]
            elif kind == "BmmBackward0" and (formula := self._attention_formula(place)):
                inside, operands = formula
                self._joined.update(inside)
            else:
                continue
            self.kinds[place], self.sources[place] = _ATTENTION, operands

    def _attention_formula(self, product: int) -> tuple[list[int], list[int]] | None:
        """Return the inner nodes and the operands, if torch's plain attention ends at this product.

        That is ``dropout(safe_softmax((query * c) @ (key * c) + mask)) @ value``.
        """
        inside: list[int] = []

        def past(place: int, kinds: Collection[str]) -> int:
            """Step over a node of these kinds, if all its other inputs are constants."""
            if place == NO_GRADIENT or self.kinds[place] not in kinds:
                return place
            source, *others = self.sources[place]
            if any(other != NO_GRADIENT for other in others):
                return place
            inside.append(place)
            return source

        weights, value = self.sources[product]
        softmax = past(weights, _DROPOUT)
        masked = past(softmax, ["SafeSoftmaxBackward0"])
        scores = past(masked, ["AddBackward0"])
        if masked == softmax or scores == NO_GRADIENT or self.kinds[scores] != "BmmBackward0":
            return None
        query, key = (past(factor, ["MulBackward1"]) for factor in self.sources[scores])
        return [*inside, scores], [query, key, value]

    def _find_own_nodes(self) -> None:
        owners: dict[int, int] = {}
        for number, term in enumerate(self.terms):
            pending = [term.top]
            while pending:
                place = pending.pop()
                owner = owners.get(place)
                if owner not in (number, _SHARED):
                    inputs = self.inputs_of(place)
                    owners[place] = number if owner is None and inputs else _SHARED
                    pending += inputs
        for place, owner in owners.items():
            if owner == _SHARED:
                continue
            term = self.terms[owner]
            term.own.append(place)
            parents = enumerate(self.parents[place])
            if slots := [slot for slot, parent in parents if owners.get(parent) == _SHARED]:
                term.exits[place] = slots
        for term in self.terms:
            if not term.own and term.consumer is not None:
                term.exits[term.consumer] = [term.slot]

    def _give_keys(self) -> None:
        """Give each term its key. Terms with one signature are told apart by their order."""
        for term in self.terms:
            own = set(term.own)
            term.signature = frozenset(
                (self.kinds[place], self.kinds[source] if source in own else None)
                for place in filter(self.computes, own)
                for source in self.sources[place]
            )
        counts = Counter(term.signature for term in self.terms)
        earlier: Counter[frozenset[EdgeKind]] = Counter()
        for term in self.terms:
            term.key = term.signature, earlier[term.signature], counts[term.signature]
            earlier[term.signature] += 1
