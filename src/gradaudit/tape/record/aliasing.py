"""From tensors, which alias and mutate, to values, which do neither."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradaudit.numerics.tensors import Geometry, is_plain, same_bits, without_repeats
from gradaudit.tape.graph import Kind, Value
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.private import is_view, storage_id

# Larger frozen tensors are copied only if something writes to them.
_LARGEST_COPIED_CONSTANT = 2**16

Emit = Callable[[Kind, Callable[..., Tensor], list[Value], Value, bool], None]


class TapeTooLargeError(Exception):
    """The tape would pass its memory limit."""


@dataclass(eq=False)
class Region:
    """One storage: the values written into it, oldest first."""

    guard: object  # keeps the storage's address from being reused
    layers: list[tuple[Geometry, Value]] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    generation: int = 0
    mirror: Tensor | None = None  # a snapshot of all of it, while that is current
    external: bool = False
    borrowed: bool = False
    uninitialised: bool = False
    # Memory that torch does not own may be freed along with the tensor that showed it to us.
    lender: "weakref.ref[Tensor] | None" = None
    tangled: bool = False  # written through views: autograd's nodes no longer match our values


@dataclass(slots=True)
class _Binding:
    tensor: "weakref.ref[Tensor]"
    value: Value
    region: Region
    generation: int
    geometry: Geometry | None


class Memory:
    """Knows which value each tensor holds now, and what the recorded code overwrote."""

    def __init__(self, emit: Emit, snapshots: bool, limit: int | None) -> None:
        self._emit = emit
        self._snapshots = snapshots
        self._limit = limit
        self._regions: dict[int, Region] = {}
        self._bindings: dict[int, _Binding] = {}
        self.places: dict[Value, tuple[Region, int]] = {}
        self._originals: list[tuple[Region, Tensor, Tensor]] = []
        self.bytes = 0
        self.borrows = True  # off where a storage may be freed under us, as by FSDP

    def copy(self, tensor: Tensor) -> Tensor:
        self.bytes += tensor.numel() * tensor.element_size()
        if self._limit is not None and self.bytes > self._limit:
            raise TapeTooLargeError
        return tensor.detach().clone()

    def release(self) -> None:
        for region in self._regions.values():
            region.mirror = None
            for value in region.values:
                value.data = None
        for table in (self._originals, self._regions, self._bindings, self.places):
            table.clear()

    def region(self, tensor: Tensor) -> Region:
        if not is_plain(tensor):
            binding = self._bindings.get(id(tensor))
            return binding.region if binding and binding.tensor() is tensor else Region(None)
        key = storage_id(tensor)
        if key not in self._regions:
            self._regions[key] = Region(StorageWeakRef(tensor.untyped_storage()))
        return self._regions[key]

    def bind(self, tensor: Tensor, value: Value, region: Region | None = None) -> None:
        region = region or self.region(tensor)
        self._bindings[id(tensor)] = _Binding(
            weakref.ref(tensor), value, region, region.generation, _geometry(tensor)
        )
        self.places[value] = (region, region.generation)
        region.values.append(value)

    def originals(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Outside tensors with their old contents, latest first."""
        for region, tensor, contents in reversed(self._originals):
            if region.lender is None or region.lender() is not None:
                yield tensor, contents

    def held(self) -> Iterator[Value]:
        """The values of tensors that still exist."""
        return (b.value for b in self._bindings.values() if b.tensor() is not None)

    def rename(self, tensor: Tensor, old: Value, new: Value) -> None:
        """Let a new value stand for the same contents."""
        region = self.region(tensor)
        region.layers = [(where, new if v is old else v) for where, v in region.layers]
        self.bind(tensor, new, region)

    def current(self, tensor: Tensor) -> Value:
        binding, region = self._bindings.get(id(tensor)), self.region(tensor)
        if (
            binding is not None
            and binding.tensor() is tensor
            and binding.region is region
            and binding.generation == region.generation
            and binding.geometry == _geometry(tensor)
        ):
            return binding.value
        constant = region.external and not any(v.active for _, v in region.layers)
        stitchable = is_plain(tensor) and all(v.dtype == tensor.dtype for _, v in region.layers)
        if not region.layers or (constant and not region.generation) or not stitchable:
            return self.adopt(
                tensor, borrow=self.borrows and tensor.numel() > _LARGEST_COPIED_CONSTANT
            )
        return self._stitch(tensor, region)

    def adopt(self, tensor: Tensor, borrow: bool, data: Tensor | None = None) -> Value:
        """Meet a tensor that no recorded operation made."""
        region = self.region(tensor)
        if not region.layers and is_plain(tensor) and not tensor.untyped_storage().resizable():
            region.lender = weakref.ref(tensor)
        region.external = region.external or not region.layers
        region.uninitialised = False
        if borrow:
            region.borrowed, data = True, tensor.detach()
        elif data is None:
            data = self.copy(tensor)
            self._originals.append((region, tensor.detach(), data))
        value = Value.like(tensor, data)
        self._add_layer(tensor, value, region)
        return value

    def created(self, tensor: Tensor, uninitialised: bool) -> Value:
        region = self.region(tensor)
        value = Value.like(tensor, self.copy(tensor) if self._snapshots else None)
        region.uninitialised = uninitialised
        self._add_layer(tensor, value, region)
        return value

    def viewed(self, tensor: Tensor) -> Value:
        region = self.region(tensor)
        value, mirror = Value.like(tensor), region.mirror
        if region.borrowed:
            value.data = tensor.detach()
        elif mirror is not None and mirror.dtype == tensor.dtype and _is_literal(tensor):
            value.data = mirror.as_strided(*Geometry.of(tensor))
        self.bind(tensor, value, region)
        return value

    def before_write(self, tensor: Tensor) -> None:
        region = self.region(tensor)
        if region.borrowed:
            for value in region.values:
                value.data = None if value.data is None else self.copy(value.data)
            region.borrowed = False
        if region.external:
            self._originals.append((region, tensor.detach(), self.copy(tensor)))

    def written(self, tensor: Tensor, unseen_by_autograd: Origin | None) -> Value:
        region = self.region(tensor)
        if unseen_by_autograd is not None:
            for value in region.values:
                value.overwritten = value.overwritten or unseen_by_autograd
        region.generation += 1
        region.uninitialised = False
        region.tangled = region.tangled or is_view(tensor)
        value = Value.like(tensor, self.copy(tensor) if self._snapshots else None)
        self._add_layer(tensor, value, region)
        return value

    def changed_unseen(self, tensor: Tensor, value: Value) -> bool:
        """Take the value's snapshot if it has none; else say whether it still holds."""
        region = self.places[value][0]
        if region.uninitialised:
            return True
        if not self._snapshots or region.borrowed or not is_plain(tensor):
            return False
        if value.data is None:
            value.data = self.copy(tensor)
            return False
        return not same_bits(tensor, value.data)

    def _add_layer(self, tensor: Tensor, value: Value, region: Region) -> None:
        region.mirror = None
        if is_plain(tensor):
            geometry, data = Geometry.of(tensor), value.data
            size = tensor.numel() * tensor.element_size()
            if size == tensor.untyped_storage().nbytes() and geometry.span == tensor.numel():
                region.layers = []
                if data is not None and data.stride() == geometry.stride and _is_literal(tensor):
                    region.mirror = data
            region.layers.append((geometry, value))
        self.bind(tensor, value, region)

    def _stitch(self, tensor: Tensor, region: Region) -> Value:
        """Piece together a tensor whose storage was written through another one."""
        region.tangled = True
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = Geometry((length,), (1,), 0)
        if [where for where, _ in region.layers] != [whole]:
            flat = Value(torch.Size([length]), tensor.dtype, tensor.device)
            overlay = partial(_overlay, length, [where for where, _ in region.layers])
            self._emit(Kind.VIEW, overlay, [v for _, v in region.layers], flat, True)
            region.layers = [(whole, flat)]
        value = self.viewed(tensor)
        window = partial(_window, Geometry.of(tensor))
        self._emit(Kind.VIEW, window, [region.layers[0][1]], value, tensor.requires_grad)
        return value


def _geometry(tensor: Tensor) -> Geometry | None:
    return Geometry.of(tensor) if is_plain(tensor) else None


def _is_literal(tensor: Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_conj() and not tensor.is_neg()


def _overlay(length: int, places: list[Geometry], *layers: Tensor) -> Tensor:
    flat = layers[0].new_zeros(length)
    for where, layer in zip(places, layers, strict=True):
        part = without_repeats(layer, where.stride)
        flat.as_strided(part.shape, where.stride, where.offset).copy_(part)
    return flat


def _window(where: Geometry, flat: Tensor) -> Tensor:
    flat = flat.contiguous()
    return flat.as_strided(where.size, where.stride, int(flat.storage_offset()) + where.offset)
