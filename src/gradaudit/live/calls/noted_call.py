"""One noted call, and the calls behind one backward."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradaudit.live.gradient_hooks import HookRun
from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.tensors import Geometry, is_plain
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.call_settings import CallSettings
from gradaudit.torch_api.call_traits import call_traits

LARGEST_OUTPUT_ALWAYS_KEPT = 2**16  # in bytes
_ALIASES = ("data", "detach")
_BITS_IN_A_SIZE_CLASS = 8  # a constant that is 256 times as large may erase what it is added to


@dataclass(frozen=True, slots=True)
class Result:
    """Stands among a call's arguments for a tensor that an earlier call gave."""

    call: "NotedCall"
    position: int


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parents: list["NotedCall"]  # also the last writes to its operands' memory
    others: list[Tensor]  # the operands that no noted call gave: weights and constants


class Output:
    """A result of an opaque call, detached, for a replay of the loss head to start from."""

    def __init__(self, tensor: Tensor) -> None:
        self.in_graph = tensor.requires_grad
        self._tensor: Tensor | None = tensor.detach()

    def loosen(self) -> None:
        """Keep a large one only for as long as something else keeps its memory."""
        tensor = self._tensor
        if tensor is not None and is_plain(tensor) and tensor.nbytes > LARGEST_OUTPUT_ALWAYS_KEPT:
            self._memory = weakref.ref(tensor.untyped_storage())
            self._form, self._tensor = (Geometry.of(tensor), tensor.dtype), None

    def contents(self) -> Tensor | None:
        if self._tensor is not None or (memory := self._memory()) is None:
            return self._tensor
        where, dtype = self._form
        empty = torch.empty(0, dtype=dtype, device=memory.device)
        return empty.set_(memory, where.offset, where.size, where.stride)


@dataclass(eq=False, slots=True, weakref_slot=True)
class NotedCall:
    """A call of torch's, or an *opaque* one: of a model, of compiled code or of a Function.

    It refers to none of its results, so it lives only as long as something that was made from them.
    """

    function: Callable[..., Any]
    identity: object  # of its function, the same on every step
    inputs: Inputs | None  # None once a backward has freed its graph
    origin: Origin
    serial: int
    grad_enabled: bool
    grad_switch: Origin | None  # where gradients were turned off
    settings: CallSettings
    random: RandomState | None
    saving_hook: HookRun | None  # that the tensors which it has saved for backward went through
    in_graph: bool = False  # whether any of its results requires a gradient
    written: bool = False  # then its first argument is its result
    numbers_vary: bool = False  # its constants are not those of its last time, and a number is out
    memory: Sequence[object] = ()  # weak references to the storages of its results
    # Of an opaque call:
    nodes: range | None = None  # autograd's numbers for those that it made
    outputs: list[Output] | None = None

    @property
    def is_opaque(self) -> bool:
        return self.nodes is not None

    @property
    def module(self) -> nn.Module | None:
        return self.function if isinstance(self.function, nn.Module) else None


@dataclass(eq=False)
class Forward:
    """The noted calls that lead to the roots of one backward, in their order."""

    roots: list[Result | Tensor]
    calls: dict[NotedCall, Inputs]
    reads: dict[NotedCall, Inputs] = field(default_factory=dict)  # of numbers, with their sources

    @staticmethod
    def behind(
        roots: list[Result | Tensor],
        reads: Sequence[NotedCall] = (),
        writes: Iterable[NotedCall] = (),
    ) -> "Forward":
        """Those of the ``writes`` count that have changed a result behind autograd's back."""
        calls = _ancestors([root.call for root in roots if isinstance(root, Result)])
        if hidden := [write for write in writes if _overwritten_by(write) in calls]:
            calls = _ancestors([*calls, *hidden])
        forward = Forward(roots, calls)
        for own in map(_ancestors, ([read] for read in reads)):
            is_evaluation = any(call.is_opaque for call in own.keys() - calls.keys())
            parents = (parent for inputs in own.values() for parent in inputs.parents)
            if not is_evaluation and all(parent in own for parent in parents):  # or it is stale
                forward.reads |= own
        return forward

    @property
    def modules(self) -> list[nn.Module]:
        return [call.module for call in self.with_reads() if call.module is not None]

    @property
    def saving_hooks(self) -> set[HookRun]:
        return {call.saving_hook for call in self.calls if call.saving_hook and call.in_graph}

    def with_reads(self) -> dict[NotedCall, Inputs]:
        """Return its calls, and those that led to the numbers which were read meanwhile."""
        return dict(sorted((self.calls | self.reads).items(), key=lambda pair: pair[0].serial))

    def kinds(self, reads_gates: bool) -> dict[Hashable, NotedCall]:
        """Return each call by what it has in common with its like on other steps.

        With ``reads_gates`` it also counts whether each constant tensor is all zero, which takes a
        wait on an accelerator.
        """
        return {
            (
                call.identity,
                call.origin.instruction(),
                call.in_graph,
                call.numbers_vary,
                *(parent.in_graph for parent in inputs.parents[:2]),
                *(() if call.is_opaque else _classes_of_constants(inputs, reads_gates)),
            ): call
            for call, inputs in self.calls.items()
        }

    def release_outputs(self) -> None:
        """Let go of the models' outputs, which may be the largest tensors of the step."""
        for call in self.calls:
            if call.in_graph:
                call.outputs = None

    def spend(self) -> None:
        """Make its results constants from now on, since a backward has freed their graph."""
        pending = [root.call for root in self.roots if isinstance(root, Result)]
        while pending:
            call = pending.pop()
            if call.in_graph and call.inputs is not None:
                pending += call.inputs.parents
                call.inputs = None


def _ancestors(last: Sequence[NotedCall]) -> dict[NotedCall, Inputs]:
    found: dict[NotedCall, Inputs] = {}
    pending = list(last)
    while pending:
        call = pending.pop()
        if call not in found and call.inputs is not None:
            found[call] = call.inputs
            pending += call.inputs.parents
    return {call: found[call] for call in sorted(found, key=lambda call: call.serial)}


def _overwritten_by(write: NotedCall) -> NotedCall | None:
    """Return the call in autograd's graph to whose result a write through ``.data`` has gone."""
    call = write
    while not call.in_graph and call.inputs is not None and call.inputs.args:
        target = call.inputs.args[0]
        if not isinstance(target, Result) or call.memory[:1] != write.memory[:1]:
            break
        if target.call.in_graph:
            return target.call if call_traits(call.function).name in _ALIASES else None
        call = target.call
    return None


def _classes_of_constants(inputs: Inputs, reads_gates: bool) -> Iterator[object]:
    for item in (*inputs.args, *inputs.kwargs.values()):
        if isinstance(item, float):
            yield math.frexp(item)[1] // _BITS_IN_A_SIZE_CLASS if item else None
        elif isinstance(item, int):
            yield bool(item)
    for tensor in inputs.others if reads_gates else ():
        yield tensor.requires_grad or bool(tensor.any())
