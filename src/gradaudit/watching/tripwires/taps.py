"""Hooks on the edges by which a term's gradient leaves its own nodes, to measure it or cut it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from gradaudit.live.own_work import OwnWork
from gradaudit.numerics.joined_copies import read_numbers
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.watching.finiteness import numbers_of
from gradaudit.watching.tripwires.shape import GraphTerm

Gradients = Sequence[Tensor | None]
NEVER, ALWAYS = math.inf, -math.inf


class Tap:
    """A gradient with an element beyond ``cuts_above`` becomes None.

    That leaves the other terms' gradients bit for bit as they would be without this one, which
    subtracting it afterwards would not.
    """

    def __init__(self, term: GraphTerm, scale: Tensor | None, cuts_above: float = NEVER) -> None:
        self.term, self.cuts_above = term, cuts_above
        self.has_cut = False
        self._scale = scale  # that a gradient scaler gave the loss
        self._peaks: list[Tensor] = []

    @property
    def peak(self) -> float:
        """The largest element that the term has sent. This waits for the device."""
        return max(self._sizes(self._peaks), default=0.0)

    def attach(self, graph: Graph, stack: ExitStack, work: OwnWork) -> None:
        def leaves(slots: list[int], gradients: Gradients, _: Gradients) -> Gradients | None:
            return work.check(self._pass_on, slots, gradients)

        for place, slots in self.term.exits.items():
            stack.enter_context(graph.nodes[place].register_hook(partial(leaves, slots)))

    def _pass_on(self, slots: list[int], gradients: Gradients) -> Gradients | None:
        passed, is_changed = list(gradients), False
        for slot in slots:
            gradient = gradients[slot]
            numbers = None if gradient is None else numbers_of(gradient)
            if numbers is None or not numbers.numel():
                continue
            self._peaks.append(numbers.abs().max())
            if self._is_cut(self._peaks[-1]):
                passed[slot], is_changed, self.has_cut = None, True, True
        return tuple(passed) if is_changed else None

    def _is_cut(self, peak: Tensor) -> bool:
        if self.cuts_above in (NEVER, ALWAYS):
            return self.cuts_above == ALWAYS
        return self._sizes([peak])[0] > self.cuts_above

    def _sizes(self, peaks: list[Tensor]) -> list[float]:
        if self._scale is None:
            return [size if math.isfinite(size) else math.inf for size in read_numbers(peaks)]
        scale, *scaled = read_numbers([self._scale, *peaks])
        sizes = [size / (scale or 1.0) for size in scaled]
        # An overflow is the scaler's to skip.
        return [size if math.isfinite(size) else 0.0 for size in sizes]
