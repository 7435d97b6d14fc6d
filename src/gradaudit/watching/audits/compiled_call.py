"""One call of compiled code: what it needs to run again, and the gradients that it sent back."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit.numerics.random_state import RandomState
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.builder import Edge
from gradaudit.torch_api import private


class CompiledCall:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function, self.origin = function, Origin.here()
        self.result: Any = None
        self.sequences = range(0)  # of the nodes that it made
        self.inputs: dict[Edge, Tensor] = {}  # copies of the arguments that are part of a graph
        self.sent: dict[Edge, Tensor] = {}  # the gradient that it gave each of them
        self.arguments = private.tree_map(self._copied, (args, kwargs))
        leaves = private.tree_leaves(self.arguments)
        self.random = RandomState([t.device for t in leaves if isinstance(t, Tensor)])
        self.autocast = private.autocast_now()

    @property
    def outputs(self) -> dict[int, Edge]:
        """By position among the leaves of the result."""
        return {
            position: (leaf.grad_fn, leaf.output_nr)
            for position, leaf in enumerate(private.tree_leaves(self.result))
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None
        }

    def observe_backward(self, stack: ExitStack, safely: Callable[..., object]) -> None:
        def heard(edges: Sequence[Any], grad_inputs: Sequence[Tensor | None], _: Any) -> None:
            safely(self._keep, edges, grad_inputs)

        pending: list[Node] = [node for node, _ in self.outputs.values()] if self.inputs else []
        seen: set[Node] = set()
        while pending:
            node = pending.pop()
            if node in seen or private.node_sequence(node) not in self.sequences:
                continue
            seen.add(node)
            edges = node.next_functions
            if any(edge in self.inputs for edge in edges):
                stack.enter_context(node.register_hook(partial(heard, edges)))
            pending += [parent for parent, _ in edges if parent is not None]

    def _keep(self, edges: Sequence[Any], grad_inputs: Sequence[Tensor | None]) -> None:
        for edge, gradient in zip(edges, grad_inputs, strict=False):
            if edge in self.inputs and gradient is not None:
                self.sent[edge] = self.sent.get(edge, 0) + gradient.detach()

    def _copied(self, item: Any) -> Any:
        if not isinstance(item, Tensor) or isinstance(item, nn.Parameter):
            return item
        copy = item.detach().clone().requires_grad_(item.requires_grad)
        if item.grad_fn is None:
            return copy
        return self.inputs.setdefault((item.grad_fn, item.output_nr), copy)
