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
POOL_BYTES = 16 * _POOL_SIZE  # on a device: two pools of float32, each stored twice
_DRAWS_REMEMBERED = 1024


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
    if like.shape.numel() <= _POOL_SIZE:
        return _remembered(like.shape, like.device, seed, away_from_zero)
    return _draw(like.shape, like.device, seed, away_from_zero)


@torch.inference_mode(False)
def _draw(shape: torch.Size, device: torch.device, seed: int, away_from_zero: bool) -> Tensor:
    pool, count = _pool(device, away_from_zero), shape.numel()
    start = random.Random(seed).randrange(_POOL_SIZE)
    if count <= _POOL_SIZE // 2:
        start %= _POOL_SIZE - count
    elif start + count > len(pool):
        pool = pool[:_POOL_SIZE].repeat(math.ceil((start + count) / _POOL_SIZE))
    return pool[start : start + count].view(shape)


# These are views, and finding one takes longer than a small operation does.
_remembered = lru_cache(maxsize=_DRAWS_REMEMBERED)(_draw)


def forget_pools() -> None:
    """Free their memory. The next draw makes them again, with the same numbers."""
    _remembered.cache_clear()
    _pool.cache_clear()


def seed_of(trial: int, index: int) -> int:
    """A seed of its own for each trial of each tensor."""
    return trial * _POOL_SIZE + index
