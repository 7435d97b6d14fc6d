"""Custom autograd Functions on the tape: their inside, and the gradients at their border."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from gradaudit.numerics.tensors import flat_tensors, held_tensors
from gradaudit.tape.graph import (
    FunctionCall,
    Kind,
    Op,
    OpKind,
    Slot,
    Tape,
    Value,
    Visibility,
    identity,
    with_parents,
)
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.aliasing import AliasTracker
from gradaudit.tape.record.forward_on_copies import (
    ForwardOnCopies,
    OperatorAsFunction,
    OperatorOnWrappers,
    PendingFunctionCall,
)
from gradaudit.tape.record.gradient_switches import GradientSwitches
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph


class Builder(Protocol):
    """What the bookkeeping of Functions needs from the tape's builder."""

    tape: Tape
    aliasing: AliasTracker
    edges: dict[tuple[Node, int], Value]
    switches: GradientSwitches

    def tie_to_nodes(self) -> None: ...

    def read(self, tensor: Tensor, contents: bool = True, differentiable: bool = True) -> Value: ...

    def emit(
        self,
        kind: OpKind,
        func: Callable[..., Any],
        inputs: list[Value],
        output: Value,
        passes_grad: bool,
    ) -> None: ...


class FunctionCallTracker:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.current: FunctionCall | None = None
        self.compiled_outputs: set[Value] = set()
        # For each node, the value that stands for each of its inputs.
        self.nodes: dict[Node, tuple[FunctionCall, list[Value | None]]] = {}
        # An operator on wrappers with its result, until autograd has attached its node.
        self.unclosed: tuple[PendingFunctionCall, Any] | None = None

    def mark_partly_recorded(self) -> None:
        for call in with_parents(self.current):
            call.visibility = Visibility.PARTLY_RECORDED

    def count_scalar_read(self) -> None:
        if self.current is not None:
            self.current.scalar_reads += 1

    def open(self, cls: Any, args: tuple[Any, ...], grad_enabled: bool) -> PendingFunctionCall:
        builder = self._builder
        builder.tie_to_nodes()
        values = [builder.read(a, True, grad_enabled) for a in args if isinstance(a, Tensor)]
        call = FunctionCall(cls.__name__, Origin.here().at_definition(cls.backward), self.current)
        call.grad_enabled, call.recomputes = grad_enabled, cls is CheckpointFunction
        pending = PendingFunctionCall(call, cls, args, values)
        for tensor, value in zip(pending.tensors, values, strict=True):
            if value.depends_on_weights and builder.aliasing.storage(tensor).generation:
                builder.aliasing.put_on_top(tensor, value)  # else the inside would bypass it
        pending.start, pending.outer_switch = len(builder.tape.ops), builder.switches.turned_off_at
        self.current = call
        return pending

    def close(self, pending: PendingFunctionCall, result: Any) -> None:
        builder, call = self._builder, pending.function_call
        outputs = flat_tensors(result)
        for tensor in pending.tensors:  # a kernel may have written into its inputs
            builder.read(tensor, differentiable=False)
        values = [builder.read(tensor, differentiable=False) for tensor in outputs]
        inside = builder.tape.ops[pending.start :]
        if inside and call.origin.mark is None and not call.recomputes:
            call.origin = replace(call.origin, mark=inside[0].origin.mark)
        nodes = (tensor.grad_fn for tensor in outputs if call.grad_enabled)
        is_operator = isinstance(pending.cls, OperatorOnWrappers)
        own = (n for n in nodes if is_operator or private.function_class_of(n) is pending.cls)
        node = next(filter(None, own), None)
        if node is not None:
            sources = zip(pending.tensors, pending.values, strict=True)
            wanted = [value if tensor.requires_grad else None for tensor, value in sources]
            if is_operator:  # its node has no input for an index or a mask
                wanted = [self._source(*edge) for edge in node.next_functions]
            self._note_wrappers(pending.tensors, outputs)
            entered = self._enter(call, node, pending.start, wanted)
            kept = [n for n, value in enumerate(values) if value.continuous]
            for n in kept:
                self._exit(call, node, outputs[n], entered.get(values[n], values[n]))
            call.rerun_forward = ForwardOnCopies(pending, list(entered), kept)
        else:
            call.outputs = values
        self.end(pending)

    def end(self, pending: PendingFunctionCall) -> None:
        self.current, self._builder.switches.turned_off_at = (
            pending.function_call.parent,
            pending.outer_switch,
        )

    def open_on_wrappers(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PendingFunctionCall:
        """Begin a call for an operator that autograd tracks and a tensor subclass implements."""
        leaves = tuple(private.tree_leaves((args, kwargs)))
        return self.open(OperatorOnWrappers(operator, args, kwargs), leaves, grad_enabled=True)

    def close_later(self, pending: PendingFunctionCall, result: Any) -> None:
        """Leave the call now. ``tie_to_nodes`` closes it, once its result has a node."""
        self.end(pending)
        self.unclosed = pending, result

    def tie_to_nodes(self) -> None:
        if self.unclosed is not None:
            (pending, result), self.unclosed = self.unclosed, None
            self.current, pending.outer_switch = (
                pending.function_call,
                self._builder.switches.turned_off_at,
            )
            self.close(pending, result)

    def close_cpp_function(self, node: Node, tensor: Tensor, value: Value) -> Value:
        """A C++ Function shows itself only afterwards, as a node that no operation explains."""
        ops = self._builder.tape.ops
        if node not in self.nodes:
            sequence = private.node_sequence(node) + 1
            inside = [op for op in ops if op.sequence == sequence and not op.grad_enabled]
            call = FunctionCall(node.name(), inside[0].origin if inside else Origin.here())
            for op in inside:
                op.function_call = call
            sources = [self._source(*edge) for edge in node.next_functions]
            self._enter(call, node, ops.index(inside[0]) if inside else len(ops), sources)
        call = self.nodes[node][0]
        # Only a dispatched operator shows all of its work; anything else may use raw pointers.
        if not value.depends_on_weights:
            call.visibility = Visibility.PARTLY_RECORDED
        return self._exit(call, node, tensor, value)

    def open_operator(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PendingFunctionCall | None:
        """A registered operator is about to run. It may turn out to apply a C++ Function."""
        if self.current is not None or flat_tensors(list(kwargs.values())):
            return None
        self._builder.tie_to_nodes()
        values = [self._builder.read(a) for a in args if isinstance(a, Tensor)]
        call = FunctionCall(str(operator), Origin(()))
        return PendingFunctionCall(call, OperatorAsFunction(operator, kwargs), args, values)

    def close_operator(self, pending: PendingFunctionCall, result: Any) -> None:
        """If the operator is no more than one C++ Function, it is the way to call that again."""
        builder, outputs = self._builder, flat_tensors(result)
        builder.tie_to_nodes()
        kept = [n for n, tensor in enumerate(outputs) if tensor.grad_fn is not None]
        values = [builder.read(outputs[n]) for n in kept]
        call = values[0].op.function_call if values and values[0].op else None
        if call is None or call.rerun_forward is not None or call.outputs != values:
            return
        sources = [value.op.inputs[0] for value in call.inputs if value.op is not None]
        copies = {_before_copying(s): s for s in sources if s not in pending.values}
        pending.values = [copies.get(value, value) for value in pending.values]
        if all(source in pending.values for source in sources):
            call.rerun_forward = ForwardOnCopies(pending, sources, kept)

    def close_compiled_code(self, node: Node, tensor: Tensor, value: Value) -> Value:
        """Stand in for all of the graph between a tensor and the values that the tape knows."""
        graph = Graph([(node, 0)], ends_at=lambda *edge: self._source(*edge) is not None)
        sources = [self._source(*edge) for edge in graph.borders]
        call = FunctionCall("compiled code", Origin.here(), visibility=Visibility.COMPILED)
        self._enter(call, node, len(self._builder.tape.ops), sources)
        del self.nodes[node]  # its own inputs are not the call's, so it is not observed
        output = self._exit(call, node, tensor, value)
        self.compiled_outputs.add(output)
        return output

    def _note_wrappers(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Have the call measured if gradient enters or leaves it through a wrapper subclass.

        Autograd follows the wrapper and the numbers are in the tensors that it holds. The tape
        cannot link the two, so those that a result holds become constants.
        """
        if any(tensor.requires_grad and held_tensors(tensor) for tensor in (*inputs, *outputs)):
            self.mark_partly_recorded()
        for output in outputs:
            for held in held_tensors(output).values() if output.requires_grad else ():
                self._builder.aliasing.adopt(held, borrow=False)

    def _source(self, node: Node | None, index: int) -> Value | None:
        if node is None:
            return None
        if hasattr(node, "variable"):
            return self._builder.read(node.variable)
        return self._builder.edges.get((node, index))

    def _enter(
        self, call: FunctionCall, node: Node, start: int, sources: list[Value | None]
    ) -> dict[Value, Value]:
        """Give the call its own copy of each input, where its backward alone is observed."""
        tape = self._builder.tape
        entered: dict[Value, Value] = {}
        borders = []
        for source in sources:
            if source is not None and source.depends_on_weights and source not in entered:
                value = entered[source] = Value.like(source, source.stored)
                value.op = Op(Kind.ENTER, identity, [source], [value], call.origin, (Slot(0),))
                value.op.function_call, value.depends_on_weights = call, True
                borders.append(value.op)
        later = tape.ops[start:]
        for op in later:
            if call in with_parents(op.function_call):
                op.inputs = [entered.get(value, value) for value in op.inputs]
        # An input may be a parameter that was first met inside.
        weights = [op for op in later if op.kind is Kind.WEIGHT]
        tape.ops[start:] = weights + borders + [op for op in later if op.kind is not Kind.WEIGHT]
        call.has_node, call.inputs = True, list(entered.values())
        tape.function_calls.append(call)
        self.nodes[node] = (call, [entered.get(s) if s else None for s in sources])
        return entered

    def _exit(self, call: FunctionCall, node: Node, tensor: Tensor, inner: Value) -> Value:
        builder, passes_grad = self._builder, tensor.grad_fn is node
        value = Value.like(inner, inner.stored)
        builder.emit(Kind.EXIT, identity, [inner], value, passes_grad)
        assert value.op is not None
        value.op.function_call, value.op.origin = call, call.origin
        value.depends_on_weights = inner.depends_on_weights or (passes_grad and bool(call.inputs))
        value.requires_grad = passes_grad
        builder.aliasing.rename(tensor, inner, value)
        call.outputs.append(value)
        if passes_grad:
            builder.edges[node, tensor.output_nr] = value
        return value


def _before_copying(value: Value) -> Value:
    """An operator often makes its input contiguous first."""
    op = value.op
    return op.inputs[0] if op is not None and op.traits.name == "clone" else value
