"""Gradient that the recorded precision loses and a wider one keeps."""

from collections.abc import Iterator

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics.lost_rows import lost_rows
from gradaudit.tape.flags import select
from gradaudit.tape.graph import Kind, Value
from gradaudit.tape.operators import GATHERS
from gradaudit.tape.replay.backward import grad_sources, up_to_observed_grads
from gradaudit.tape.replay.point import Point


def check_precision_loss(analysis: Analysis) -> Iterator[Cause]:
    found = analysis.rederivation

    def lost(value: Value) -> Tensor:
        return lost_rows(found.residual(value, Point()), found.expected(value, Point()))

    for value in select(analysis.disputes.from_precision, lost):
        yield _cause(value, found)


def _cause(value: Value, found: Rederivation) -> Cause:
    ops = up_to_observed_grads(grad_sources(value))
    computing = [op for op in ops if op.kind is Kind.COMPUTE] or ops
    op = max(computing, key=lambda op: op.traits.name in GATHERS)
    dtype = str(value.dtype).removeprefix("torch.")
    return Cause(
        "precision-loss",
        op.origin,
        f"{dtype} loses much of the gradient of {{weights}}",
        f"the backward of this is computed in {dtype}",
        ops,
        lambda point: {value: found.residual(value, point)},
    )
