"""From tensors, which alias and mutate, to values, which do neither."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import Geometry, held_tensors, is_plain, without_repeats
from gradaudit.tape.flags import AnyFlag, elements_differ
from gradaudit.tape.graph import Kind, OpKind, Value
from gradaudit.tape.memory.handles import BorrowedTensor, StoredTensor
from gradaudit.tape.memory.store import TensorStore
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.private import is_view

Emit = Callable[[OpKind, Callable[..., Tensor], list[Value], Value, bool], None]


@dataclass(eq=False, slots=True)
class StorageState:
    """One storage: the values written into it, oldest first."""

    identity: object  # a weak reference to it, which no later storage can equal
    layers: list[tuple[Geometry, Value]] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    generation: int = 0
    snapshot: tuple[StoredTensor, torch.dtype] | None = None  # of all of it, while it is current
    made_outside: bool = False
    borrowed: bool = False
    uninitialised: bool = False
    # Memory that torch does not own may be freed along with the tensor that showed it to us.
    memory_owner: "weakref.ref[Tensor] | None" = None
    written_through_view: bool = False  # then autograd's nodes no longer match our values


@dataclass(slots=True)
class _Binding:
    tensor: "weakref.ref[Tensor]"
    value: Value
    storage: StorageState
    generation: int
    geometry: Geometry | None


class AliasTracker:
    """Knows which value each tensor holds now, and what the recorded code overwrote."""

    def __init__(self, emit: Emit, store: TensorStore, snapshots: bool) -> None:
        self._emit = emit
        self._snapshots = snapshots
        self._store = store
        self._storages: dict[object, StorageState] = {}
        self._bindings: dict[int, _Binding] = {}
        self.places: dict[Value, tuple[StorageState, int]] = {}
        self._originals: list[tuple[StorageState, Tensor, StoredTensor]] = []
        self.borrows = True  # off where a storage may be freed under us, as by FSDP
        # If set, snapshots are taken to be fresh, and this tells afterwards whether any was not.
        self.doubts: AnyFlag | None = None
        # Else this may take single comparisons over, and returns whether it has.
        self.compares_later: Callable[[StoredTensor, Tensor, StorageState], bool] | None = None

    def release(self) -> None:
        self.compares_later = None
        for table in (self._originals, self._storages, self._bindings, self.places):
            table.clear()

    def storage(self, tensor: Tensor) -> StorageState:
        return self._locate(tensor)[0]

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._bind(tensor, value, *self._locate(tensor))

    def originals(self) -> Iterator[tuple[Tensor, StoredTensor]]:
        """Outside tensors with their old contents, latest first."""
        for storage, tensor, contents in reversed(self._originals):
            if storage.memory_owner is None or storage.memory_owner() is not None:
                yield tensor, contents

    def inherit_originals(self, earlier: "AliasTracker") -> None:
        """For a call of the same code of which only the declared writes are recorded."""
        self._originals[:0] = earlier._originals

    def held(self) -> Iterator[Value]:
        """The values of tensors that still exist."""
        return (b.value for b in self._bindings.values() if b.tensor() is not None)

    def held_tensors(self) -> Iterator[Tensor]:
        """The tensors that still exist, except the views whose node autograd has yet to rebuild."""
        for binding in list(self._bindings.values()):
            is_current = binding.generation == binding.storage.generation
            if (tensor := binding.tensor()) is not None and (is_current or not is_view(tensor)):
                yield tensor

    def copy_abandoned(self) -> None:
        """Stop borrowing what the user has dropped, such as old logits, so that it can spill."""
        held = {b.storage for b in self._bindings.values() if b.tensor() is not None}
        for storage in self._storages.values():
            if storage.borrowed and storage not in held:
                self._stop_borrowing(storage)

    def rename(self, tensor: Tensor, old: Value, new: Value) -> None:
        """Let a new value stand for the same contents."""
        storage = self.storage(tensor)
        storage.layers = [(where, new if v is old else v) for where, v in storage.layers]
        self.bind(tensor, new)
        if storage.generation:
            self.put_on_top(tensor, new)

    def put_on_top(self, tensor: Tensor, value: Value) -> None:
        """Let later reads of this memory, through any tensor, come from this value."""
        layers = self.storage(tensor).layers
        if is_plain(tensor) and layers and layers[-1][1] is not value:
            layers.append((Geometry.of(tensor), value))

    def current(self, tensor: Tensor) -> Value:
        binding, (storage, geometry) = self._bindings.get(id(tensor)), self._locate(tensor)
        if (
            binding is not None
            and binding.tensor() is tensor
            and binding.storage is storage
            and binding.generation == storage.generation
            and binding.geometry == geometry
        ):
            return binding.value
        constant = storage.made_outside and not any(v.depends_on_weights for _, v in storage.layers)
        can_reassemble = is_plain(tensor) and all(
            v.dtype == tensor.dtype for _, v in storage.layers
        )
        if not storage.layers or (constant and not storage.generation) or not can_reassemble:
            return self.adopt(
                tensor, borrow=self.borrows and tensor.numel() > thresholds.LARGEST_COPIED_CONSTANT
            )
        return self._reassemble(tensor, storage)

    def adopt(self, tensor: Tensor, borrow: bool, stored: StoredTensor | None = None) -> Value:
        """Meet a tensor that no recorded operation made."""
        storage, geometry = self._locate(tensor)
        if not storage.layers and is_plain(tensor) and not tensor.untyped_storage().resizable():
            storage.memory_owner = weakref.ref(tensor)
        storage.made_outside = storage.made_outside or not storage.layers
        storage.uninitialised = False
        if not tensor.requires_grad and held_tensors(tensor):
            # Operators run on the tensors that it holds, and those are stored when they are read.
            storage.borrowed, stored = True, self._store.borrow(tensor)
        elif borrow:
            storage.borrowed, stored = True, self._store.borrow(tensor.detach())
        elif stored is None:
            stored = self._store.copy(tensor)
            self._originals.append((storage, tensor.detach(), stored))
        value = Value.like(tensor, stored)
        self._add_layer(tensor, value, storage, geometry)
        return value

    def created(self, tensor: Tensor, uninitialised: bool, copy: bool = True) -> Value:
        storage, geometry = self._locate(tensor)
        value = Value.like(tensor, self._store.copy(tensor) if copy and self._snapshots else None)
        storage.uninitialised = uninitialised
        self._add_layer(tensor, value, storage, geometry)
        return value

    def viewed(self, tensor: Tensor) -> Value:
        storage, geometry = self._locate(tensor)
        value, snapshot = Value.like(tensor), storage.snapshot
        if storage.borrowed:
            value.stored = self._store.borrow(tensor.detach())
        elif snapshot and geometry and snapshot[1] is value.dtype and _is_literal(tensor):
            value.stored = self._store.window(snapshot[0], geometry)
        self._bind(tensor, value, storage, geometry)
        return value

    def before_write(self, tensor: Tensor) -> None:
        storage = self.storage(tensor)
        if storage.borrowed:
            self._stop_borrowing(storage)
        if storage.made_outside:
            self._originals.append((storage, tensor.detach(), self._store.copy(tensor)))

    def written(
        self, tensor: Tensor, unseen_by_autograd: Origin | None, copy: bool = True
    ) -> Value:
        storage, geometry = self._locate(tensor)
        if unseen_by_autograd is not None:
            for value in storage.values:
                value.overwritten = value.overwritten or unseen_by_autograd
        storage.generation += 1
        storage.uninitialised = False
        storage.written_through_view = storage.written_through_view or is_view(tensor)
        value = Value.like(tensor, self._store.copy(tensor) if copy and self._snapshots else None)
        self._add_layer(tensor, value, storage, geometry)
        return value

    def snapshot_is_stale(self, tensor: Tensor, value: Value) -> bool:
        """Whether something has written to the tensor without going through torch."""
        storage = self.places[value][0]
        if storage.uninitialised:
            return True
        stored = value.stored
        if stored is None or not self._snapshots or storage.borrowed or storage.identity is None:
            return False
        if self.compares_later is not None and self.compares_later(stored, tensor, storage):
            return False
        if self.doubts is None or stored.is_spilled:
            return not stored.matches(tensor)
        self.doubts.add(elements_differ(stored.load(), tensor))
        return False

    def take_missing_snapshot(self, tensor: Tensor, value: Value) -> None:
        """A view is copied only once an operation reads it."""
        if value.stored is None and self._snapshots and is_plain(tensor):
            value.stored = self._store.copy(tensor)

    def _stop_borrowing(self, storage: StorageState) -> None:
        for value in storage.values:
            if isinstance(value.stored, BorrowedTensor):
                value.stored.give_back(self._store.copy)
        storage.borrowed = False

    def _locate(self, tensor: Tensor) -> tuple[StorageState, Geometry | None]:
        """A tensor that is not plain has no geometry, and counts as a storage of its own."""
        if not is_plain(tensor):
            binding = self._bindings.get(id(tensor))
            is_known = binding is not None and binding.tensor() is tensor
            return binding.storage if binding and is_known else StorageState(None), None
        key = weakref.ref(tensor.untyped_storage())
        storage = self._storages.get(key)
        if storage is None:
            storage = self._storages[key] = StorageState(key)
        return storage, Geometry.of(tensor)

    def _bind(
        self, tensor: Tensor, value: Value, storage: StorageState, geometry: Geometry | None
    ) -> None:
        generation = storage.generation
        self._bindings[id(tensor)] = _Binding(
            weakref.ref(tensor), value, storage, generation, geometry
        )
        self.places[value] = (storage, generation)
        storage.values.append(value)

    def _add_layer(
        self, tensor: Tensor, value: Value, storage: StorageState, geometry: Geometry | None
    ) -> None:
        storage.snapshot = None
        if geometry is not None:
            stored = value.stored
            if tensor.nbytes == tensor.untyped_storage().nbytes() and (
                tensor.is_contiguous() or geometry.span == tensor.numel()
            ):
                storage.layers = []
                if (
                    stored is not None
                    and stored.stride() == geometry.stride
                    and _is_literal(tensor)
                ):
                    storage.snapshot = stored, value.dtype
            storage.layers.append((geometry, value))
        self._bind(tensor, value, storage, geometry)

    def _reassemble(self, tensor: Tensor, storage: StorageState) -> Value:
        """Piece together a tensor whose storage was written through another one."""
        storage.written_through_view = True
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = Geometry((length,), (1,), 0)
        if [where for where, _ in storage.layers] != [whole]:
            flat = replace(Value.like(tensor), shape=torch.Size([length]))
            overlay = partial(_overlay, length, [where for where, _ in storage.layers])
            self._emit(Kind.VIEW, overlay, [v for _, v in storage.layers], flat, True)
            storage.layers = [(whole, flat)]
        value = self.viewed(tensor)
        window = partial(_window, Geometry.of(tensor))
        self._emit(Kind.VIEW, window, [storage.layers[0][1]], value, tensor.requires_grad)
        return value


def _is_literal(tensor: Tensor) -> bool:
    return not tensor.is_conj() and not tensor.is_neg()


def _overlay(length: int, places: list[Geometry], *layers: Tensor) -> Tensor:
    flat = layers[0].new_zeros(length)
    for where, layer in zip(places, layers, strict=True):
        part = without_repeats(layer, where.stride)
        flat.as_strided(part.shape, where.stride, where.offset).copy_(part)
    return flat


def _window(where: Geometry, flat: Tensor) -> Tensor:
    flat = flat.contiguous()
    return flat.as_strided(where.size, where.stride, int(flat.storage_offset()) + where.offset)
