"""Records one rank's own part of a job: the local tensors in DTensors, and collectives.

A DTensor is in autograd's graph, and its local tensor holds the numbers. So the tape has the
operators that DTensor runs on local tensors, tied to the nodes of the DTensors around them.
"""

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradaudit.distributed.transfers import (
    Posting,
    Reading,
    Traffic,
    Transfer,
    is_point_to_point,
    postings_of,
)
from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import flat_tensors, is_freed, is_plain
from gradaudit.tape.collectives import EXTREMES, CollectiveCall, Route, is_collective, members_in
from gradaudit.tape.graph import FunctionCall, Kind, Op, Slot, Value, with_parents
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.memory.store import TensorStore
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.aliasing import AliasTracker, Emit, StorageState
from gradaudit.tape.record.builder import NameOf, TapeBuilder
from gradaudit.tape.record.operator_call import OperatorCall
from gradaudit.torch_api import deepspeed, distributed, private
from gradaudit.torch_api.distributed import inner

_WAIT, _WRAP = "_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd"


class PartTracker(AliasTracker):
    """Looks through wrappers, and takes no snapshot of what a collective may still be writing.

    To wait for a collective sooner than the user does could deadlock.
    """

    def __init__(self, emit: Emit, store: TensorStore, placements: dict[Value, Any]) -> None:
        super().__init__(emit, store, snapshots=True)
        self.borrows = False
        self.frozen: Container[Tensor] = ()  # these alone are safe to borrow
        self._placements = placements
        # Two wrappers may share a local tensor, and yet be two places in autograd's graph.
        self._wrappers: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._in_flight: dict[StorageState, list[tuple[Tensor, Value, Value]]] = {}

    def expect(self, tensors: list[Tensor], are_new: bool, copies: list[Value]) -> list[Value]:
        """Return the values that a collective is writing. ``copies`` will get the same contents."""
        values = [
            self.created(tensor, False, copy=False)
            if are_new
            else self.written(tensor, None, copy=False)
            for tensor in tensors
        ]
        results = list(zip(tensors, values, copies, strict=True))
        for storage in set(map(self.storage, tensors)):  # several may write parts of one buffer
            self._in_flight[storage] = self._in_flight.get(storage, []) + results
        return values

    def arrive(self, tensors: Sequence[Tensor]) -> None:
        """Copy the results of the collectives that made these tensors.

        They are about to be used, so the user has waited for those.
        """
        for used in tensors if self._in_flight else ():
            for tensor, value, copy in self._in_flight.get(self.storage(used), ()):
                self._in_flight.pop(self.storage(tensor), None)
                value.stored = copy.stored = None if is_freed(tensor) else self._store.copy(tensor)

    def is_in_flight(self, tensor: Tensor) -> bool:
        return self.storage(tensor) in self._in_flight

    def release(self) -> None:
        super().release()
        self._wrappers.clear()
        self._in_flight.clear()

    def storage(self, tensor: Tensor) -> StorageState:
        return super().storage(inner(tensor))

    def bind(self, tensor: Tensor, value: Value) -> None:
        super().bind(inner(tensor), value)
        self._remember(tensor, value)

    def put_on_top(self, tensor: Tensor, value: Value) -> None:
        super().put_on_top(inner(tensor), value)

    def current(self, tensor: Tensor) -> Value:
        known, value = self._wrappers.get(id(tensor), (lambda: None, None))
        if value is not None and known() is tensor:
            storage = self.storage(tensor)
            if self.places[value] == (storage, storage.generation):
                self.bind(tensor, value)
                return value
        return self._remember(tensor, super().current(inner(tensor)))

    def created(self, tensor: Tensor, uninitialised: bool, copy: bool = True) -> Value:
        is_empty_bucket = uninitialised and _is_a_bucket(tensor)
        return super().created(tensor, uninitialised, copy and not is_empty_bucket)

    def adopt(self, tensor: Tensor, borrow: bool, stored: StoredTensor | None = None) -> Value:
        part = distributed.finished_inner(tensor)
        if _is_a_bucket(part) and not isinstance(tensor, torch.nn.Parameter):
            value = Value.like(part)  # an operator that reads it, or a part of it, takes a copy
            self.storage(part).made_outside = True
            self._add_layer(part, value, *self._locate(part))
            return self._remember(tensor, value)
        # DeepSpeed may partition a parameter later, and a borrowed one would stay gathered.
        borrow = borrow or (tensor in self.frozen and deepspeed.stored_part(tensor) is tensor)
        if is_freed(part):  # no operator can read it, and filling it again makes a new value
            stored = self._store.keep(part.new_zeros(()).expand(part.shape))
        return self._remember(tensor, super().adopt(part, borrow, stored))

    def written(
        self, tensor: Tensor, unseen_by_autograd: Origin | None, copy: bool = True
    ) -> Value:
        return super().written(inner(tensor), unseen_by_autograd, copy)

    def snapshot_is_stale(self, tensor: Tensor, value: Value) -> bool:
        return self._can_be_read(tensor) and super().snapshot_is_stale(inner(tensor), value)

    def take_missing_snapshot(self, tensor: Tensor, value: Value) -> None:
        if self._can_be_read(tensor):
            super().take_missing_snapshot(inner(tensor), value)

    def _can_be_read(self, tensor: Tensor) -> bool:
        return not self.is_in_flight(tensor) and not is_freed(inner(tensor))

    def _remember(self, tensor: Tensor, value: Value) -> Value:
        if distributed.is_wrapper(type(tensor)):
            self._wrappers[id(tensor)] = weakref.ref(tensor), value
        if distributed.is_dtensor(tensor):
            self._placements.setdefault(value, distributed.placements_of(tensor))
        return value


