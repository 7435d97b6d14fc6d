"""Ties the terms of autograd's graph to the tape, which knows their values and their lines."""

from collections.abc import Iterable
from functools import cached_property

from torch import Tensor

from gradaudit.auditing.terms import sum_of_magnitudes
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import dot
from gradaudit.tape.graph import Kind, Op, Value
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.forward import contents
from gradaudit.tape.replay.point import Point
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.watching.tripwires.shape import GraphTerm, Shape


class RecordedTerms:
    """A term that lies inside compiled code has no value here, and is left out."""

    def __init__(self, graph: Graph, shape: Shape, view: TapeView) -> None:
        self.view, self.tape, self._shape = view, view.tape, shape
        self.tops: dict[GraphTerm, Value] = {}
        self.cores: dict[GraphTerm, Value] = {}
        for term in shape.terms:
            if term.consumer is None:
                output = graph.roots[term.slot][1]
            else:
                output = graph.nodes[term.consumer].next_functions[term.slot][1]
            top = view.edges.get((graph.nodes[term.top], output))
            core = top if term.core == term.top else view.edges.get((graph.nodes[term.core], 0))
            if top is not None and top.op is not None and top.depends_on_weights:
                self.tops[term] = top
                self.cores[term] = top if core is None or core.op is None else core

    @cached_property
    def quiet(self) -> list[GraphTerm]:
        """The terms that add nothing to the loss, or too little to see."""
        rounding = max(eps(root.dtype) for root in self.tape.seeds) / 2
        shares = {term: self._share(top) for term, top in self.tops.items()}
        total = max(abs(self.tape.total), *shares.values(), 0.0)
        visible = total * max(thresholds.INVISIBLE_SHARE, rounding)
        return [term for term, share in shares.items() if share <= visible]

    @cached_property
    def main(self) -> GraphTerm | None:
        """The visible term with the most nodes of its own. Without it there is no training."""
        visible = [term for term in self._shape.terms if term not in self.quiet]
        return max(visible, key=lambda term: len(term.own), default=None)

    def origin(self, term: GraphTerm) -> Origin:
        op = self.cores[term].op
        return Origin(()) if op is None else op.origin

    def are_empty(self, terms: Iterable[GraphTerm]) -> bool:
        """Return whether all are quiet, and not by addends that cancel as centred advantages do."""
        visible = thresholds.INVISIBLE_SHARE * abs(self.tape.total)
        return all(t in self.quiet and sum_of_magnitudes(self.cores[t]) <= visible for t in terms)

    def only_lacks_coefficient(self, term: GraphTerm) -> bool:
        """Return whether the term is zero only by its coefficient, as in a warm-up."""
        core = self.cores[term]
        coefficient = self._coefficients.get(core)
        return coefficient is not None and not coefficient.any() and bool(contents(core).any())

    def terms_of(self, ops: Iterable[Op]) -> set[GraphTerm] | None:
        """Return the terms that these operations belong to, or None if one is no term's own."""
        # Within a Function, what was read into NumPy seems to lead nowhere.
        places = [op.index for op in ops if op.index in self.owners or not op.function_call]
        owners = set(map(self.owners.get, places))
        terms = {owner for owner in owners if owner is not None}
        return terms if owners and None not in owners else None

    @cached_property
    def owners(self) -> dict[int, GraphTerm | None]:
        """The one term that each operation beneath the head feeds, or None if it feeds several.

        Operations go by their index, which is the same in every view of a tape.
        """
        fed: dict[Value, set[GraphTerm]] = {}
        for term, top in self.tops.items():
            fed.setdefault(top, set()).add(term)
        owners = {}
        for op in reversed(self.tape.live):
            terms = set().union(*(fed.get(value, ()) for value in op.outputs))
            if not terms:
                continue
            owners[op.index] = next(iter(terms)) if len(terms) == 1 else None
            call = op.function_call if op.kind is Kind.EXIT else None
            for value in op.inputs + (call.inputs if call else []):
                if len(fed.setdefault(value, set())) < 2:  # two are as good as all
                    fed[value].update(list(terms)[:2])
        return owners

    def _share(self, top: Value) -> float:
        coefficient = self._coefficients.get(top)
        return 0.0 if coefficient is None else abs(float(dot(coefficient, contents(top)).sum()))

    @cached_property
    def _coefficients(self) -> dict[Value, Tensor]:
        """The loss's derivative at each top and core. It is followed no further."""
        cores = set(self.cores.values())
        wanted = cores | set(self.tops.values())
        first = min((value.op.index for value in wanted if value.op), default=0)
        backward = BackwardPass(
            Point(), self.tape.seeds, stops=lambda op: True, anchored=cores.__contains__
        )
        gradients = backward.run([op for op in self.tape.live if op.index >= first])
        return {value: g for value, g in gradients if value in wanted and g is not None}
