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

from gradaudit.torch_api import private
from gradaudit.watching.tripwires.graph import NO_GRADIENT, Graph, Kind, Weight

_ADDITIONS = {"AddBackward0", "SubBackward0"}
_STACKS = {"StackBackward0", "CatBackward0"}
_DIVISIONS = {"DivBackward0", "DivBackward1"}
_LINEAR_IN_ONE_INPUT = {
    *_ADDITIONS,
    *_DIVISIONS,
    *("AddBackward1", "SubBackward1", "RsubBackward1", "MulBackward0", "MulBackward1"),
    *("NegBackward0", "ToCopyBackward0", "CloneBackward0", "SumBackward0", "MeanBackward0"),
    *("ViewBackward0", "SqueezeBackward0", "UnsqueezeBackward0"),
}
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

Edge = tuple[Kind, Kind]  # from a node to one of its parents


@dataclass(eq=False)
class GraphTerm:
    """All numbers are places in the graph."""

    consumer: int | None  # the node of the head that takes it; None for a root
    slot: int  # among that node's inputs, or among the roots
    top: int
    core: int
    own: list[int] = field(default_factory=list)
    exits: dict[int, list[int]] = field(default_factory=dict)  # nodes, with slots of their inputs
    signature: frozenset[Edge] = frozenset()  # the edges among its own nodes
    key: Hashable = None  # by which it is known again in another graph


class Shape:
    def __init__(self, graph: Graph) -> None:
        self.starts = graph.starts
        self.kinds: list[Kind] = []
        self.parents: list[list[int]] = []
        for item in graph.code:
            if isinstance(item, int):
                self.parents[-1].append(item)
            else:
                self.kinds.append(item)
                self.parents.append([])
        # The same without rearrangements.
        self.sources = [[self.source_of(parent) for parent in row] for row in self.parents]
        self.forms = {
            kind: (leaf.shape, leaf.dtype)
            for kind, node in zip(self.kinds, graph.nodes, strict=True)
            if isinstance(kind, Weight) and (leaf := getattr(node, "variable", None)) is not None
        }
        self.terms = self._split(graph)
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

    def edges_from(self, places: Iterable[int]) -> set[Edge]:
        kinds = self.general_kinds
        computing = filter(self._computes, places)
        return {
            (kinds[n], kinds[p]) for n in computing for p in self.sources[n] if p != NO_GRADIENT
        }

    def ending_of(self, term: GraphTerm) -> Hashable:
        """The term's last two operations, which stay the same however a model's graph varies."""
        return frozenset(self.edges_from([self.source_of(term.core)]))

    def _computes(self, place: int) -> bool:
        return self.kinds[place] not in _REARRANGEMENTS and place not in self._joined

    def _split(self, graph: Graph) -> list[GraphTerm]:
        uses = Counter(parent for parents in self.parents for parent in parents)
        uses.update(self.starts)
        terms = []
        pending: list[tuple[int | None, int, int]] = []
        pending += [(None, slot, start) for slot, start in enumerate(self.starts)][::-1]
        while pending:
            consumer, slot, top = pending.pop()
            chain = [top]
            while uses[chain[-1]] == 1 and self._is_linear_in_one_input(chain[-1]):
                chain += self.inputs_of(chain[-1])
            sizes = [private.output_size(graph.nodes[place]) for place in chain]
            last, inputs = chain[-1], self.parents[chain[-1]]
            adds_scalars = self.kinds[last] in _ADDITIONS and sizes[-1] == 1
            stacks_scalars = self.kinds[last] in _STACKS and sizes[-1] == len(inputs)
            if uses[last] == 1 and sizes[0] == 1 and (adds_scalars or stacks_scalars):
                pending += [(last, n, p) for n, p in enumerate(inputs) if p != NO_GRADIENT][::-1]
            else:
                scalars = [place for place, size in zip(chain, sizes, strict=True) if size == 1]
                terms.append(GraphTerm(consumer, slot, top, scalars[-1] if scalars else top))
        return terms

    def _is_linear_in_one_input(self, place: int) -> bool:
        kind = self.kinds[place]
        if kind not in _LINEAR_IN_ONE_INPUT or len(self.inputs_of(place)) != 1:
            return False
        return kind not in _DIVISIONS or self.parents[place][0] != NO_GRADIENT

    def _join_biases_to_products(self) -> None:
        """A linear layer is one node or two, depending on the strides of its input."""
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
        """Terms with one signature are told apart by their order."""
        for term in self.terms:
            own = set(term.own)
            term.signature = frozenset(
                (self.kinds[place], self.kinds[source] if source in own else None)
                for place in filter(self._computes, own)
                for source in self.sources[place]
            )
        counts = Counter(term.signature for term in self.terms)
        earlier: Counter[frozenset[Edge]] = Counter()
        for term in self.terms:
            term.key = term.signature, earlier[term.signature], counts[term.signature]
            earlier[term.signature] += 1
