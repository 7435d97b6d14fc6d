"""Measures the operators whose derivative is not known to hold for every input."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis, gradient_through
from gradaudit.auditing.blame.cause import DETACHED, Cause
from gradaudit.auditing.blame.idioms import SYMMETRIC_ONLY
from gradaudit.auditing.measurement import MeasuredCode, judge
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics import thresholds
from gradaudit.numerics.black_box import BlackBox, Outcome, Probe
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import finite, norm
from gradaudit.tape.graph import Kind, Op, Value, lies_within
from gradaudit.tape.replay.derivatives import NoDerivativeError, vjp
from gradaudit.tape.replay.forward import ReplayError, contents, execute, precisions_for, run
from gradaudit.tape.replay.jitter import points, rounding_of
from gradaudit.tape.replay.point import Gradients, Point

_WRITE_TO_SLOTS = ("scatter", "index_put")


def check_operators(analysis: Analysis) -> Iterator[Cause]:
    found, black_boxes = analysis.rederivation, analysis.black_boxes
    for op in analysis.tape.live:
        cause = None
        try:
            if not lies_within(op, black_boxes) and _needs_measuring(op, found):
                cause = _measure(op, analysis)
        except Exception as error:
            what = gradient_through(op.traits.name, op.origin)
            analysis.unchecked.mark_failure(what, error)
        if cause is not None:
            yield cause


def _needs_measuring(op: Op, found: Rederivation) -> bool:
    if op.kind not in (Kind.COMPUTE, Kind.NOT_REPLAYABLE):
        return False
    traits = op.traits
    scaled_by_frequency = traits.name == "embedding" and op.args[3:4] == (True,)
    doubtful = op in found.failed or not traits.derivative_trusted or scaled_by_frequency
    if not doubtful and traits.name not in _WRITE_TO_SLOTS:
        return False
    carries_gradient = any(value in found.gradients for value in op.outputs)
    return carries_gradient and (doubtful or _writes_collide(op))


def _writes_collide(op: Op) -> bool:
    """Of values written to one slot only one stays, yet all of them get that slot's gradient."""
    if op.traits.out_names:
        return False
    target, *indices, source = op.inputs
    if not source.depends_on_weights:
        return False
    ones = torch.ones(target.shape, device=target.device)
    marks = [ones * 0, *map(contents, indices), ones.new_ones(source.shape)]
    written = run(op, marks, Precision.SINGLE)[0].sum(dtype=torch.int64)
    credited = vjp(op, [ones.to(Precision.SINGLE.dtype(target.dtype))], Point())[-1]
    return credited is not None and bool(credited.real.sum(dtype=torch.int64) != written)


def _measure(op: Op, analysis: Analysis) -> Cause | None:
    found = analysis.rederivation
    traits = op.traits
    varying = list(dict.fromkeys(value for value in op.inputs if value.depends_on_weights))
    code = MeasuredCode(traits.name, op.origin, [op], varying, traits.builtin)
    grad_outputs = [found.gradients.get(value) for value in op.outputs]
    grad_outputs = [None if g is None else finite(Precision.SINGLE.cast(g)) for g in grad_outputs]
    claims: dict[Value, Tensor] = {}
    try:
        claims = _claims(op, grad_outputs, Point())
    except ReplayError as error:
        if op.kind is Kind.NOT_REPLAYABLE or (
            op.passes_grad and not isinstance(error, NoDerivativeError)
        ):
            raise code.unjudged(f"it cannot be run again ({error})") from None

    def function(moved: list[Tensor], precision: Precision) -> list[Tensor]:
        if precision not in precisions_for(op, Precision.DOUBLE):
            raise ReplayError
        given = dict(zip(varying, moved, strict=True))
        return execute(op, [given[v] if v in given else contents(v) for v in op.inputs], precision)

    box = BlackBox(
        analysis.budget.limited(function, code.title),
        [contents(value) for value in varying],
        [contents(value) for value in op.outputs],
        grad_outputs,
        [claims.get(value) for value in varying],
        rounding_of(op),
        kernel=not traits.builtin,
    )
    cause = judge(box, code, analysis)
    if cause is not None and claims and traits.builtin:
        box.claim_error = _sensitivity(op, grad_outputs, claims)
        if box.claim_error > thresholds.USELESS_ERROR_SHARE:
            raise code.unjudged("its input is too ill-conditioned for its dtype")
        cause = judge(box, code, analysis)
    if cause is not None and not any(claim.any() for claim in claims.values()):
        cause.rule, cause.summary = "detached", DETACHED
        cause.label = f"the value of {traits.name} follows its input; no gradient comes back"
    elif cause is not None and _is_right_along_symmetric_directions(box):
        cause.advice = SYMMETRIC_ONLY
    return cause


def _is_right_along_symmetric_directions(box: BlackBox) -> bool:
    """As the derivatives of ``cholesky`` and ``eigh`` are, which read one triangle."""
    matrix = box.inputs[0]
    if matrix.dim() < 2 or matrix.shape[-1] != matrix.shape[-2]:
        return False
    move = draw(matrix, 0, away_from_zero=True) * box.scale(0)
    direction = [move + move.mT, *[None] * (len(box.inputs) - 1)]
    symmetric = Probe(direction)
    return torch.allclose(matrix, matrix.mH) and box.compare(symmetric).outcome is Outcome.AGREES


def _claims(op: Op, grad_outputs: Gradients, point: Point) -> dict[Value, Tensor]:
    claims: dict[Value, Tensor] = {}
    for value, gradient in zip(op.inputs, vjp(op, grad_outputs, point), strict=True):
        if gradient is not None:
            claims[value] = claims.get(value, 0) + gradient
    return claims


def _sensitivity(op: Op, grad_outputs: Gradients, claims: dict[Value, Tensor]) -> float:
    """Near a singular matrix, a right formula still magnifies the rounding of its input."""
    try:
        jittered = [_claims(op, grad_outputs, point) for point in points()[1:]]
    except ReplayError:
        return 0.0
    return max(
        norm(finite(other[value] - claim)) / (norm(finite(claim)) or 1.0)
        for other in jittered
        for value, claim in claims.items()
    )
