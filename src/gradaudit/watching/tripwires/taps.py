"""Hooks on the edges by which a term's gradient leaves its own nodes, to measure it or cut it."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from gradaudit.live.own_work import OwnWork
from gradaudit.live.tracked import numbers_of
from gradaudit.numerics.readings import Reading
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.watching.tripwires.shape import GraphTerm
from gradaudit.watching.tripwires.wires import Wire

Gradients = Sequence[Tensor | None]


class Tap:
    """Measures what a term sends, and may replace that by None.

    That leaves the other terms' gradients bit for bit as they would be without this one, which
    subtracting it afterwards would not. With a ``wire``, it cuts what that does not allow, after
    ``before_cutting`` has had the chance to change the wire.
    """

    def __init__(self, term: GraphTerm, scale: Reading | None, always_cuts: bool = False) -> None:
        self.term, self.always_cuts, self.has_cut = term, always_cuts, False
        self.wire: Wire | None = None
        self.before_cutting: Callable[[], None] = lambda: None
        self._scale = scale
        self._peaks: list[Reading] = []

    @property
    def peak(self) -> float:
        """The largest element that the term has sent. This waits for the device."""
        return max(map(self._size, self._peaks), default=0.0)

    def attach(self, graph: Graph, stack: ExitStack, work: OwnWork) -> None:
        def leaves(slots: list[int], gradients: Gradients, _: Gradients) -> Gradients | None:
            if work.check(self._measure, slots, gradients):
                self.before_cutting()
            return work.check(self._pass_on, slots, gradients)

        for place, slots in self.term.exits.items():
            stack.enter_context(graph.nodes[place].register_hook(partial(leaves, slots)))

    def _measure(self, slots: list[int], gradients: Gradients) -> bool:
        """Return whether they are more than the wire allows."""
        sent = (numbers_of(g) for slot in slots if (g := gradients[slot]) is not None)
        self._peaks += [Reading(numbers.abs().max()) for numbers in sent if numbers.numel()]
        return self.wire is not None and self.peak > self.wire.limit

    def _pass_on(self, slots: list[int], gradients: Gradients) -> Gradients | None:
        wire = self.wire
        if not (self.always_cuts or (wire is not None and (wire.is_cut or self.peak > wire.limit))):
            return None
        self.has_cut = True
        return tuple(None if slot in slots else g for slot, g in enumerate(gradients))

    def _size(self, peak: Reading) -> float:
        size = float(peak) / (1.0 if self._scale is None else float(self._scale) or 1.0)
        if math.isfinite(size):
            return size
        return math.inf if self._scale is None else 0.0  # an overflow is the scaler's to skip
