"""How far each tensor, and each of its rows, has moved, and what is no longer finite."""

import heapq
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.diffing.stored import Stored, paired_rows, spans, table
from gradaudit.report.report import Movement

_TOP_ROWS, _BANDS_OF_ROWS = 8, 64  # what a report keeps of each tensor's movement


@dataclass
class Elements:
    """A number of elements, and the range of rows that holds them."""

    count: int = 0
    start: int = 0
    stop: int = 0

    def add(self, start: int, mask: Tensor) -> None:
        rows = mask.any(1).nonzero()
        if len(rows):
            self.start = self.start if self.count else start + int(rows[0])
            self.stop = start + int(rows[-1]) + 1
            self.count += int(mask.count_nonzero())


def comparable(before: Stored, after: Stored) -> bool:
    """The first dimension may differ, as after a vocabulary was resized."""
    return before.shape[1:] == after.shape[1:] and len(before.shape) == len(after.shape)


class Measurement:
    """Reads both sides of one tensor once. What it keeps does not grow with the tensor."""

    def __init__(self, name: str, before: Stored | None, after: Stored | None) -> None:
        self.became_non_finite, self.stayed_nan = Elements(), Elements()
        self._size = self._change = 0.0
        self._rows_moved = 0
        self._top: list[tuple[int, float]] = []
        if after is None:
            self.movement = Movement(name, before.shape if before else (), "removed")
        elif before is None or not comparable(before, after):
            self.movement = Movement(name, after.shape, "reshaped" if before else "added")
            self._read_new_rows(after, 0)
        else:
            self._length = min(before.length, after.length)
            # A list: a small tensor that is kept between large ones would pin their memory.
            self._bands = [0.0] * min(_BANDS_OF_ROWS, self._length)
            if before is not after:
                for start, old, new in paired_rows(before, after):
                    self._compare(start, *_at_same_precision(old, new, before.dtype, after.dtype))
                self._read_new_rows(after, self._length)
            self.movement = self._summary(name, after.shape, before.shape != after.shape)

    def _read_new_rows(self, tensor: Stored, first: int) -> None:
        """With no past, an infinity may be meant, as in a mask. A NaN is not."""
        for start, stop in spans(tensor.length - first, tensor.width):
            rows = table(tensor, first + start, first + stop)
            self.became_non_finite.add(first + start, rows.isnan())

    def _compare(self, start: int, old: Tensor, new: Tensor) -> None:
        changes, size = _norms(old, new)
        moved = changes != 0
        # A square may also overflow or underflow, and float64 then has the room.
        if not (changes.sum() + size).isfinite() or not torch.equal(old[~moved], new[~moved]):
            still_nan = old.isnan() & new.isnan()
            self.stayed_nan.add(start, still_nan)
            became = (old.isfinite() & new.isinf()) | (new.isnan() & ~still_nan)
            self.became_non_finite.add(start, became)
            moved = ((old != new) & ~still_nan).any(1)
            finite, wide = old.isfinite() & new.isfinite(), torch.result_type(old, changes)
            changes, size = _norms(old.where(finite, 0).to(wide), new.where(finite, 0).to(wide))
        self._size = math.hypot(self._size, float(size))
        self._change = math.hypot(self._change, float(changes.norm()))
        self._rows_moved += int(moved.count_nonzero())
        top = changes.topk(min(_TOP_ROWS, int(changes.count_nonzero())))
        rows = [*self._top, *zip((top.indices + start).tolist(), top.values.tolist(), strict=True)]
        self._top = heapq.nlargest(_TOP_ROWS, rows, key=lambda row: row[1])
        positions = torch.arange(start, start + len(changes), device="cpu")
        bands = positions * len(self._bands) // self._length
        largest = changes.new_tensor(self._bands).scatter_reduce(0, bands, changes, "amax")
        self._bands = largest.tolist()

    def _summary(self, name: str, shape: tuple[int, ...], is_resized: bool) -> Movement:
        if not self._rows_moved:
            return Movement(name, shape, "reshaped" if is_resized else "same", 0.0)
        movement = Movement(name, shape, "reshaped" if is_resized else "moved")
        movement.rows_moved = self._rows_moved
        # A change to or from NaN has no size.
        if self._top and not self.became_non_finite.count and math.isfinite(self._change):
            movement.change, movement.top_rows = self._change, self._top
            movement.relative = self._change / self._size if self._size else None
            movement.profile = [round(band / self._top[0][1], 3) for band in self._bands]
        return movement


def _norms(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row's change, and of all the old rows."""
    changes, size = torch.linalg.vector_norm(new - old, dim=1), torch.linalg.vector_norm(old)
    return changes.double(), size.double()


def _at_same_precision(old: Tensor, new: Tensor, *dtypes: torch.dtype) -> tuple[Tensor, Tensor]:
    """Saving in another dtype is no movement."""
    if dtypes[0] == dtypes[1] or not all(dtype.is_floating_point for dtype in dtypes):
        return old, new
    coarse = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return old.to(coarse).to(old.dtype), new.to(coarse).to(new.dtype)
