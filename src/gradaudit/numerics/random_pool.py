"""Seeded random directions that leave the user's generators alone."""

import math
import random
from functools import cache, lru_cache
from typing import Protocol

import torch
from torch import Tensor


class Shaped(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    @property
    def device(self) -> torch.device: ...


_POOL_SIZE = 1_000_003
_STARTS_REMEMBERED = 4096  # seeding a generator takes longer than a small operation


@cache
def _pool(device: torch.device, away_from_zero: bool) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        pool = torch.rand(_POOL_SIZE, generator=generator, dtype=torch.float32, device="cpu")
        pool.mul_(2).sub_(1)
        if away_from_zero:
            pool.add_(pool.sign()).div_(2)
        return pool.to(device).repeat(2)  # so that most draws are views, wherever they start


def draw(like: Shaped, seed: int, away_from_zero: bool = False) -> Tensor:
    """Seeded numbers in (-1, 1), or of magnitude 0.5 to 1. Never write to the result.

    They come from a fixed pool: that is fast, and leaves the user's generators alone.
    """
    pool, count = _pool(like.device, away_from_zero), like.shape.numel()
    start = _start(seed)
    if count <= _POOL_SIZE // 2:
        start %= _POOL_SIZE - count
    elif start + count > len(pool):
        pool = pool.repeat(math.ceil((start + count) / len(pool)))
    return pool[start : start + count].view(like.shape)


@lru_cache(maxsize=_STARTS_REMEMBERED)
def _start(seed: int) -> int:
    return random.Random(seed).randrange(_POOL_SIZE)


def seed_of(trial: int, index: int) -> int:
    """A seed of its own for each trial of each tensor."""
    return trial * _POOL_SIZE + index
