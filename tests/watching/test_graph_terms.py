"""A loss has the same terms in autograd's graph as on a tape, since one function splits both."""

import pytest
import torch

from gradaudit.auditing.addends import addends_of
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.watching.graph_terms import terms_of

LOSSES = {
    "one term": (lambda a, b: a, ["Exp"]),
    "weighted": (lambda a, b: (a - 0.1 * b) / 4, ["Exp", "Sin"]),
    "Python's sum": (lambda a, b: sum([a, b]), ["Exp", "Sin"]),
    "stacked": (lambda a, b: torch.stack([a, b]).mean(), ["Exp", "Sin"]),
    "a product is one term": (lambda a, b: a * b, ["Mul"]),
    "so is a quotient": (lambda a, b: torch.tensor(1.0) / (a + b), ["Div"]),
}


@pytest.mark.parametrize(("combine", "cores"), LOSSES.values(), ids=LOSSES)
def test_the_terms_of_a_graph(combine, cores):
    weight = torch.tensor(0.5, requires_grad=True)
    graph = Graph.behind([combine(weight.exp(), weight.sin())])
    names = [graph.nodes[term.core.place].name() for term in terms_of(graph)]
    assert names == [f"{core}Backward0" for core in cores]


def test_a_recurrence_is_split_in_linear_time():
    def parts_of(turn):
        return [(turn - 1, 0.5), (turn - 1, 0.5)] if turn else None

    assert [(term.core, term.coefficient) for term in addends_of([200], parts_of)] == [(0, 1.0)]
