"""Tells what a test has prepared for a loss from what the loss detaches itself.

A test may compute a target or old log-probabilities from the weights, and hand them to the loss.
With a single backward nothing shows whether they are data, so they are neither error nor cleared.
"""

from gradaudit.auditing.checks.breaks import place_of_break
from gradaudit.tape.graph import Kind, Op, Tape
from gradaudit.tape.origin import Origin


def are_prepared(breaks: list[Op], tape: Tape, backward: Origin) -> bool:
    """Return whether these breaks, all older than the graph, lie outside the code that made it."""
    differentiated = tape.differentiated()
    graph = [op for op in tape.live if _is_in_graph(op) and differentiated.issuperset(op.outputs)]
    lines = {op.origin.line() for op in graph}
    functions = {code for op in graph for code in op.origin.functions()} - backward.functions()
    for op in breaks:
        origin, _ = place_of_break(op)
        if origin.line() in lines or not functions.isdisjoint(origin.functions()):
            return False
        if _is_a_bare_weight(op):
            return False
    return True


def _is_in_graph(op: Op) -> bool:
    return op.kind is not Kind.WEIGHT and any(value.in_autograd_graph for value in op.outputs)


def _is_a_bare_weight(op: Op) -> bool:
    """Return whether it is a weight that is detached and used as it is, with no preparing."""
    if op.kind is not Kind.DETACH or op.inputs[0].name is None:
        return False
    return any(map(_is_in_graph, op.outputs[0].consumers))
