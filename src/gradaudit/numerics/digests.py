"""The SHA-256 of a tensor's elements, which is the same in memory and in a file."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from gradaudit.numerics.tensors import memory_of


def sha256_of(slices: Iterable[Tensor]) -> str:
    """Hash consecutive slices of a dense tensor's rows, with one of them on the host at a time."""
    digest = hashlib.sha256()
    for rows in slices:
        block = rows.detach().resolve_conj().resolve_neg().cpu().contiguous()
        if block.numel():
            digest.update(memory_of(block))
    return digest.hexdigest()


def name_of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype | None:
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None
