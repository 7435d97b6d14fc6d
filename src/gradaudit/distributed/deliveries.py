"""On a compared step, sketches what this rank's backward delivers before the ranks average it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.distributed.sketch import narrowest_dtype, sketch_of
from gradaudit.live.inventory import Inventory
from gradaudit.live.own_work import OwnWork
from gradaudit.live.tracked import Tracked, local
from gradaudit.numerics.reductions import norm
from gradaudit.torch_api.autograd_graph import Graph


@dataclass
class Delivery:
    """What one backward did for one parameter, in sketches."""

    own: Tensor | None = None  # what this rank's backward delivered, before any average
    gross: float = 0.0  # the norm of that
    dtypes: set[torch.dtype] = field(default_factory=set)  # that the gradient has passed through
    after: Tensor | None = None  # of ``.grad``, once the backward had returned
    whole_after: int = 0


class Deliveries:
    """Those of one backward. They go by name, since FSDP swaps the tensors."""

    def __init__(self, inventory: Inventory, rank: int, work: OwnWork, hooks: ExitStack) -> None:
        self._inventory, self._rank, self._work, self._hooks = inventory, rank, work, hooks
        self._by_name: dict[str, Delivery] = {}
        self._hooked: set[Node] = set()

    def listen_to(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node not in self._hooked and hasattr(node, "variable"):
                self._hooked.add(node)
                hook = partial(self._work.check, self._add, node.variable)
                self._hooks.enter_context(node.register_prehook(hook))

    def finish(self, reached: Sequence[Tracked]) -> dict[str, Delivery]:
        """Add what ``.grad`` holds now that the backward has returned, and return them all."""
        for parameter in reached:
            if (gradient := parameter.tensor.grad) is not None:
                delivery = self._by_name.setdefault(parameter.name, Delivery())
                delivery.after, part = sketch_of(gradient, self._rank)
                delivery.whole_after = part.whole
                delivery.dtypes |= narrowest_dtype(local(gradient))
        return self._by_name

    def _add(self, leaf: Tensor, gradients: Sequence[Tensor | None]) -> None:
        name, gradient = self._inventory.name_of(leaf), gradients[0]
        if name is None or gradient is None:
            return
        delivery = self._by_name.setdefault(name, Delivery())
        own, _ = sketch_of(gradient, self._rank)
        delivery.own = own if delivery.own is None else delivery.own + own
        delivery.gross += norm(local(gradient))
        delivery.dtypes.add(gradient.dtype)
