"""Keeps moved values away from kernels that assert on them.

On a CPU such a kernel raises. On a GPU its assertion ends every later use of the device.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradaudit.tape.flags import either, read_now
from gradaudit.tape.operators import Traits

# The positions of arguments that must lie between 0 and a limit.
_BOUNDED = {
    "binary_cross_entropy": ((0, 1), 1.0),
    "bernoulli": ((0,), 1.0),
    "multinomial": ((0,), torch.finfo(torch.float32).max),
    "poisson": ((0,), torch.finfo(torch.float32).max),
}
# These take (self, dim, index).
_ALONG_A_DIMENSION = (
    "gather",
    "scatter",
    "index_select",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
)
_INDEXING = (
    *_ALONG_A_DIMENSION,
    "embedding",
    "_embedding_bag",
    "take",
    "put",
    "nll_loss",
    "index",
    "_index_put",
)


@cache
def has_domain(name: str) -> bool:
    return name in _BOUNDED or name == "_assert_async" or name.startswith(_INDEXING)


def require_domain(traits: Traits, args: Sequence[Any], check_indices: bool = True) -> None:
    if check_indices and traits.builtin:
        bounded = _indices(traits.name, args)
        if read_now(either((index < least) | (index >= size) for index, least, size in bounded)):
            raise IndexError(f"an index of {traits.name} is out of range")
    if traits.name == "_assert_async" and not args[0].all():
        raise ValueError("an assertion on the device would fail")
    if traits.name in _BOUNDED and not traits.ignores_self:
        positions, limit = _BOUNDED[traits.name]
        first = int(bool(traits.written) and not traits.out_names)  # in place, self is the result
        for tensor in (args[first + n] for n in positions if first + n < len(args)):
            if not isinstance(tensor, Tensor):
                continue
            inside = ((tensor >= 0) & (tensor <= limit)).all()
            if not inside or (traits.name == "multinomial" and not tensor.any(-1).all()):
                raise ValueError(f"an input of {traits.name} has left its domain")


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices in a call, with its least allowed value and the size it indexes."""
    if name.startswith(_ALONG_A_DIMENSION):
        size = args[0].shape[args[1]] if args[0].dim() else 1
        yield args[2], -size if name == "index_fill" else 0, size
    elif name.startswith(("embedding", "_embedding_bag")) and "backward" not in name:
        yield args[1], 0, len(args[0])
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores, targets, _, _, ignored = args
        yield targets.where(targets != ignored, 0), 0, scores.shape[min(scores.dim() - 1, 1)]
    elif name in ("index", "index_put", "_index_put_impl"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[dim], args[0].shape[dim]
            dim += index.dim() if is_mask else 1
