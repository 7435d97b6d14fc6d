"""Tensors that are read a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError

ELEMENTS_READ_AT_ONCE = 2**20
# What the diff refuses. docs/diff.md states these limits.
_LONGEST_NAME = 1000  # of a tensor; a LoRA deep in a model of images and text has 150
# Shared layers, sparse and expanded tensors describe more than they store, but not this much more.
_ELEMENTS_PER_STORED_BYTE, _ELEMENTS_NOT_STORED = 64, 2**28
_WIDEST_ROW = 2**28  # one expert of Mixtral 8x22B has 201 million elements


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that has not been read. ``rows(start, stop)`` slices its first dimension.

    Names that share one tensor, as tied weights do, share one of these.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Callable[[int, int], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        return Stored(tuple(tensor.shape), _readable(tensor.dtype), partial(slice_rows, tensor))

    @property
    def length(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def whole(self) -> Tensor:
        return self.rows(0, self.length)


def slice_rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A dense copy on the host."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_mkldnn or not tensor.dim():
        tensor = tensor.to_dense()
    if tensor.layout is not torch.strided:
        return torch.narrow_copy(tensor.to_sparse_coo(), 0, start, stop - start).to_dense().cpu()
    if tensor.dtype != _readable(tensor.dtype):
        tensor = tensor.view(_readable(tensor.dtype))
    return tensor.reshape(tensor.shape or (1,))[start:stop].to("cpu", copy=True)


def stored_tensors(
    state: Mapping[str, Tensor], label: object, store: Callable[[str, Tensor], Stored]
) -> dict[str, Stored]:
    """Call ``store`` once for each tensor, however many names it has."""
    known: dict[object, Stored] = {}
    tensors = {}
    for name, tensor in state.items():
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{name} of {label} has a shape but no values: it is on the meta device, "
                "offloaded or not yet initialised. Load the weights, or give the saved files"
            )
        if tensor.is_nested or _is_sharded(tensor):
            raise UsageError(f"{name} of {label} is nested or sharded; give whole, plain tensors")
        place = _place(tensor)
        if place not in known:
            known[place] = store(name, tensor)
        tensors[name] = known[place]
    return tensors


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory that is really behind some tensors."""
    sizes: dict[object, int] = {}
    for tensor in tensors:
        if _has_storage(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        elif tensor.layout is torch.strided:
            sizes[id(tensor)] = tensor.numel()
    return sum(sizes.values())


def require_within_limits(tensors: Mapping[str, Stored], size: int, label: object) -> None:
    """``size`` is the number of bytes that hold these tensors."""
    if len(tensors) > thresholds.MOST_TENSORS:
        raise UsageError(f"{label} has more than the limit of {thresholds.MOST_TENSORS:,} tensors")
    elements = {name: tensor.length * tensor.width for name, tensor in tensors.items()}
    allowed = _ELEMENTS_NOT_STORED + _ELEMENTS_PER_STORED_BYTE * size
    if sum(elements.values()) > allowed:
        raise UsageError(
            f"{label} describes {sum(elements.values()):,} elements in {size:,} bytes, and the "
            f"limit for that size is {allowed:,}. Is {max(elements, key=elements.__getitem__)} "
            "expanded or sparse? Leave it out"
        )
    for name, tensor in tensors.items():
        if len(name) > _LONGEST_NAME:
            raise UsageError(
                f"a name in {label} has more than the limit of {_LONGEST_NAME:,} characters"
            )
        if tensor.width > _WIDEST_ROW:
            raise UsageError(
                f"a row of {name} in {label} has more than the limit of {_WIDEST_ROW:,} elements"
            )


def spans(length: int, width: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that are small enough to read at once."""
    step = max(1, ELEMENTS_READ_AT_ONCE // max(width, 1))
    for start in range(0, length if width else 0, step):
        yield start, min(start + step, length)


def table(tensor: Stored, start: int, stop: int, *others: torch.dtype) -> Tensor:
    """Some rows as a matrix, in a dtype that can hold the tensor's own and the others."""
    dtypes = (tensor.dtype, *others)
    if any(dtype.is_complex for dtype in dtypes):
        wide = torch.complex128
    elif any(dtype.itemsize >= 4 and dtype is not torch.float32 for dtype in dtypes):
        wide = torch.float64
    else:
        wide = torch.float32
    return tensor.rows(start, stop).to(wide).reshape(-1, tensor.width)


def paired_rows(before: Stored, after: Stored) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The rows that both have."""
    for start, stop in spans(min(before.length, after.length), after.width):
        old, new = table(before, start, stop, after.dtype), table(after, start, stop, before.dtype)
        yield start, old, new


def _readable(dtype: torch.dtype) -> torch.dtype:
    """torch cannot compute with packed floats, so their bytes are compared."""
    return torch.uint8 if dtype is torch.float4_e2m1fn_x2 else dtype


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def _place(tensor: Tensor) -> object:
    if not _has_storage(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
