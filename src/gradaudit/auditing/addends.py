"""The one way to split a sum into its addends, on a tape and in autograd's graph alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

N = TypeVar("N", bound=Hashable)


class Addend(NamedTuple, Generic[N]):
    """In ``a + 0.1 * b``, the second addend's ``top`` is the product and its ``core`` is ``b``."""

    top: N
    core: N
    coefficient: float  # of the core, in the whole sum


def addends_of(
    roots: Sequence[N], parts_of: Callable[[N], Sequence[tuple[N, float]] | None]
) -> list[Addend[N]]:
    """Follow the roots down as far as they are weighted sums, and return the ends, left to right.

    ``parts_of`` gives a node's parts with their factors, or None if it is no such sum. A node
    that several sums share is visited once, since a recurrence would otherwise double the work at
    each turn.
    """
    parts: dict[N, Sequence[tuple[N, float]]] = {}
    order: list[N] = []  # each node after all of its parts
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, is_done = pending.pop()
        if is_done:
            order.append(node)
        elif node not in parts:
            parts[node] = parts_of(node) or ()
            pending.append((node, True))
            pending += [(part, False) for part, _ in reversed(parts[node])]
    coefficients = dict.fromkeys(roots, 1.0)
    tops = {root: root for root in roots}
    for node in reversed(order):
        for part, factor in parts[node]:
            coefficients[part] = coefficients.get(part, 0.0) + coefficients[node] * factor
            tops[part] = tops[node] if len(parts[node]) == 1 else part
    return [Addend(tops[node], node, coefficients[node]) for node in order if not parts[node]]
