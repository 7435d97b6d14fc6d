"""Describes a set of elements as boxes, and a tensor as a small picture."""

from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from gradaudit.report.finding import Box, HeatMap

_MOST_BOXES = 2048
_HEAT_MAP_SIDE = 48
_HEAT_LEVELS = 100


def boxes(mask: Tensor) -> list[Box]:
    """Boxes that cover the mask: exactly, unless that takes too many of them."""
    if not mask.dim():
        return [()]
    mask = mask.cpu()
    for dim in range(mask.dim(), -1, -1):
        if dim < mask.dim():
            mask = _fill_gaps(mask, dim)
        found = _exact(mask, _MOST_BOXES)
        if found is not None:
            return found
    return [tuple(_extent(mask, dim) for dim in range(mask.dim()))]


def count(regions: list[Box]) -> int:
    return sum(prod(stop - start for start, stop in box) for box in regions)


def heat_map(magnitude: Tensor) -> HeatMap:
    table = magnitude.reshape(magnitude.shape[0] if magnitude.dim() > 1 else 1, -1).float()
    size = [min(side, _HEAT_MAP_SIDE) for side in table.shape]
    cells = F.adaptive_max_pool2d(table.nan_to_num(1.0, 1.0)[None], size)[0].cpu().double()
    cells = (
        cells / cells.max().clamp(min=torch.finfo(torch.float64).tiny) * _HEAT_LEVELS
    ).ceil() / _HEAT_LEVELS
    return HeatMap(tuple(magnitude.shape), cells.tolist())


def _exact(mask: Tensor, budget: int) -> list[Box] | None:
    """Cut along the first dimension into runs of equal slices, and describe each slice."""
    table = mask.reshape(len(mask), -1)
    changes = (table[1:] != table[:-1]).any(1).nonzero().flatten() + 1
    if len(changes) > 2 * budget:
        return None
    edges = [0, *changes.tolist(), len(mask)]
    occupied = table.any(1).tolist()
    found: list[Box] = []
    for start, stop in zip(edges, edges[1:], strict=False):
        if occupied[start]:
            inner: list[Box] | None = [()]
            if mask.dim() > 1:
                inner = _exact(mask[start], budget - len(found))
            if inner is None or len(found) + len(inner) > budget:
                return None
            found += [((start, stop), *box) for box in inner]
    return found


def _fill_gaps(mask: Tensor, dim: int) -> Tensor:
    """Fill each line along a dimension from its first element to its last."""
    shape = [-1 if n == dim else 1 for n in range(mask.dim())]
    position = torch.arange(mask.shape[dim], device=mask.device).view(shape)
    marks = mask.view(torch.uint8)
    first = marks.argmax(dim, keepdim=True)
    last = mask.shape[dim] - 1 - marks.flip(dim).argmax(dim, keepdim=True)
    return (position >= first) & (position <= last) & mask.any(dim, keepdim=True)


def _extent(mask: Tensor, dim: int) -> tuple[int, int]:
    used = mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1).nonzero()
    return int(used.min()), int(used.max()) + 1
