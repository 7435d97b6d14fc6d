"""The tape: the graph of the loss's value, whatever autograd made of it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NewType, Protocol

import torch
from torch import Tensor

from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.tensors import is_plain
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.memory.store import TensorStore
from gradaudit.tape.operators import Traits, traits_of
from gradaudit.tape.origin import Origin

_in_autograd_graph = attrgetter("in_autograd_graph")

OpKind = NewType("OpKind", str)


class Kind:
    """No Enum, whose members are slow to look up: an audit does that often for each operation."""

    COMPUTE = OpKind("compute")
    VIEW = OpKind("view")  # moves no data and is linear, so its inputs need no snapshot
    DETACH = OpKind("detach")
    WEIGHT = OpKind("weight")  # introduces an audited parameter
    ENTER = OpKind("enter")  # hands an input to a custom Function
    EXIT = OpKind("exit")  # hands its output back
    REATTACH = OpKind("reattach")  # a value changed behind autograd's back; inputs are (new, old)
    NOT_REPLAYABLE = OpKind("not_replayable")  # must not or cannot run again, like a collective


class Visibility(Enum):
    """How much of a Function's forward is on the tape."""

    RECORDED = auto()
    PARTLY_RECORDED = auto()  # values left or entered it through NumPy, .item() or a raw pointer
    COMPILED = auto()  # it ran unrecorded, and is judged in an eager call of its own


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """One state of one tensor. A write makes a new value, so its contents never change."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    continuous: bool  # of real or complex numbers
    stored: StoredTensor | None = None  # None for a view that no operation read
    stride: tuple[int, ...] | None = None  # of the tensor itself; a stored copy has no gaps
    op: "Op | None" = None  # None for a constant
    name: str | None = None  # of an audited parameter
    depends_on_weights: bool = False
    in_autograd_graph: bool = False  # autograd knows that it depends on them
    requires_grad: bool = False
    grad_observed: bool = False  # the user's backward was observed here
    stored_grad: StoredTensor | None = None  # what that delivered; None is zero
    hook: Origin | None = None  # where a gradient hook was put on it
    overwritten: Origin | None = None  # where its memory was changed behind autograd's back
    grad_overwritten_by: "FunctionCall | None" = None  # whose backward wrote into its gradient
    consumers: list["Op"] = field(default_factory=list)

    @staticmethod
    def like(tensor: "Tensor | Value", stored: StoredTensor | None = None) -> "Value":
        dtype = tensor.dtype
        continuous = dtype.is_floating_point or dtype.is_complex
        if isinstance(tensor, Value):
            stride = tensor.stride
        else:
            stride = tensor.stride() if is_plain(tensor) else None
        return Value(tensor.shape, dtype, tensor.device, tensor.layout, continuous, stored, stride)

    @property
    def data(self) -> Tensor | None:
        return None if self.stored is None else self.stored.load()

    @property
    def is_strided(self) -> bool:
        return self.layout is torch.strided

    def is_recorded_as(self, tensor: Tensor) -> bool:
        """Whether a replay has left it alone, so that this is what the tape itself loaded."""
        return self.stored is not None and self.stored.has_loaded(tensor)

    @property
    def recorded(self) -> Tensor:
        """The contents of a value that is known to have been stored."""
        assert self.stored is not None
        return self.stored.load()

    @property
    def observed_grad(self) -> Tensor | None:
        return None if self.stored_grad is None else self.stored_grad.load()

    def forget_gradient(self) -> None:
        if self.stored_grad is not None:
            self.stored_grad.free()
        self.grad_observed, self.stored_grad = False, None


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for ``op.inputs[index]`` among an operation's arguments."""

    index: int


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Op:
    """One call of an operator, or a step of the tape's own."""

    kind: OpKind
    func: Callable[..., Any]
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    written: tuple[int, ...] = ()  # inputs that it mutates; their new values lead the outputs
    grad_enabled: bool = True
    grad_switch: Origin | None = None  # where gradients were turned off
    function_call: "FunctionCall | None" = None
    random: RandomState | None = None  # the generators before a random operator
    draws_again: bool = False  # its draw follows its inputs, so a replay cannot reuse the numbers
    side_channel: bool = False  # a break by which a value leaves a Function, not as its output
    sequence: int = 0  # autograd's node counter at the time
    serial: int = 0  # how many operations were recorded before it
    index: int = 0
    passes_grad: bool = True  # autograd passes gradient from its outputs to its inputs
    traits: Traits = field(init=False)

    def __post_init__(self) -> None:
        self.traits = traits_of(self.func)

    def argument(self, name: str) -> Any:
        """Return the argument with this name in the operator's schema, or None if none is given."""
        position = self.traits.positions.get(name, len(self.args))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def written_undeclared(self) -> list[int]:
        """Return the inputs that it mutates although its schema does not say so."""
        slots = map(self.argument, self.traits.writes_undeclared)
        return [slot.index for slot in slots if slot is not None]


class Rerun(Protocol):
    """Makes a call of a Function again, on copies of its arguments."""

    @property
    def identity(self) -> Hashable:
        """The same for all calls of one Function."""

    @property
    def kind(self) -> Hashable:
        """The same for all calls of one kernel on one kind of input."""

    @property
    def code_and_arguments(self) -> list[object]: ...

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]: ...

    def originals_moved(self, inputs: list[Tensor]) -> AbstractContextManager[None]: ...

    def gradients(self, grad_outputs: list[Tensor | None]) -> list[Tensor | None]: ...


