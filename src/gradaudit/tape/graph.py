"""The tape: the graph of the loss's value, whatever autograd made of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics.random_state import RandomState
from gradaudit.tape.origin import Origin


class Kind(Enum):
    COMPUTE = auto()
    VIEW = auto()  # moves no data and is linear, so its inputs need no snapshot
    DETACH = auto()
    WEIGHT = auto()  # introduces an audited parameter
    ENTER = auto()  # hands an input to a custom Function
    EXIT = auto()  # hands its output back
    REATTACH = auto()  # a value changed behind autograd's back; inputs are (new, old)
    NOT_REPLAYABLE = auto()  # must not or cannot run again, like a collective


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """One state of one tensor. A write makes a new value; ``data`` never changes."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    data: Tensor | None = None
    op: "Op | None" = None
    name: str | None = None
    depends_on_weights: bool = False  # depends on an audited parameter
    in_autograd_graph: bool = False  # and autograd knows that it does
    requires_grad: bool = False
    grad_observed: bool = False  # the user's backward was observed here
    observed_grad: Tensor | None = None  # what it delivered; None is zero
    hook: Origin | None = None
    overwritten: Origin | None = None
    consumers: list["Op"] = field(default_factory=list)

    @staticmethod
    def like(tensor: "Tensor | Value", data: Tensor | None = None) -> "Value":
        return Value(tensor.shape, tensor.dtype, tensor.device, data)

    @property
    def continuous(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def recorded(self) -> Tensor:
        assert self.data is not None
        return self.data


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for ``op.inputs[index]`` among an operation's arguments."""

    index: int


@dataclass(eq=False, slots=True, repr=False)
class Op:
    kind: Kind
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
    random: RandomState | None = None
    sequence: int = 0  # autograd's node counter at the time
    serial: int = 0  # how many operations were recorded before it
    index: int = 0
    reproduced: dict[int, bool] | None = None  # by precision: whether its kernel there is sound
    passes_grad: bool = True  # autograd passes gradient from its outputs to its inputs


@dataclass(eq=False, repr=False)
class FunctionCall:
    """One call of a custom autograd Function."""

    name: str
    origin: Origin
    parent: "FunctionCall | None" = None
    grad_enabled: bool = True
    has_node: bool = False  # autograd will call its backward
    recomputes: bool = False  # a reentrant checkpoint: its backward is autograd again
    blind: bool = False  # values left or entered it out of the tape's sight
    opaque: bool = False  # the tape does not give its derivative
    unseen: bool = False  # compiled code that ran unrecorded, and is judged on its own
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    rerun_forward: Callable[[list[Tensor]], list[Tensor]] | None = None

    def with_parents(self) -> Iterator["FunctionCall"]:
        call: FunctionCall | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class Escape:
    """A weight-dependent value read into Python, NumPy or a raw pointer."""

    value: Value
    origin: Origin
    serial: int  # as on an operation


@dataclass(eq=False, repr=False)
class Tape:
    ops: list[Op] = field(default_factory=list)
    weights: dict[str, Value] = field(default_factory=dict)
    function_calls: list[FunctionCall] = field(default_factory=list)
    escapes: list[Escape] = field(default_factory=list)
    seeds: dict[Value, Tensor] = field(default_factory=dict)  # what backward was started with
    term_names: dict[Value, str] = field(default_factory=dict)
    unrecorded: set[str] = field(default_factory=set)  # reached by a graph older than the tape
    foreign: set[Value] = field(default_factory=set)  # the values at which such graphs end
    total: float = 0.0  # the value of the loss
    raw_writes: bool = False
    live: list[Op] = field(default_factory=list)  # what the loss or an escaped value depends on

    def link(self) -> None:
        """Work out what autograd follows, and what the loss depends on."""
        for index, op in enumerate(self.ops):
            op.index = index
            _mark_passes_grad(op)
        self.live = ancestors(self.ops, [*self.seeds, *(e.value for e in self.escapes)])
        for op in self.ops:
            for value in op.inputs:
                value.consumers = []
            if op.function_call is not None:
                op.function_call.ops = []
        for op in self.live:
            for value in op.inputs:
                if value.name and value is not self.weights[value.name] and op.passes_grad:
                    self.unrecorded.add(value.name)  # it was rewritten between two uses
            for value in dict.fromkeys(op.inputs):
                value.consumers.append(op)
            for call in op.function_call.with_parents() if op.function_call else ():
                call.ops.append(op)


def ancestors(ops: list[Op], values: Iterable[Value]) -> list[Op]:
    """The operations among ``ops`` that these values depend on, in order."""
    needed = set(values)
    found = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            found.append(op)
            needed.update(op.inputs)
            if op.kind is Kind.EXIT and op.function_call is not None:
                needed.update(op.function_call.inputs)  # even if only a raw pointer read them
    return found[::-1]


def differentiating_call(op: Op) -> FunctionCall | None:
    """The custom Function whose backward answers for this operation."""
    if op.function_call is None:
        return None
    return next((call for call in op.function_call.with_parents() if call.has_node), None)


def in_black_box(op: Op) -> bool:
    """Whether it lies within a Function that is judged as a whole."""
    return op.function_call is not None and any(
        call.opaque for call in op.function_call.with_parents()
    )


def _mark_passes_grad(op: Op) -> None:
    owner = differentiating_call(op)
    if op.kind in (Kind.ENTER, Kind.EXIT) or owner is None:
        op.passes_grad = op.grad_enabled and op.kind is not Kind.DETACH
    elif owner.recomputes and op.function_call is owner:
        op.passes_grad = op.kind is not Kind.DETACH and op.grad_switch is None
    else:
        op.passes_grad = True
    sources = op.inputs
    if op.kind is Kind.EXIT and op.function_call is not None:
        sources = [*sources, *op.function_call.inputs]
    in_autograd_graph = op.kind is Kind.WEIGHT or (
        op.passes_grad and any(v.in_autograd_graph for v in sources)
    )
    for value in op.outputs:
        value.in_autograd_graph = in_autograd_graph and value.depends_on_weights


def identity(tensor: Tensor, *_: Tensor) -> Tensor:
    return tensor