class RankBuilder(TapeBuilder):
    aliasing: PartTracker

    def __init__(self, name_of: NameOf, budget: MemoryBudget, frozen: Container[Tensor]) -> None:
        super().__init__(name_of, budget)
        self.aliasing = PartTracker(self.emit, self.tape.store, self.tape.placements)
        self.aliasing.frozen, self.is_on_ranks = frozen, True
        self.traffic = Traffic()
        self._undelivered: set[StorageState] = set()
        self._given_storages: set[StorageState] = set()  # by ``set_``, as pickle does
        self._with_messages: set[FunctionCall] = set()  # whose forward sends or receives
        self.is_within_wrapper = False  # within a wrapper's operator, autograd is not at work

    def before_wrapped(self, func: Any, tensors: list[Tensor]) -> bool:
        """Note an operator on wrappers. Return whether autograd will track its results."""
        self.tie_to_nodes()
        grad_enabled = torch.is_grad_enabled()
        for tensor in tensors:
            value = self.read(tensor, contents=False, differentiable=grad_enabled)
            self.aliasing.bind(tensor, value)
        traits = traits_of(func)
        is_cut = traits.name == "detach" or (traits.ignores_self and len(tensors) == 1)
        return grad_enabled and not is_cut and any(tensor.requires_grad for tensor in tensors)

    def after_wrapped(self, result: Any, is_tracked: bool, start: int, on_parts: bool) -> None:
        for tensor in flat_tensors(result):
            if is_tracked and (tensor.is_floating_point() or tensor.is_complex()):
                value = self.derive(Kind.VIEW, tensor, [self.aliasing.current(inner(tensor))], True)
                value.requires_grad = True
                self._without_node.append((tensor, value))
        if on_parts:
            self.tape.on_parts.update(self.tape.ops[start:])

    def arrive_at(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
        """Backward is about to start. Its loss or its seed may have come from another rank."""
        self.aliasing.arrive([distributed.finished_inner(root) for root in roots])
        self.use_unrecorded(seeds)
        self.tape.crossed.update(value for call in self._with_messages for value in call.inputs)

    def use_unrecorded(self, items: Iterable[object]) -> None:
        """Note that the tensors among these go into the gradient, in work that is not recorded."""
        for item in items:
            if isinstance(item, Tensor):
                self.traffic.used_unrecorded += self._values_in(item)

    def note_pickling(self, tensor: Tensor) -> None:
        """Note that a tensor's storage is handed out, since it may go into a message."""
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and tensor.numel():
            self.meet_leaf(tensor)
        self.traffic.events.append(Reading(self._values_in(tensor), len(self.tape.ops)))

    def _values_in(self, tensor: Tensor) -> list[Value]:
        """Return the values in its storage, without copying or adding to the tape."""
        return [value for _, value in self.aliasing.storage(tensor).layers]

    def read(self, tensor: Tensor, contents: bool = True, differentiable: bool = True) -> Value:
        value = super().read(tensor, contents, differentiable and not self.is_within_wrapper)
        if value.op is None:
            storage = self.aliasing.storage(tensor)
            if storage.memory_owner is not None or storage in self._given_storages:
                self.traffic.imported.add(value)
        return value

    def after(self, call: OperatorCall, result: Any) -> None:
        super().after(call, result)
        if call.traits.name == "set":
            self._given_storages.add(self.aliasing.storage(result))

    def escape(self, tensor: Tensor, exposes_memory: bool) -> None:
        may_be_a_pickle = tensor.dtype is torch.uint8
        if (may_be_a_pickle or not exposes_memory) and not distributed.is_wrapper(type(tensor)):
            self.aliasing.arrive([tensor])
        super().escape(tensor, exposes_memory)
        value = self.read(tensor, contents=may_be_a_pickle, differentiable=False)
        self.traffic.events.append(Reading([value], len(self.tape.ops)))

    def before(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OperatorCall:
        traits = traits_of(func)
        if not traits.view and not traits.ignores_self:
            self.aliasing.arrive(flat_tensors([args, list(kwargs.values())]))
        elif not traits.view:  # as copy_, which reads its second argument
            self.aliasing.arrive(flat_tensors(args[1:]))
        return super().before(func, args, kwargs)

    def takes_delivery(self, func: Any, args: tuple[Any, ...]) -> bool:
        """Return whether this is the copy with which gloo finishes a reduce-scatter.

        The tape already has that as the collective.
        """
        if not self._undelivered or traits_of(func).name != "copy":
            return False
        storage = self.aliasing.storage(args[0])
        is_awaited = storage in self._undelivered and self.aliasing.is_in_flight(args[0])
        self._undelivered.discard(storage)
        return is_awaited and not self.aliasing.current(args[1]).depends_on_weights

    def before_communication(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        """Return what to call with the result; None if it is an operator like any other."""
        name = traits_of(func).name
        if name == _WRAP:
            return lambda result: None
        if name == _WAIT:
            return lambda result: self.aliasing.arrive([args[0]])
        names = (argument.name for argument in private.schema_arguments(func))
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if is_point_to_point(name):
            return self._before_postings(postings_of(name, arguments))
        call = CollectiveCall(name, arguments, dist.get_rank()) if is_collective(name) else None
        is_known = call is not None and call.reduction in ("sum", "avg", *EXTREMES)
        if call is None or not is_known or not all(map(is_plain, call.inputs)):
            self._note_other_collective(name, arguments)
            return None
        self.tie_to_nodes()
        self.aliasing.arrive(call.inputs)
        self._copy_if_borrowed(call.written or ())
        grad_enabled = torch.is_grad_enabled()
        inputs = [self.read(tensor, False, grad_enabled) for tensor in call.inputs]
        if any(value.depends_on_weights or value in self.traffic.imported for value in inputs):
            inputs = [self.read(tensor, True, grad_enabled) for tensor in call.inputs]
        return lambda result: self._after_collective(call, inputs, result)

    def _before_postings(self, postings: list[Posting]) -> Callable[[Any], None]:
        """Note sends and receives. What is received becomes a constant of the tape."""
        self.tie_to_nodes()
        calls, origin = list(with_parents(self.function_calls.current)), Origin.here()
        self.tape.communicating.update(calls)
        self._with_messages.update(calls)
        for route, tensors, is_send in postings:
            sent = received = None
            if is_send:
                self.aliasing.arrive(tensors)
                sent = [self.read(tensor, True, torch.is_grad_enabled()) for tensor in tensors]
            else:
                self._copy_if_borrowed(tensors)
                received = self.aliasing.expect(tensors, False, list(map(Value.like, tensors)))
            transfer = Transfer(route, origin, len(self.tape.ops), sent, received)
            self.traffic.events.append(transfer)
        return lambda result: None

    def _note_other_collective(self, name: str, arguments: dict[str, Any]) -> None:
        """Take all tensors of one that the tape cannot follow, as ``reduce``, to cross ranks."""
        if members := members_in(arguments):
            self.tie_to_nodes()
            values = [self.read(t, False, False) for t in flat_tensors(list(arguments.values()))]
            route, serial = Route(members, name, None), len(self.tape.ops)
            self.traffic.events.append(Transfer(route, Origin.here(), serial, values, values))

    def _after_collective(self, call: CollectiveCall, inputs: list[Value], result: Any) -> None:
        self.tape.communicating.update(with_parents(self.function_calls.current))
        is_functional = call.written is None
        tensors = flat_tensors(result) if call.written is None else call.written
        recorded = [Value.like(tensor) for tensor in tensors]
        outputs = self.aliasing.expect(tensors, is_functional, recorded)
        if call.pattern == "reduce_scatter":
            self._undelivered.update(map(self.aliasing.storage, tensors))
        collective, origin = call.as_linear_map(tensors), Origin.here()
        is_followed = any(value.depends_on_weights for value in inputs)
        sent, received = inputs if collective.sends else [], [] if is_followed else outputs
        transfer = Transfer(call.route, origin, len(self.tape.ops), sent, received)
        self.traffic.events.append(transfer)
        if not is_followed:
            return  # its results are constants of this tape
        operands = [*inputs, *(Value.like(value, value.stored) for value in inputs), *recorded]
        slots = tuple(map(Slot, range(len(operands))))
        op = Op(Kind.VIEW, collective, operands, outputs, origin, slots)
        # Autograd knows nothing of what a collective writes into a buffer.
        op.grad_enabled = is_functional and torch.is_grad_enabled()
        self._append(op)
        self.tape.collectives.add(op)

    def _is_cleared(self, new: Tensor) -> bool:
        return super()._is_cleared(new) and not _is_a_bucket(new)

    def _tie_to_autograd(self, tensor: Tensor, value: Value) -> Value:
        """Reuse a weight's value if it is unchanged, since DeepSpeed gathers it for each layer."""
        _, weight = self.parameters.get(id(tensor), (None, value))
        if (
            weight is not value
            and weight.stored is not None
            and weight.stored.matches(inner(tensor))
        ):
            self.aliasing.rename(tensor, value, weight)
            return weight
        return super()._tie_to_autograd(tensor, value)

    def _raw_write(self, tensor: Tensor, old: Value) -> Value:
        value = super()._raw_write(inner(tensor), old)
        self.traffic.overwritten[value] = old
        return value


def _is_a_bucket(tensor: Tensor) -> bool:
    """Return whether it is a large flat buffer.

    Libraries set gigabytes aside for their messages, and touch little of that.
    """
    return tensor.dim() == 1 and tensor.numel() > thresholds.LARGEST_COPIED_CONSTANT
