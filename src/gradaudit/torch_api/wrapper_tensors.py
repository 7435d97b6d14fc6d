"""Tensors that have a shape and a device but no memory, and the stack of dispatch modes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode

T = TypeVar("T")
_C: Any = torch._C
no_torch_function: Any = _C._disabled_torch_function_impl


def new_wrapper(kind: type[T], like: Tensor, device: torch.device) -> T:
    """Make a tensor of this subclass with the geometry of another. A kernel cannot write to it."""
    make: Any = Tensor._make_wrapper_subclass
    wrapper = make(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    _C._set_conj(wrapper, like.is_conj())
    _C._set_neg(wrapper, like.is_neg())
    _C._set_throw_on_mutable_data_ptr(wrapper)
    result: T = wrapper
    return result


def take_geometry(wrapper: Tensor, like: Tensor) -> None:
    """Give a wrapper the shape and strides of a tensor that was reshaped in place."""
    with _C._DisableTorchDispatch(), _C._AutoDispatchBelowADInplaceOrView():
        wrapper.as_strided_(like.shape, like.stride(), like.storage_offset())


def active_mode(kind: type[T]) -> T | None:
    """Return this thread's dispatch mode of this class, if it has one."""
    if not _C._len_torch_dispatch_stack():
        return None
    return next((m for m in _get_current_dispatch_mode_stack() if isinstance(m, kind)), None)


@contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """Take one dispatch mode out from among the others, and put it back in its place."""
    place = _get_current_dispatch_mode_stack().index(mode)
    _set_modes([other for other in _get_current_dispatch_mode_stack() if other is not mode])
    try:
        yield
    finally:
        modes = _get_current_dispatch_mode_stack()
        _set_modes([*modes[:place], mode, *modes[place:]])


def _set_modes(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_dispatch_stack()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
