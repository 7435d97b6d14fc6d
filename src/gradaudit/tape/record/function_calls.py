"""Custom autograd Functions on the tape: their inside, and the gradients at their border."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.tensors import flat_tensors, is_plain, laid_out
from gradaudit.tape.graph import Block, Kind, Op, Slot, Tape, Value, identity
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.aliasing import Memory
from gradaudit.torch_api import private


class Builder(Protocol):
    """What the bookkeeping of Functions needs from the tape's builder."""

    tape: Tape
    memory: Memory
    edges: dict[tuple[Node, int], Value]
    grad_switch: Origin | None

    def settle(self) -> None: ...

    def read(self, tensor: Tensor, contents: bool = True, differentiable: bool = True) -> Value: ...

    def emit(
        self,
        kind: Kind,
        func: Callable[..., Any],
        inputs: list[Value],
        output: Value,
        followed: bool,
    ) -> None: ...


class OpenCall:
    """A Python Function between its start and its return."""

    def __init__(self, block: Block, cls: Any, args: tuple[Any, ...], values: list[Value]) -> None:
        self.block, self.cls, self.args, self.values = block, cls, args, values
        self.tensors = [argument for argument in args if isinstance(argument, Tensor)]
        self.random = RandomState(tensor.device for tensor in self.tensors)
        self.autocast: Callable[[], AbstractContextManager[object]] = nullcontext
        self.start = 0
        self.outer_switch: Origin | None = None


