"""How far each tensor, and each of its rows, has moved."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gradaudit.diffing.files import Stored, paired_rows
from gradaudit.report.report import Movement

_TOP_ROWS, _BANDS = 8, 64


def comparable(before: Stored, after: Stored) -> bool:
    """The first dimension may differ, as after a vocabulary was resized."""
    return before.shape[1:] == after.shape[1:] and len(before.shape) == len(after.shape)


def measure(name: str, before: Stored | None, after: Stored | None) -> Movement:
    if before is None or after is None:
        present = before or after
        return Movement(name, present.shape if present else (), "removed" if before else "added")
    if not comparable(before, after):
        return Movement(name, after.shape, "reshaped")
    resized = before.shape != after.shape
    changes, size = torch.zeros(min(before.length, after.length), device="cpu"), 0.0
    chunks = () if before is after else paired_rows(before, after)
    for start, old, new in chunks:
        old, new = _at_same_precision(old, new, before.dtype, after.dtype)
        same = (
            (old == new) | (old.isnan() & new.isnan())
            if not (old.sum() + new.sum()).isfinite()
            else None
        )
        difference = new - old if same is None else (new - old).masked_fill(same, 0)
        changes[start : start + len(old)] = torch.linalg.vector_norm(difference, dim=1)
        size = math.hypot(
            size, float(torch.linalg.vector_norm(old if same is None else old.nan_to_num(0, 0, 0)))
        )
    changes = changes.nan_to_num(torch.finfo(torch.float32).max)
    moved = int(changes.count_nonzero())
    if not moved:
        return Movement(name, after.shape, "reshaped" if resized else "same", 0.0)
    change, top = float(changes.double().norm()), changes.topk(min(_TOP_ROWS, moved))
    bands = F.adaptive_max_pool1d(changes[None], min(_BANDS, len(changes)))[0] / top.values[0]
    return Movement(
        name,
        after.shape,
        "reshaped" if resized else "moved",
        change,
        change / size if size else None,
        moved,
        list(zip(top.indices.tolist(), top.values.tolist(), strict=True)),
        [round(band, 3) for band in bands.tolist()],
    )


def _at_same_precision(old: Tensor, new: Tensor, *dtypes: torch.dtype) -> tuple[Tensor, Tensor]:
    """Saving in another dtype is no movement."""
    if dtypes[0] == dtypes[1] or not all(dtype.is_floating_point for dtype in dtypes):
        return old, new
    coarse = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return old.to(coarse).to(old.dtype), new.to(coarse).to(new.dtype)
