"""Gradient that the recorded precision loses and a wider one keeps."""

from functools import partial

import torch
from torch import Tensor

from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics.reductions import norm, rows
from gradaudit.tape.graph import Kind, Value
from gradaudit.tape.operators import GATHERS, traits_of
from gradaudit.tape.replay.backward import grad_sources, up_to_observed_grads
from gradaudit.tape.replay.point import Point

# Honest bfloat16 is off by up to 12% on a row; real losses start near 80%.
_SHARE_LOST = 0.3
_TIMES_NOISE = 30.0
# A row far smaller than its neighbours may underflow without harm.
_SMALLEST_ROW = 0.1


def precision_cause(value: Value, residual: Tensor, found: Rederivation) -> Cause | None:
    expected = found.expected(value, Point())
    if not _lost_rows(residual, expected).any():
        return None
    ops = up_to_observed_grads(grad_sources(value))
    computing = [op for op in ops if op.kind is Kind.COMPUTE] or ops
    op = max(computing, key=lambda op: traits_of(op.func).name in GATHERS)
    dtype = str(value.dtype).removeprefix("torch.")
    return Cause(
        "precision-loss",
        op.origin,
        f"{dtype} loses much of the gradient of {{weights}}",
        f"the backward of this is computed in {dtype}",
        ops,
        partial(_error, value, found),
    )


def judge_loss(samples: list[Tensor], applied: Tensor | None) -> Tensor | None:
    """The elements of a parameter in rows that lost a large share of their gradient."""
    error, *jittered = samples
    true = -error if applied is None else applied - error
    noise = torch.stack([_row_norms(sample - error) for sample in jittered]).mean(0)
    lost = _lost_rows(error, true) & (_row_norms(error) > _TIMES_NOISE * noise)
    return (lost[:, None] & (rows(error) != 0)).reshape(error.shape) if lost.any() else None


def could_be_lost(error: Tensor, applied: Tensor | None) -> bool:
    """The part of ``judge_loss`` that needs no noise floor."""
    return bool(_lost_rows(error, -error if applied is None else applied - error).any())


def _lost_rows(error: Tensor, true: Tensor) -> Tensor:
    size = _row_norms(true)
    typical = norm(size) / max(int(size.count_nonzero()), 1) ** 0.5
    return (_row_norms(error) > _SHARE_LOST * size) & size.gt(_SMALLEST_ROW * typical)


def _row_norms(tensor: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows(tensor), dim=1)
    return norms


def _error(value: Value, found: Rederivation, point: Point) -> dict[Value, Tensor]:
    return {value: found.residual(value, point)}
