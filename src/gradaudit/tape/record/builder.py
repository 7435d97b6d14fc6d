"""Writes operations onto the tape and ties its values to autograd's graph."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.tensors import flat_tensors, is_plain
from gradaudit.tape.graph import Escape, Kind, Op, OpKind, Slot, Tape, Value, identity
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.memory.store import TensorStore
from gradaudit.tape.operators import FUSED_RECURRENCE, traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.aliasing import AliasTracker
from gradaudit.tape.record.function_calls import FunctionCallTracker
from gradaudit.tape.record.gradient_switches import GradientSwitches
from gradaudit.tape.record.operator_call import OperatorCall
from gradaudit.tape.record.shared_casts import weight_cast_in
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Edge

_BUILT_IN_NODE = re.compile(r"(Backward\d+|CopySlices|CopyBackwards)$")

_RESULTS_OF_A_RECURRENCE = 3
_FRAMES_OF_A_LISTENER = 3  # from ``before`` up to the dispatcher

NameOf = Callable[[Tensor], str | None]
_depends_on_weights = attrgetter("depends_on_weights")


class TapeBuilder:
    """Builds one tape. Its methods expect to run unobserved by any mode."""

    def __init__(self, name_of: NameOf, budget: MemoryBudget, snapshots: bool = True) -> None:
        self.tape = Tape(TensorStore(budget))
        self.aliasing = AliasTracker(self.emit, self.tape.store, snapshots)
        self.function_calls = FunctionCallTracker(self)
        self.calls: list[Op] = []  # of operators, as the dispatcher made them
        self.edges: dict[Edge, Value] = {}
        self.parameters: dict[int, tuple[Tensor, Value]] = {}
        self.older_nodes: dict[Value, Node] = {}
        self.leaves: dict[int, Tensor] = {}
        self.on_leaf: Callable[[Tensor], None] | None = None
        self.generators: dict[torch.Generator, Tensor] = {}
        self.switches = GradientSwitches()
        self.is_on_ranks = False
        self.has_inner_backward = False  # as for a gradient penalty
        self.exposed: list[Tensor] = []  # tensors whose memory was handed out
        self.originals: dict[int, StoredTensor] = {}  # of parameters, where a copy exists
        self.on_value: Callable[[Tensor], None] | None = None
        self.views: list[tuple[Tensor, Tensor]] | None = None  # on request: sources and views
        self.name_of = name_of
        self.origin_here: Callable[[int], Origin] = Origin.here
        # In a training loop, a write to a weight is an update and not a part of the loss.
        self.rebases_weights = False
        # What torch.empty happens to hold would make an audit differ from one run to the next.
        self.clears_new_memory = False
        self.compiled_sequences: list[range] = []  # nodes made while the recording was paused
        self._snapshots = snapshots
        self._without_node: list[tuple[Tensor, Value]] = []
        self._first_sequence = private.next_sequence()

    def emit(
        self,
        kind: OpKind,
        func: Callable[..., Any],
        inputs: list[Value],
        output: Value,
        passes_grad: bool,
    ) -> None:
        """Add an operation of the tape's own."""
        slots = tuple(Slot(n) for n in range(len(inputs)))
        op = Op(kind, func, inputs, [output], Origin.here(), slots, grad_enabled=passes_grad)
        output.requires_grad = passes_grad and any(value.requires_grad for value in inputs)
        self._append(op)

    def before(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OperatorCall:
        traits = traits_of(func)
        if self._without_node or self.function_calls.unclosed:
            self.tie_to_nodes()
        call = OperatorCall(traits, args, kwargs)
        grad_enabled = torch.is_grad_enabled()
        reads = not (traits.view or traits.reshapes_in_place)
        inputs = [
            self.read(tensor, reads and tensor_is_read, grad_enabled)
            for tensor, tensor_is_read in zip(call.tensors, call.are_read, strict=True)
        ]
        origin = self.origin_here(_FRAMES_OF_A_LISTENER)
        op = Op(call.kind, func, inputs, [], origin, call.args, call.kwargs, call.written)
        op.grad_enabled, op.sequence = grad_enabled, private.next_sequence()
        if traits.name == "_local_scalar_dense":
            self.escape(call.tensors[0], exposes_memory=False)
            self.function_calls.count_scalar_read()
        for generator in call.generators:
            self.generators.setdefault(generator, generator.get_state())
        if traits.seeded:
            devices = [value.device for value in inputs] + [kwargs.get("device")]
            op.random = RandomState(filter(None, devices), call.generators)
            read = inputs[1:] if traits.ignores_self else inputs
            op.draws_again = any(value.depends_on_weights for value in read)
        if not traits.reshapes_in_place:
            for index in call.written:
                self.aliasing.before_write(call.tensors[index])
        if traits.writes_undeclared:
            self._copy_if_borrowed(call.tensors[index] for index in op.written_undeclared())
        call.op = op
        self.calls.append(op)
        return call

    def after(self, call: OperatorCall, result: Any) -> None:
        op, traits = call.op, call.traits
        if traits.reshapes_in_place:
            return  # the next read finds the new geometry
        written, returned = [], flat_tensors(result)
        if traits.name in FUSED_RECURRENCE:
            returned = returned[:_RESULTS_OF_A_RECURRENCE]
        if call.written:
            written = [call.tensors[index] for index in call.written]
            returned = [t for t in returned if not any(t is w for w in written)]
        if "non_blocking" in traits.positions and op.argument("non_blocking"):
            _wait_for_copies_to_the_host(call.tensors, written + returned)
        for tensor in written:
            noticed = op.grad_enabled and tensor.requires_grad
            op.outputs.append(self.aliasing.written(tensor, None if noticed else op.origin))
        for tensor in returned:
            if traits.view and traits.name != "lift_fresh":
                op.outputs.append(self.aliasing.viewed(tensor))
                if self.views is not None:
                    self.views.append((call.tensors[0], tensor))
            else:
                if traits.uninitialised and self._is_cleared(tensor):
                    tensor.zero_()
                op.outputs.append(self.aliasing.created(tensor, traits.uninitialised))
        in_autograd_graph = op.grad_enabled and op.kind is not Kind.DETACH and call.tracks_grad()
        self._append(op, op.inputs[1:] if traits.ignores_self else op.inputs)
        for tensor, value in zip(written + returned, op.outputs, strict=True):
            value.requires_grad = in_autograd_graph and value.continuous
            # Asking a rewritten view for its node would rebuild that node ahead of time.
            if value.requires_grad and not (written and private.is_view(tensor)):
                self._without_node.append((tensor, value))
            if self.on_value is not None:
                self.on_value(tensor)

    def read(self, tensor: Tensor, contents: bool = True, differentiable: bool = True) -> Value:
        """The value that a tensor holds, as an operation about to use it sees it."""
        if tensor.requires_grad and _is_leaf(tensor):
            self.meet_leaf(tensor)
        value = self.aliasing.current(tensor)
        if self.rebases_weights and value.name is None and self._was_updated(tensor, value):
            value = self._rebase(tensor)
        if contents and self.aliasing.snapshot_is_stale(tensor, value):
            value = self._raw_write(tensor, value)
        elif contents and value.stored is None:
            self.aliasing.take_missing_snapshot(tensor, value)
        if not differentiable or not value.continuous:
            return value
        if tensor.requires_grad:
            return self._tie_to_autograd(tensor, value)
        if value.requires_grad:  # detach_() or requires_grad_(False)
            return self.derive(Kind.DETACH, tensor, [value], passes_grad=False)
        return value

    def meet_leaf(self, tensor: Tensor) -> None:
        if id(tensor) in self.leaves:
            return
        self.leaves[id(tensor)] = tensor
        if self.on_leaf is not None:
            self.on_leaf(tensor)
        name = self.name_of(tensor)
        if name is None:
            return
        stored = self.originals.get(id(tensor))
        value = self.aliasing.adopt(tensor, borrow=not self._snapshots, stored=stored)
        value.op = Op(Kind.WEIGHT, identity, [], [value], Origin(()))
        self.tape.ops.append(value.op)
        value.name, value.depends_on_weights, value.requires_grad = name, True, True
        for hook in private.gradient_hooks(tensor):
            defined = Origin(()).at_definition(hook)
            value.hook = defined if defined.flat else value.hook
        self.tape.weights[name] = value
        self.parameters[id(tensor)] = (tensor, value)

    def derive(self, kind: OpKind, tensor: Tensor, inputs: list[Value], passes_grad: bool) -> Value:
        """Give a tensor a new value with the contents of ``inputs[0]``."""
        value = Value.like(inputs[0], inputs[0].stored)
        self.emit(kind, identity, inputs, value, passes_grad)
        self.aliasing.bind(tensor, value)
        return value

    def escape(self, tensor: Tensor, exposes_memory: bool) -> None:
        value = self.read(tensor, contents=not exposes_memory, differentiable=False)
        if exposes_memory and is_plain(tensor):
            self.exposed.append(tensor)
            self.aliasing.doubts = None  # a write is now likely, and would cost a second recording
        if value.depends_on_weights:
            self.tape.escapes.append(Escape(value, Origin.here(), len(self.tape.ops)))
            self.function_calls.mark_partly_recorded()

    def tie_to_nodes(self) -> None:
        """Autograd attaches its node only after an operation has returned to it."""
        for tensor, value in self._without_node:
            node = _node_of(tensor)
            if node is not None:
                self.edges.setdefault((node, tensor.output_nr), value)
        self._without_node.clear()
        self.function_calls.tie_to_nodes()

    def view(self) -> TapeView:
        """Return the tape itself as a view, without a copy."""
        calls = self.function_calls
        return TapeView(
            self.tape,
            self.edges,
            self.parameters,
            calls.nodes,
            calls.compiled_outputs,
            self.older_nodes,
            self.aliasing.places,
        )

    def release(self) -> None:
        """Let go of the user's tensors and of autograd's nodes."""
        for held in (
            self.calls,
            self.edges,
            self.function_calls.nodes,
            self.exposed,
            self.older_nodes,
            self.leaves,
            self.parameters,
            self._without_node,
        ):
            held.clear()

    def _copy_if_borrowed(self, written: Iterable[Tensor]) -> None:
        """Keep the contents of tensors that are about to be written to out of the tape's sight."""
        for tensor in written:
            if self.aliasing.storage(tensor).borrowed:
                self.aliasing.before_write(tensor)

    def _is_cleared(self, new: Tensor) -> bool:
        return self.clears_new_memory and is_plain(new)

    def _append(self, op: Op, sources: list[Value] | None = None) -> None:
        op.function_call, op.serial = self.function_calls.current, len(self.tape.ops)
        op.grad_switch = None if op.grad_enabled else self.switches.turned_off_at
        depends_on_weights = any(
            map(_depends_on_weights, op.inputs if sources is None else sources)
        )
        for value in op.outputs:
            value.op, value.depends_on_weights = op, depends_on_weights and value.continuous
        self.tape.ops.append(op)

    def _was_updated(self, tensor: Tensor, value: Value) -> bool:
        """Whether it is a weight that has been written to, if only with fresh random numbers."""
        known = self.parameters.get(id(tensor))
        if known is not None and tensor.requires_grad:
            return value is not known[1] and _is_leaf(tensor)
        return value.depends_on_weights and isinstance(tensor, nn.Parameter) and tensor.is_leaf

    def _rebase(self, parameter: Tensor) -> Value:
        """A moving average or a target network holds state, however it was last computed."""
        if self.name_of(parameter) is None or not parameter.requires_grad:
            return self.aliasing.adopt(parameter, borrow=False)
        del self.leaves[id(parameter)]
        self.meet_leaf(parameter)
        return self.aliasing.current(parameter)

    def _raw_write(self, tensor: Tensor, old: Value) -> Value:
        """Something wrote here without going through torch: NumPy, or a kernel's pointer."""
        self.tape.raw_writes = True
        self.function_calls.mark_partly_recorded()
        fresh = self.aliasing.places[old][0].uninitialised or old.stored is None
        origin = (
            self.function_calls.current.origin
            if self.function_calls.current
            else self._exposure_of(old)
        )
        value = self.aliasing.written(tensor, origin)
        contents = Value.like(tensor, value.stored or self.tape.store.copy(tensor))
        if fresh or not old.depends_on_weights:
            self.emit(Kind.VIEW, identity, [contents], value, False)
        else:
            kept = partial(_patch, old.recorded == contents.recorded)
            self.emit(Kind.VIEW, kept, [contents, old], value, False)
        # It counts toward the C++ Function, if any, that allocated the tensor.
        self.tape.ops[-1].sequence = old.op.sequence if old.op else 0
        return value

    def _exposure_of(self, value: Value) -> Origin:
        storage = self.aliasing.places[value][0]
        for escape in reversed(self.tape.escapes):
            if self.aliasing.places[escape.value][0] is storage:
                return escape.origin
        return Origin.here()

    def _tie_to_autograd(self, tensor: Tensor, value: Value) -> Value:
        node = _node_of(tensor)
        if node is None:
            if (
                id(tensor) not in self.parameters
                and value.depends_on_weights
                and value.requires_grad
            ):
                return self.derive(Kind.DETACH, tensor, [value], passes_grad=False)  # a new leaf
            known = self.parameters.get(id(tensor), (None, value))[1]
            if known is not value and self.rebases_weights:  # by a write that torch did not see
                del self.leaves[id(tensor)]
                return self.read(tensor)
        elif (at_edge := self.edges.get((node, tensor.output_nr))) is not None:
            known = at_edge
        else:
            return self._meet_edge(tensor, value, node)
        if known is value or (value.op and value.op.kind is Kind.REATTACH):
            return value
        places = self.aliasing.places
        if places[known] == places[value]:
            return known  # a saved tensor, unpacked for a double backward
        if places[known][0] is not places[value][0] and _same_contents(known, tensor):
            return known  # the same, after offloading or recomputation
        reattached = self.derive(Kind.REATTACH, tensor, [value, known], passes_grad=True)
        assert reattached.op is not None
        reattached.op.origin = known.overwritten or reattached.op.origin
        return reattached

    def _cast_again(self, tensor: Tensor, constant: Value, weight: Tensor) -> Value:
        """Enter the cast that autocast made before the recording began, and still has cached."""
        value, cast = Value.like(tensor, constant.stored), torch.ops.aten._to_copy.default
        self.emit(Kind.COMPUTE, cast, [self.read(weight)], value, passes_grad=True)
        self.tape.ops[-1].kwargs = {"dtype": tensor.dtype}
        self.aliasing.rename(tensor, constant, value)
        return value

    def _meet_edge(self, tensor: Tensor, value: Value, node: Node) -> Value:
        if private.function_class_of(node) and self.function_calls.current is not None:
            return value  # autograd is saving the output of a Function that has not returned yet
        if any(private.node_sequence(node) in span for span in self.compiled_sequences):
            return self.function_calls.close_compiled_code(node, tensor, value)
        # Each thread counts its own nodes, so another's work shows only by having no operation.
        elsewhere = value.op is None and _BUILT_IN_NODE.search(node.name())
        is_older = elsewhere or private.node_sequence(node) < self._first_sequence
        if (
            is_older
            and self.rebases_weights
            and (weight := weight_cast_in(tensor, node)) is not None
        ):
            value = self._cast_again(tensor, value, weight)
        elif is_older and not value.depends_on_weights:
            self.older_nodes[value] = node
            self.tape.foreign.add(value)
        elif not value.requires_grad and not _BUILT_IN_NODE.search(node.name()):
            value = self.function_calls.close_cpp_function(node, tensor, value)
        else:
            while value.op is not None and value.op.kind is Kind.DETACH:
                value = value.op.inputs[0]  # autograd's own, from saving an output
        self.edges[node, tensor.output_nr] = value
        return value


def _wait_for_copies_to_the_host(operands: list[Tensor], targets: list[Tensor]) -> None:
    """Wait until a non-blocking copy has landed, or its snapshot would hold the old memory.

    A blocking copy waits for this stream alone, on every kind of device. To synchronise the whole
    device would also wait for collectives, which another rank may not have begun.
    """
    if any(target.is_cpu for target in targets):
        for device in {tensor.device for tensor in operands if not tensor.is_cpu}:
            torch.empty(1, device=device).cpu()


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view that autograd forbids, which a Function's forward may still use
        return False


def _node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that autograd forbids; the user's own next use will say so
        return None


def _same_contents(value: Value, tensor: Tensor) -> bool:
    return value.stored is None or value.stored.matches(tensor)


def _patch(unchanged: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(unchanged, old, new)
