"""One call of compiled code: what it needs to run again, and the values and gradients it gave."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_state import GlobalRandomState, devices_in_use
from gradaudit.numerics.tensors import dense, is_plain, laid_out
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.memory.store import TensorStore
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Edge, Graph
from gradaudit.torch_api.call_settings import CallSettings


class CompiledCall:
    """Outputs are known by their position among the leaves of the result."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, store: TensorStore
    ) -> None:
        self.function, self.origin = function, Origin.here()
        self.sequences = range(0)  # of the nodes that it made
        self.inputs: dict[Edge, Tensor] = {}  # copies of the arguments that are part of a graph
        self.outputs: dict[int, Edge] = {}
        self.values: dict[int, StoredTensor] = {}
        self.arrived: dict[int, StoredTensor] = {}  # the gradient of each, from inside it too
        self.leaves: dict[int, Tensor] = {}  # those that its graph leads to, by id
        self.settings = CallSettings.now()
        self._store = store
        self._sent: dict[Edge | int, list[StoredTensor]] = {}
        self._copies: dict[int, Tensor] = {}
        self.arguments = private.tree_map(self._copied, (args, kwargs))
        self.random_state = GlobalRandomState(devices_in_use(self._copies.values()))

    def returned(self, result: Any, sequences: range) -> None:
        """Keep the outputs as they are now: the caller may go on to change them in place."""
        self.sequences = sequences
        for position, leaf in enumerate(private.tree_leaves(result)):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                self.outputs[position] = leaf.grad_fn, leaf.output_nr
            if isinstance(leaf, Tensor) and is_plain(leaf):
                self.values[position] = self._store.copy(leaf.detach())

    def sent_to(self, target: Edge | Tensor) -> Tensor | None:
        """Return the gradient that its backward gave to a leaf, or to an edge out of its graph."""
        stored = self._sent.get(id(target) if isinstance(target, Tensor) else target, [])
        parts = [Precision.SINGLE.cast(part.load()) for part in stored]
        return sum(parts[1:], parts[0]) if parts else None

    def observe_backward(self, stack: ExitStack, safely: Callable[..., object]) -> None:
        def keep_gradients(
            targets: Sequence[Any], grad_inputs: Sequence[Tensor | None], _: Any
        ) -> None:
            safely(self._keep, targets, grad_inputs)

        def arriving(node: Node, grad_outputs: Sequence[Tensor | None]) -> None:
            safely(self._keep_arrivals, node, grad_outputs)

        last = dict.fromkeys(node for node, _ in self.outputs.values() if self._has_made(node))
        for node in last:
            stack.enter_context(node.register_prehook(partial(arriving, node)))
        roots = [(node, 0) for node in last]
        for node in Graph(roots, ends_at=lambda *edge: self._target(edge) is not None).nodes:
            targets = [self._target(edge) for edge in node.next_functions]
            if any(target is not None for target in targets):
                stack.enter_context(node.register_hook(partial(keep_gradients, targets)))

    def _has_made(self, node: Node) -> bool:
        return private.node_sequence(node) in self.sequences

    def _target(self, edge: Any) -> Edge | int | None:
        """Return the id of the leaf that an edge leads to, or the edge if it leaves the graph."""
        node = edge[0]
        if node is None or edge in self.inputs:
            return None if node is None else edge
        # Autocast casts a weight once for all calls, so that cast belongs to none of them.
        is_cast = node.name() == "ToCopyBackward0" and edge not in self.outputs.values()
        leaf = getattr(node.next_functions[0][0] if is_cast else node, "variable", None)
        if leaf is not None:
            self.leaves[id(leaf)] = leaf
            return id(leaf)
        return None if self._has_made(node) else edge

    def _keep(self, targets: Sequence[Any], grad_inputs: Sequence[Tensor | None]) -> None:
        for target, gradient in zip(targets, grad_inputs, strict=False):
            if target is not None and gradient is not None:
                stored = self._store.copy(dense(gradient.detach()))
                self._sent.setdefault(target, []).append(stored)

    def _keep_arrivals(self, node: Node, grad_outputs: Sequence[Tensor | None]) -> None:
        for position, (maker, index) in self.outputs.items():
            if maker is node and (gradient := grad_outputs[index]) is not None:
                self.arrived[position] = self._store.copy(dense(gradient.detach()))

    def _copied(self, item: Any) -> Any:
        """Copy each tensor that is no weight, once however often it is given."""
        if not isinstance(item, Tensor) or (item.is_leaf and item.requires_grad):
            return item
        if isinstance(item, nn.Parameter):
            return item
        if id(item) not in self._copies:
            copy = self._copies[id(item)] = same_kind_of_copy(item)
            if item.grad_fn is not None:
                self.inputs[item.grad_fn, item.output_nr] = copy
        return self._copies[id(item)]


def same_kind_of_copy(tensor: Tensor) -> Tensor:
    """Return a leaf that passes the guards of a graph that was compiled for this tensor."""
    copy = laid_out(tensor, tensor.stride() if is_plain(tensor) else None)
    if isinstance(tensor, nn.Parameter):
        copy = nn.Parameter(copy, requires_grad=False)
    private.copy_compiler_marks(tensor, copy)
    return copy.requires_grad_(tensor.requires_grad)


def kind_of_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Hashable:
    """Return what decides whether torch compiles a new graph, as for a last, shorter batch."""
    code = getattr(vars(function)["__wrapped__"], "__code__", None)
    return code, *map(_kind_of_argument, private.tree_leaves((args, kwargs)))


def _kind_of_argument(item: object) -> object:
    if isinstance(item, Tensor) and not item.is_nested:
        return item.shape, item.dtype
    return item if isinstance(item, bool | str) else type(item)