class Blocks:
    def __init__(self, recorder: Builder) -> None:
        self._recorder = recorder
        self.current: Block | None = None
        self.unseen_outputs: set[Value] = set()
        # For each node, the value that stands for each of its inputs.
        self.nodes: dict[Node, tuple[Block, list[Value | None]]] = {}

    def mark_blind(self) -> None:
        for block in self.current.lineage() if self.current else ():
            block.blind = True

    def open(self, cls: Any, args: tuple[Any, ...], grad_enabled: bool) -> OpenCall:
        recorder = self._recorder
        recorder.settle()
        values = [recorder.read(a, True, grad_enabled) for a in args if isinstance(a, Tensor)]
        block = Block(cls.__name__, Origin.here().at_definition(cls.backward), self.current)
        block.grad_enabled, block.recomputes = grad_enabled, cls is CheckpointFunction
        call = OpenCall(block, cls, args, values)
        call.start, call.outer_switch = len(recorder.tape.ops), recorder.grad_switch
        self.current = block
        return call

    def close(self, call: OpenCall, result: Any) -> None:
        recorder, block = self._recorder, call.block
        outputs = flat_tensors(result)
        for tensor in call.tensors:  # a kernel may have written into its inputs
            recorder.read(tensor, differentiable=False)
        values = [recorder.read(tensor, differentiable=False) for tensor in outputs]
        inside = recorder.tape.ops[call.start :]
        if inside and block.origin.reason is None and not block.recomputes:
            block.origin = replace(block.origin, reason=inside[0].origin.reason)
        nodes = (tensor.grad_fn for tensor in outputs if block.grad_enabled)
        node = next((n for n in nodes if getattr(n, "_forward_cls", None) is call.cls), None)
        if node is not None:
            sources = zip(call.tensors, call.values, strict=True)
            wanted = [value if tensor.requires_grad else None for tensor, value in sources]
            entered = self._enter(block, node, call.start, wanted)
            kept = [n for n, value in enumerate(values) if value.continuous]
            for n in kept:
                self._exit(block, node, outputs[n], entered.get(values[n], values[n]))
            block.call = _Recall(call, list(entered), kept)
        self.leave(call)

    def leave(self, call: OpenCall) -> None:
        self.current, self._recorder.grad_switch = call.block.parent, call.outer_switch

    def close_compiled(self, node: Node, tensor: Tensor, value: Value) -> Value:
        """A C++ Function shows itself only afterwards, as a node that no operation explains."""
        ops = self._recorder.tape.ops
        if node not in self.nodes:
            sequence = private.node_sequence(node) + 1
            inside = [op for op in ops if op.sequence == sequence and not op.grad_enabled]
            block = Block(node.name(), inside[0].origin if inside else Origin.here())
            for op in inside:
                op.block = block
            sources = [self._source(*edge) for edge in node.next_functions]
            self._enter(block, node, ops.index(inside[0]) if inside else len(ops), sources)
        block = self.nodes[node][0]
        # Only a dispatched operator shows all of its work; anything else may use raw pointers.
        block.blind = block.blind or not value.active
        return self._exit(block, node, tensor, value)

    def close_unseen(self, node: Node, tensor: Tensor, value: Value) -> Value:
        """Stand in for all of the graph between a tensor and the values that the tape knows."""
        sources: list[Value | None] = []
        seen, pending = {node}, [node]
        while pending:
            for parent, index in pending.pop().next_functions:
                if (source := self._source(parent, index)) is not None:
                    sources.append(source)
                elif parent is not None and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
        block = Block("compiled code", Origin.here(), opaque=True, unseen=True)
        self._enter(block, node, len(self._recorder.tape.ops), sources)
        del self.nodes[node]  # its own inputs are not the block's, so it is not observed
        output = self._exit(block, node, tensor, value)
        self.unseen_outputs.add(output)
        return output

    def _source(self, node: Node | None, index: int) -> Value | None:
        if node is None:
            return None
        if hasattr(node, "variable"):
            return self._recorder.read(node.variable)
        return self._recorder.edges.get((node, index))

    def _enter(
        self, block: Block, node: Node, start: int, sources: list[Value | None]
    ) -> dict[Value, Value]:
        """Give the block its own copy of each input, where its backward alone is observed."""
        tape = self._recorder.tape
        entered: dict[Value, Value] = {}
        borders = []
        for source in sources:
            if source is not None and source.active and source not in entered:
                value = entered[source] = Value.like(source, source.data)
                value.op = Op(Kind.ENTER, identity, [source], [value], block.origin, (Slot(0),))
                value.op.block, value.active = block, True
                borders.append(value.op)
        later = tape.ops[start:]
        for op in later:
            if op.block is not None and block in op.block.lineage():
                op.inputs = [entered.get(value, value) for value in op.inputs]
        # An input may be a parameter that was first met inside.
        weights = [op for op in later if op.kind is Kind.WEIGHT]
        tape.ops[start:] = weights + borders + [op for op in later if op.kind is not Kind.WEIGHT]
        block.has_node, block.inputs = True, list(entered.values())
        tape.blocks.append(block)
        self.nodes[node] = (block, [entered.get(s) if s else None for s in sources])
        return entered

    def _exit(self, block: Block, node: Node, tensor: Tensor, inner: Value) -> Value:
        recorder, followed = self._recorder, tensor.grad_fn is node
        value = Value.like(tensor, inner.data)
        recorder.emit(Kind.EXIT, identity, [inner], value, followed)
        assert value.op is not None
        value.op.block, value.op.origin = block, block.origin
        value.active = inner.active or (followed and bool(block.inputs))
        value.requires_grad = followed
        recorder.memory.rename(tensor, inner, value)
        block.outputs.append(value)
        if followed:
            recorder.edges[node, tensor.output_nr] = value
        return value


class _Recall:
    """Runs a Function's forward again, on copies, with other values for its inputs."""

    def __init__(self, call: OpenCall, sources: list[Value], kept: list[int]) -> None:
        values = iter(call.values)
        self._args = [next(values) if isinstance(a, Tensor) else a for a in call.args]
        self._strides = [
            a.stride() if isinstance(a, Tensor) and is_plain(a) else None for a in call.args
        ]
        self._cls, self._random, self._sources, self._kept = call.cls, call.random, sources, kept
        self._autocast = call.autocast

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self._sources, inputs, strict=True))
        widened = any(tensor.dtype != value.dtype for value, tensor in given.items())

        def argument(item: Any, stride: tuple[int, ...] | None) -> Any:
            if not isinstance(item, Value):
                return item
            tensor = given.get(item, item.recorded)
            if widened and tensor.is_floating_point():
                tensor = tensor.to(inputs[0].dtype)
            # A kernel may skip work for an input that needs no gradient.
            return laid_out(tensor, stride).requires_grad_(item in given)

        with self._random.revisited(), nullcontext() if widened else self._autocast():
            result = self._cls.apply(*map(argument, self._args, self._strides))
        outputs = flat_tensors(result)
        return [outputs[n].detach() for n in self._kept]