@dataclass(eq=False, repr=False)
class FunctionCall:
    """One call of a custom autograd Function."""

    name: str
    origin: Origin
    parent: "FunctionCall | None" = None
    grad_enabled: bool = True
    has_node: bool = False  # autograd will call its backward
    recomputes: bool = False  # a reentrant checkpoint: its backward is autograd again
    scalar_reads: int = 0  # how often its forward read a number or a condition into Python
    overwrites_grad_output: bool = False  # its backward wrote into the gradient that it was given
    visibility: Visibility = Visibility.RECORDED
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    rerun_forward: Rerun | None = None


@dataclass(eq=False)
class Escape:
    """A weight-dependent value read into Python, NumPy or a raw pointer."""

    value: Value
    origin: Origin
    serial: int  # as on an operation


@dataclass(eq=False, repr=False)
class Tape:
    """Facts only: recording writes them, and no check changes them."""

    store: TensorStore = field(default_factory=TensorStore)
    ops: list[Op] = field(default_factory=list)
    weights: dict[str, Value] = field(default_factory=dict)
    function_calls: list[FunctionCall] = field(default_factory=list)
    escapes: list[Escape] = field(default_factory=list)
    seeds: dict[Value, Tensor] = field(default_factory=dict)  # what backward was started with
    term_names: dict[Value, str] = field(default_factory=dict)
    unrecorded: set[str] = field(default_factory=set)  # reached by a graph older than the tape
    foreign: set[Value] = field(default_factory=set)  # the values at which such graphs end
    total: float = 0.0  # the value of the loss
    loss_scale: float = 1.0  # a gradient scaler's factor in it, which the optimizer will not see
    raw_writes: bool = False
    live: list[Op] = field(default_factory=list)  # what the loss or an escaped value depends on
    # On one of several ranks:
    collectives: set[Op] = field(default_factory=set)  # of values that depend on weights
    communicating: set[FunctionCall] = field(default_factory=set)  # in forward or backward
    on_parts: set[Op] = field(default_factory=set)  # what DTensor ran on this rank's parts
    placements: dict[Value, Hashable] = field(default_factory=dict)  # of the parts of DTensors
    # Their gradient came by way of other ranks, or is spread over the ranks otherwise than they.
    crossed: set[Value] = field(default_factory=set)

    @property
    def loss_unit(self) -> float:
        """The size against which rounding is judged: the loss's, or 1 once it has converged."""
        return max(abs(self.total), self.loss_scale)

    def differentiated(self) -> set[Value]:
        """The values that backward reaches. What is only read for a log is not among them."""
        found = set(self.seeds)
        for op in reversed(self.live):
            if op.passes_grad and not found.isdisjoint(op.outputs):
                found.update(op.inputs)
                if op.kind is Kind.EXIT and op.function_call is not None:
                    found.update(op.function_call.inputs)
        return found

    def unlink(self) -> None:
        """Break the cycles among its parts, so that they are freed without a collection."""
        for op in self.ops:
            for value in op.outputs:
                value.op = None
            for value in op.inputs:
                value.consumers.clear()
        for call in self.function_calls:
            call.ops, call.rerun_forward = [], None
        self.ops, self.live = [], []

    def link(self) -> None:
        """Work out what autograd follows, and what the loss depends on."""
        for index, op in enumerate(self.ops):
            op.index = index
            _mark_passes_grad(op)
        self.live = ancestors(self.ops, [*self.seeds, *(e.value for e in self.escapes)])
        for op in self.ops:
            for value in op.inputs:
                value.consumers.clear()
            if op.function_call is not None:
                op.function_call.ops = []
        for op in self.live:
            for value in op.inputs:
                if value.name and value is not self.weights[value.name] and op.passes_grad:
                    self.unrecorded.add(value.name)  # it was rewritten between two uses
            for value in dict.fromkeys(op.inputs):
                value.consumers.append(op)
            if op.function_call is not None:
                for call in with_parents(op.function_call):
                    call.ops.append(op)


def with_parents(call: FunctionCall | None) -> Iterator[FunctionCall]:
    """A call, if there is one, and then those that enclose it."""
    while call is not None:
        yield call
        call = call.parent


def ancestors(ops: list[Op], values: Iterable[Value]) -> list[Op]:
    """The operations among ``ops`` that these values depend on, in order."""
    needed = set(values)
    found = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            found.append(op)
            needed.update(op.inputs)
            if op.function_call is not None and op.kind is Kind.EXIT:
                needed.update(op.function_call.inputs)  # even if only a raw pointer read them
    return found[::-1]


def differentiating_call(op: Op) -> FunctionCall | None:
    """The custom Function whose backward answers for this operation."""
    if op.function_call is None:
        return None
    return next((call for call in with_parents(op.function_call) if call.has_node), None)


def lies_within(op: Op, calls: Collection[FunctionCall]) -> bool:
    """Whether an operation is part of one of these calls, at any depth."""
    if op.function_call is None:
        return False
    return any(call in calls for call in with_parents(op.function_call))


def is_compiled(op: Op) -> bool:
    return op.function_call is not None and op.function_call.visibility is Visibility.COMPILED


def _mark_passes_grad(op: Op) -> None:
    owner = differentiating_call(op)
    if owner is None or op.kind in (Kind.ENTER, Kind.EXIT):
        op.passes_grad = op.grad_enabled and op.kind is not Kind.DETACH
    elif owner.recomputes and op.function_call is owner:
        op.passes_grad = op.kind is not Kind.DETACH and op.grad_switch is None
    else:
        op.passes_grad = True
    sources = op.inputs
    if op.function_call is not None and op.kind is Kind.EXIT:
        sources = [*sources, *op.function_call.inputs]
    in_autograd_graph = (
        op.passes_grad and any(map(_in_autograd_graph, sources))
    ) or op.kind is Kind.WEIGHT
    for value in op.outputs:
        value.in_autograd_graph = in_autograd_graph and value.depends_on_weights


def identity(tensor: Tensor, *_: Tensor) -> Tensor:
    return tensor
