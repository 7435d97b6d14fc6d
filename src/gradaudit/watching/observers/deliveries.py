"""On a checked step, sketches what this rank's backward delivers before ranks average it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.numerics.reductions import norm
from gradaudit.watching.events import Backward, Delivery
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.ranks.sketch import narrowest_dtype, sketch_of
from gradaudit.watching.tracked import Tracked, local

OwnWork = Callable[[], AbstractContextManager[None]]


class Deliveries:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._listen: Callable[[Node], None] | None = None

    def begin(self, backward: Backward, rank: int, stack: ExitStack, own_work: OwnWork) -> None:
        """``stack`` ends the listening."""
        deliveries = backward.deliveries = {}
        heard: set[Node] = set()

        def arrives(tensor: Tensor, gradients: Sequence[Tensor | None]) -> None:
            with own_work():
                name, gradient = self._inventory.name_of(tensor), gradients[0]
                if name is not None and gradient is not None:
                    _add(deliveries.setdefault(name, Delivery()), gradient, rank)

        def listen(node: Node) -> None:
            if node not in heard and hasattr(node, "variable"):
                heard.add(node)
                stack.enter_context(node.register_prehook(partial(arrives, node.variable)))

        self._listen = listen
        stack.callback(setattr, self, "_listen", None)

    def listen_to(self, nodes: Iterable[Node]) -> None:
        if self._listen is not None:
            for node in nodes:
                self._listen(node)

    def after_backward(self, backward: Backward, reached: Sequence[Tracked], rank: int) -> None:
        for parameter in reached:
            gradient = parameter.tensor.grad
            if backward.deliveries is not None and gradient is not None:
                delivery = backward.deliveries.setdefault(parameter.name, Delivery())
                delivery.after, part = sketch_of(gradient, rank)
                delivery.whole_after = part.whole
                delivery.dtypes |= narrowest_dtype(local(gradient))


def _add(delivery: Delivery, gradient: Tensor, rank: int) -> None:
    own, _ = sketch_of(gradient, rank)
    delivery.own = own if delivery.own is None else delivery.own + own
    delivery.gross += norm(local(gradient))
    delivery.dtypes.add(gradient.dtype)
