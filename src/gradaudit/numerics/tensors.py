"""Small facts about tensors' memory."""

import copy
import ctypes
import math
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.report.failures import raise_if_out_of_memory

_FEWEST_READ_AT_ONCE = 2**16  # elements of a tensor on the host: then arithmetic is the larger cost

_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ORDINARY = (Tensor, torch.nn.Parameter)
_STRIDED, _NO_DISPATCH = torch.strided, Tensor.__torch_dispatch__
_WIDEST_WORD = max(_SAME_WIDTH_INTEGER)


class Geometry(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return tuple.__new__(Geometry, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    @property
    def span(self) -> int:
        """Elements from the first that it touches to the last."""
        if 0 in self.size:
            return 0
        return 1 + sum(map(mul, self.size, self.stride)) - sum(self.stride)


class HostBacked(Tensor):
    """A tensor of our own that acts as a plain one of its device, and has no memory there."""

    host: Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is a strided window on a storage of its own dtype."""
    return (
        tensor.layout is _STRIDED
        and (type(tensor).__torch_dispatch__ is _NO_DISPATCH or isinstance(tensor, HostBacked))
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def held_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors in which a wrapper subclass keeps its numbers, by attribute; else nothing.

    Quantised tensors are such wrappers. They support few operators, and even ``clone`` may
    quantise anew, so only what they hold can be copied and compared. torch's own subclasses,
    such as DTensor, are left out: they support the operators that we call.
    """
    kind = type(tensor)
    if kind.__torch_dispatch__ is _NO_DISPATCH or kind.__module__.startswith("torch."):
        return {}
    if isinstance(tensor, HostBacked):
        return {}
    state = object.__getstate__(tensor)  # with __slots__, a pair of tables
    tables: Any = state if isinstance(state, tuple) else (state,)
    held = {k: v for table in tables for k, v in (table or {}).items() if isinstance(v, Tensor)}
    # A subclass with memory of its own may have tensors as attributes too.
    return held if held and not tensor.data_ptr() else {}


def copy_of(tensor: Tensor) -> Tensor:
    """A copy with the same bits, outside autograd's graph."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not (held := held_tensors(tensor)):
        return tensor.clone()
    with torch.no_grad():
        wrapper = copy.copy(tensor)
    for name, part in held.items():
        setattr(wrapper, name, copy_of(part))
    return wrapper


def _held_in_pairs(first: Tensor, second: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The matching parts of two wrappers of one class; nothing for any other tensors."""
    if type(first) is not type(second):
        return []
    ours, theirs = held_tensors(first), held_tensors(second)
    return [(ours[name], theirs[name]) for name in ours] if ours.keys() == theirs.keys() else []


def is_freed(tensor: Tensor) -> bool:
    """FSDP frees the memory of gathered parameters. To read one then would crash the process."""
    return is_plain(tensor) and not tensor.untyped_storage().nbytes() and bool(tensor.numel())


def has_overlaps(tensor: Tensor) -> bool:
    """Whether two elements may share memory, as after ``expand`` or ``unfold``."""
    covered = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < covered:
            return True
        covered += step * (size - 1)
    return False


def is_dense_block(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order, and mean what they say."""
    if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    if isinstance(tensor, HostBacked) or not tensor.data_ptr():  # as autograd's tensor of zeros
        return False
    return tensor.is_contiguous() or (
        Geometry.of(tensor).span == tensor.numel() and not has_overlaps(tensor)
    )


def bytes_of(block: Tensor) -> Tensor:
    """A view of a dense block's memory."""
    return block.detach().as_strided((block.numel(),), (1,)).view(torch.uint8)


def memory_of(block: Tensor) -> memoryview:
    """Of a dense block on the host, valid while that lives.

    ``numpy()`` would do, but it forbids the storage's owner ever to resize it.
    """
    return memoryview((ctypes.c_ubyte * block.nbytes).from_address(block.data_ptr())).cast("B")


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def stored_entries(tensor: Tensor) -> Tensor:
    """The numbers that a tensor holds: of a sparse one, a view of its entries."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()


def like_layout(tensor: Tensor, model: Tensor) -> Tensor:
    """A dense tensor in the layout of another, with only the entries that that one stores."""
    if model.layout is torch.strided:
        return tensor
    if not model.is_sparse or model.is_coalesced():
        return tensor.sparse_mask(model.detach().to(tensor.dtype))
    # Repeated entries add up, so they share their element.
    repeats = model.detach().to(tensor.dtype, copy=True)
    stored_entries(repeats).fill_(1)
    return (tensor / repeats.to_dense()).sparse_mask(repeats)


def computable(tensor: Tensor) -> Tensor:
    """float8 has no arithmetic, and bfloat16 holds all of its values."""
    return tensor.bfloat16() if tensor.itemsize == 1 and tensor.is_floating_point() else tensor


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Exact equality, under which NaN equals itself."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if pairs := _held_in_pairs(first, second):
        return all(same_bits(*pair) for pair in pairs)
    first, second = dense(first), dense(second)
    if first.is_complex():
        first, second = (torch.view_as_real(t.resolve_conj()) for t in (first, second))
    if not (is_plain(first) and is_plain(second)) or first.is_neg() or second.is_neg():
        return torch.equal(first, second)
    if is_large_on_host(first) and _are_words_alike(first, second):
        # torch.equal takes one element at a time, so give it the widest.
        return torch.equal(_as_words(first), _as_words(second))
    return torch.equal(as_integers(first), as_integers(second))


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(_SAME_WIDTH_INTEGER[tensor.itemsize])


def is_large_on_host(tensor: Tensor) -> bool:
    """Then a read waits for nothing, and every pass over the elements counts."""
    return tensor.is_cpu and tensor.numel() > _FEWEST_READ_AT_ONCE


def _are_words_alike(first: Tensor, second: Tensor) -> bool:
    """Whether plain tensors of one shape and dtype each fill whole words, in the same order."""
    in_a_word = _WIDEST_WORD // first.itemsize
    extents = first.numel(), first.storage_offset(), second.storage_offset()
    return (
        math.gcd(*extents) % in_a_word == 0
        and first.stride() == second.stride()
        and is_dense_block(first)
        and bool(second.data_ptr())
    )


def _as_words(block: Tensor) -> Tensor:
    if block.requires_grad:
        block = block.detach()
    return block.as_strided((block.numel(),), (1,)).view(torch.int64)


def without_repeats(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Drop the copies that an expanded dimension stands for, so that it can be written."""
    for dim, step in enumerate(stride):
        if step == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def overwrite(target: Tensor, source: Tensor) -> None:
    """Write without autograd noticing: a pending backward of the user's must stay valid."""
    if type(target) in _ORDINARY and is_dense_block(target) and not target.is_inference():
        target.data.copy_(source.detach())  # the usual case, and much quicker
        return
    if pairs := _held_in_pairs(target, source):
        for pair in pairs:
            overwrite(*pair)
        return
    if target.layout is not torch.strided:
        target, source = stored_entries(target), stored_entries(source)
    stride = target.stride() if is_plain(target) else ()
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        without_repeats(target.data, stride).copy_(without_repeats(source, stride))


def laid_out(tensor: Tensor, stride: tuple[int, ...] | None) -> Tensor:
    """A copy with these strides, since a kernel's faults can depend on them."""
    if stride is None:
        return copy_of(tensor)
    strided = with_strides(tensor, stride)
    try:
        overwrite(strided, tensor.detach())
    except RuntimeError as error:  # overlapping windows, as from unfold
        raise_if_out_of_memory(error)
        return copy_of(tensor)
    return strided


def with_strides(like: Tensor, stride: tuple[int, ...]) -> Tensor:
    """A tensor to fill. Its gaps hold zeros, so a kernel that reads them does so repeatably."""
    tensor = torch.empty_strided(like.shape, stride, dtype=like.dtype, device=like.device)
    span = Geometry.of(tensor).span
    if span > tensor.numel():
        tensor.as_strided((span,), (1,)).zero_()
    return tensor


def flat_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in flat_tensors(item)]
    return []
