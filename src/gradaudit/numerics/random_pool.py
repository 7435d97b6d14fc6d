"""Seeded random directions that leave the user's generators alone."""

import math
import random
from functools import cache
from typing import Protocol

import torch
from torch import Tensor


class Shaped(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    @property
    def device(self) -> torch.device: ...


_POOL_SIZE = 1_000_003


@cache
def _pool(device: torch.device, away_from_zero: bool) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        pool = torch.rand(_POOL_SIZE, generator=generator, dtype=torch.float32, device="cpu")
        pool = (2 * pool - 1).repeat(2)  # so that most draws are views, wherever they start
        return ((pool + pool.sign()) / 2 if away_from_zero else pool).to(device)


def draw(like: Shaped, seed: int, away_from_zero: bool = False) -> Tensor:
    """Seeded numbers in (-1, 1), or of magnitude 0.5 to 1. Never write to the result.

    They come from a fixed pool: that is fast, and leaves the user's generators alone.
    """
    pool, count = _pool(like.device, away_from_zero), like.shape.numel()
    start = random.Random(seed).randrange(_POOL_SIZE)
    if count <= _POOL_SIZE // 2:
        start %= _POOL_SIZE - count
    elif start + count > len(pool):
        pool = pool.repeat(math.ceil((start + count) / len(pool)))
    return pool[start : start + count].view(like.shape)


def seed_of(trial: int, index: int) -> int:
    """A seed of its own for each trial of each tensor."""
    return trial * _POOL_SIZE + index
