"""A tape as one backward sees it: with chosen weights, seeds and constants.

A training loop may run several backward calls through one recorded forward, each for other
weights. Each gets a view of its own, so nothing that is decided for one has to be undone for the
next. A view has its own operations and values, and shares the stored tensors.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.tape.graph import FunctionCall, Kind, Op, Tape, Value
from gradaudit.tape.record.aliasing import StorageState
from gradaudit.torch_api.autograd_graph import Edge

_fields_of_value = attrgetter(*(each.name for each in fields(Value)))
_fields_of_op = attrgetter(*(each.name for each in fields(Op) if each.init))


@dataclass(frozen=True, eq=False)
class TapeView:
    """A tape, and how its values are tied to autograd's graph and to the user's tensors."""

    tape: Tape
    edges: Mapping[Edge, Value]
    parameters: Mapping[int, tuple[Tensor, Value]]  # by the ids of their tensors
    # For each node of a custom Function, the value that stands for each of its inputs.
    function_nodes: Mapping[Node, tuple[FunctionCall, list[Value | None]]]
    compiled_outputs: set[Value]
    older_nodes: Mapping[Value, Node]  # where a graph from before the recording ends
    memory: Mapping[Value, tuple[StorageState, int]]  # each value's storage, and its generation
    # Casts of weights that a Function shares with code outside it. Their gradient is not observed.
    shared_casts: set[Value] = field(default_factory=set)
    other_leaves: Mapping[Value, Tensor] = field(default_factory=dict)  # that are no weights
    from_recording: Callable[[Value], Value] = lambda value: value  # finds a recorded value here

    def derive(
        self,
        names: Mapping[str, str] | None = None,
        constants: Collection[Value] = (),
        substitutes: Mapping[Value, Value] | None = None,
        seeds: Mapping[Value, Tensor] | None = None,
    ) -> "TapeView":
        """Return a new view, and leave this one as it is.

        ``names`` gives the weights that stay weights their new names; by default all keep theirs.
        The weights among ``constants`` become constants, whatever their names. Wherever a key of
        ``substitutes`` is read, its value is read instead. ``seeds`` replaces the loss.
        """
        copies = _Copies(substitutes or {})
        tape = copies.of_tape(self.tape, self.tape.seeds if seeds is None else seeds)
        if names is not None or constants or substitutes:
            _choose_weights(tape, names, {copies[value] for value in constants})
        tape.link()
        nodes = {
            node: (copies.of_call(call), [value and copies[value] for value in inputs])
            for node, (call, inputs) in self.function_nodes.items()
        }
        earlier = self.from_recording
        return TapeView(
            tape,
            {edge: copies[value] for edge, value in self.edges.items()},
            {key: (tensor, copies[value]) for key, (tensor, value) in self.parameters.items()},
            nodes,
            {copies[value] for value in self.compiled_outputs},
            {copies[value]: node for value, node in self.older_nodes.items()},
            {copies[value]: place for value, place in self.memory.items() if value in copies},
            {copies[value] for value in self.shared_casts},
            {copies.as_read(value): leaf for value, leaf in self.other_leaves.items()},
            lambda value: copies[earlier(value)],
        )

    def restricted_to(self, names: Collection[str]) -> "TapeView":
        """Return the view in which all other weights are constants. That may be this one."""
        if all(name in names for name in self.tape.weights):
            return self
        return self.derive({name: name for name in names})


class _Copies(dict[Value, Value]):
    """Each value's copy, made when it is first asked for."""

    def __init__(self, substitutes: Mapping[Value, Value]) -> None:
        self._substitutes = substitutes
        self._calls: dict[FunctionCall, FunctionCall] = {}

    def __missing__(self, value: Value) -> Value:
        copy = self[value] = Value(*_fields_of_value(value))
        copy.op, copy.consumers = None, []
        copy.grad_overwritten_by = value.grad_overwritten_by and self.of_call(
            value.grad_overwritten_by
        )
        return copy

    def as_read(self, value: Value) -> Value:
        substitute = self._substitutes.get(value)
        if substitute is None:
            return self[value]
        copy = self[substitute]
        copy.stored = copy.stored or value.stored
        return copy

    def of_call(self, call: FunctionCall) -> FunctionCall:
        if call not in self._calls:
            copy = self._calls[call] = replace(call, ops=[])
            copy.parent = call.parent and self.of_call(call.parent)
            copy.inputs = [self[value] for value in call.inputs]
            copy.outputs = [self[value] for value in call.outputs]
        return self._calls[call]

    def of_op(self, op: Op) -> Op:
        copy = Op(*_fields_of_op(op))
        read = self.as_read if self._substitutes else self.__getitem__
        copy.inputs = list(map(read, op.inputs))
        copy.outputs = list(map(self.__getitem__, op.outputs))
        copy.function_call = op.function_call and self.of_call(op.function_call)
        for value, own in zip(op.outputs, copy.outputs, strict=True):
            own.op = copy if value.op is op else own.op
        return copy

    def of_tape(self, tape: Tape, seeds: Mapping[Value, Tensor]) -> Tape:
        ops = {op: self.of_op(op) for op in tape.ops}
        return replace(
            tape,
            ops=list(ops.values()),
            weights={name: self[value] for name, value in tape.weights.items()},
            function_calls=list(map(self.of_call, tape.function_calls)),
            escapes=[replace(escape, value=self[escape.value]) for escape in tape.escapes],
            seeds={self.as_read(value): seed for value, seed in seeds.items()},
            term_names={self[value]: name for value, name in tape.term_names.items()},
            unrecorded=set(tape.unrecorded),
            foreign={self[value] for value in tape.foreign},
            collectives={ops[op] for op in tape.collectives},
            communicating=set(map(self.of_call, tape.communicating)),
            on_parts={ops[op] for op in tape.on_parts},
            placements={self[value]: place for value, place in tape.placements.items()},
            crossed={self[value] for value in tape.crossed},
        )


def _choose_weights(tape: Tape, names: Mapping[str, str] | None, constants: set[Value]) -> None:
    """Rename the weights of a new tape, and work out again what depends on them."""
    tape.weights = {}
    for op in tape.ops:
        if op.kind is Kind.WEIGHT:
            (weight,) = op.outputs
            if weight in constants:
                weight.name = None
            elif weight.name is not None and names is not None:
                weight.name = names.get(weight.name)
            weight.depends_on_weights = weight.name is not None
            if weight.name is not None:
                tape.weights[weight.name] = weight
            continue
        entered = op.function_call.inputs if op.kind is Kind.EXIT and op.function_call else []
        if not any(source.depends_on_weights for source in op.inputs + entered):
            for value in op.outputs:
                value.depends_on_weights = False
    tape.unrecorded = {(names or {}).get(name, name) for name in tape.unrecorded}
