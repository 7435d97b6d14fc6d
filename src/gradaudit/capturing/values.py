"""Turns nested arguments into JSON and a table of tensors, and back.

A value is a JSON scalar, or a pair of a tag and its contents. An object of any other class is
stored as its attributes and comes back as a namespace, so loading never calls the user's code.
"""

import math
from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradaudit.live.calls.nested import tensors_in
from gradaudit.numerics.digests import dtype_named, name_of_dtype
from gradaudit.numerics.tensors import held_tensors

_DEEPEST = 16  # containers in each other; a cycle ends here too
_NUMERIC_KINDS = "biufc"  # of NumPy's dtypes


@dataclass(frozen=True)
class NotCaptured:
    """Stands for an argument that is no data, such as a function. ``kind`` is its class."""

    kind: str


class Encoder:
    """Collects the tensors under names that follow their places. ``keep`` may copy each one."""

    def __init__(self, keep: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keep = keep
        self._names: dict[int, tuple[Tensor, str]] = {}  # one tensor in two places stays one

    def encode(self, item: Any, place: str, depth: int = 0) -> Any:
        def inner(part: Any, key: object) -> Any:
            return self.encode(part, f"{place}/{key}", depth + 1)

        def table(entries: Mapping[Any, Any]) -> list[Any]:
            return [[inner(key, "key"), inner(part, key)] for key, part in entries.items()]

        if isinstance(item, NotCaptured):
            return ["missing", item.kind]
        if isinstance(item, Tensor):
            return self._tensor(item, place)
        if (scalar := _scalar(item)) is not NotImplemented:
            return scalar
        if isinstance(item, numpy.ndarray) and item.dtype.kind in _NUMERIC_KINDS:
            return ["array", inner(torch.from_numpy(item.astype(item.dtype.name)), "array")]
        if depth < _DEEPEST:
            if isinstance(item, tuple) and hasattr(item, "_asdict"):
                tag = "packed" if isinstance(item, PackedSequence) else "namedtuple"
                return [tag, table(item._asdict())]
            if isinstance(item, list | tuple):
                parts = [inner(part, index) for index, part in enumerate(item)]
                return ["list" if isinstance(item, list) else "tuple", parts]
            if isinstance(item, slice):
                return ["slice", inner((item.start, item.stop, item.step), "slice")]
            if isinstance(item, Mapping):
                return ["dict", table(item)]
            if is_dataclass(item) and not isinstance(item, type):
                return ["object", table({f.name: getattr(item, f.name) for f in fields(item)})]
            if isinstance(item, SimpleNamespace) or tensors_in(item):
                return ["object", table(vars(item))]
        return ["missing", type(item).__qualname__]

    def _tensor(self, tensor: Tensor, place: str) -> list[Any]:
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta or held_tensors(tensor):
            return ["missing", type(tensor).__qualname__]
        if tensor.layout is not torch.strided:
            entries = tensor.detach().to_sparse_coo().coalesce()
            parts = entries.indices(), entries.values(), list(tensor.shape), tensor.is_sparse
            return ["sparse", self.encode(parts, place)]
        if tensor.is_complex():
            return ["complex", self.encode(torch.view_as_real(tensor.resolve_conj()), place)]
        if id(tensor) not in self._names:
            name = place if place not in self.tensors else f"{place}#{len(self.tensors)}"
            self._names[id(tensor)], self.tensors[name] = (tensor, name), self._keep(tensor)
        return ["tensor", self._names[id(tensor)][1]]


def _scalar(item: Any) -> Any:
    if isinstance(item, numpy.generic) and item.dtype.kind in _NUMERIC_KINDS:
        item = item.item()
    if isinstance(item, float):
        return float(item) if math.isfinite(item) else ["float", str(float(item))]
    if item is None or isinstance(item, bool):
        return item
    if isinstance(item, int | str):  # an enumeration's member becomes its value
        return int(item) if isinstance(item, int) else str.__str__(item)
    if isinstance(item, torch.dtype):
        return ["dtype", name_of_dtype(item)]
    return ["device", str(item)] if isinstance(item, torch.device) else NotImplemented


def decode(value: Any, tensor_named: Callable[[str], Tensor]) -> Any:
    """Rebuild a value. What no ``Encoder`` has written raises an ordinary exception."""

    def inner(part: Any) -> Any:
        return decode(part, tensor_named)

    def table(entries: Any) -> dict[Any, Any]:
        return {inner(key): inner(part) for key, part in entries}

    match value:
        case None | bool() | int() | float() | str():
            return value
        case ["tensor", str(name)]:
            return tensor_named(name)
        case ["list", list(parts)]:
            return list(map(inner, parts))
        case ["tuple", list(parts)]:
            return tuple(map(inner, parts))
        case ["dict", entries]:
            return table(entries)
        case ["object", entries]:
            return SimpleNamespace(**table(entries))
        case ["namedtuple", entries]:
            named = table(entries)
            return namedtuple("Captured", named, rename=True)(*named.values())
        case ["packed", entries]:
            return PackedSequence(**table(entries))
        case ["slice", bounds]:
            return slice(*inner(bounds))
        case ["array", tensor]:
            return inner(tensor).numpy(force=True)
        case ["complex", pairs]:
            return torch.view_as_complex(inner(pairs).contiguous())
        case ["sparse", parts]:
            indices, values, shape, is_coo = inner(parts)
            tensor = torch.sparse_coo_tensor(
                indices, values, shape, device=values.device, check_invariants=True
            )
            return tensor.coalesce() if is_coo else tensor.to_sparse_csr()
        case ["float", str(text)]:
            return float(text)
        case ["dtype", str(name)]:
            return dtype_named(name) or NotCaptured(name)
        case ["device", str(name)]:
            return torch.device(name)
        case ["missing", str(kind)]:
            return NotCaptured(kind)
    raise ValueError("it holds a value of an unknown kind")
