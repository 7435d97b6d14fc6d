"""Toy state machines to run in weights."""

import torch
from torch import Tensor

from gradaudit.report.errors import UsageError


def rotate_cycle(state: Tensor) -> Tensor:
    """A quarter turn, ``(x, y) -> (-y, x)``."""
    if state.shape[-1:] != (2,):
        raise UsageError(f"rotate_cycle needs pairs (x, y), not shape {tuple(state.shape)}")
    return torch.stack([-state[..., 1], state[..., 0]], dim=-1)


def life_step(board: Tensor) -> Tensor:
    """One generation of Conway's Life on a torus. A cell above 0.5 is alive."""
    if board.dim() < 2:
        raise UsageError(f"life_step needs rows and columns, not shape {tuple(board.shape)}")
    alive = (board > 0.5).to(torch.uint8)
    column = alive + alive.roll(1, -2) + alive.roll(-1, -2)
    block = column + column.roll(1, -1) + column.roll(-1, -1)
    return ((block == 3) | ((block == 4) & (alive == 1))).to(board.dtype)
