"""Measures the derivatives of single operators by differences of their values.

An operator whose formula may not hold for every input is measured in each audit, where it stands.
For the others only a device's kernel can be wrong, so each kernel is measured once in a process.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis, gradient_through
from gradaudit.auditing.blame.cause import DETACHED, Cause
from gradaudit.auditing.blame.idioms import SYMMETRIC_ONLY
from gradaudit.auditing.measurement import MeasuredCode, judge
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics import boxes_on_device, thresholds
from gradaudit.numerics.black_box import BlackBox, Outcome, Probe
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.probes import measure
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import finite, norm
from gradaudit.numerics.sampling import Function
from gradaudit.report.failures import raise_if_from_signal_handler
from gradaudit.tape.flags import Inquiries, Inquiry, answered_now
from gradaudit.tape.graph import Kind, Op, Value, lies_within
from gradaudit.tape.operators import TAKE_SAVED_STATISTICS
from gradaudit.tape.replay.derivatives import NoDerivativeError, vjp
from gradaudit.tape.replay.forward import ReplayError, contents, execute, precisions_for, run
from gradaudit.tape.replay.jitter import points, rounding_of
from gradaudit.tape.replay.miniature import kernel_signature, miniature, ordinary_gradient
from gradaudit.tape.replay.point import AsRecorded, Gradients, Point

_WRITE_TO_SLOTS = ("scatter", "index_put")
# The others, such as float8, are only cast to and from.
_WITH_ARITHMETIC = {
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
}

# The signatures of the built-in kernels that were measured, and are right.
_kernels_found_right: set[Hashable] = set()


def check_operators(analysis: Analysis) -> Iterator[Cause]:
    found, black_boxes = analysis.rederivation, analysis.black_boxes
    ops = [
        op
        for op in analysis.tape.live
        if op.kind in (Kind.COMPUTE, Kind.NOT_REPLAYABLE)
        and not lies_within(op, black_boxes)
        and any(value in found.gradients for value in op.outputs)
    ]
    _clear_kernels_on_devices(ops, analysis)
    for op in ops:
        cause = None
        try:
            if _has_doubtful_formula(op, found):
                cause = _measure(op, analysis, Point())
            elif _has_ordinary_kernel(op):
                cause = _measure_kernel_once(op, analysis)
        except Exception as error:
            what = gradient_through(op.traits.name, op.origin)
            analysis.unchecked.mark_failure(what, error)
        if cause is not None:
            yield cause


def _has_doubtful_formula(op: Op, found: Rederivation) -> bool:
    traits = op.traits
    scaled_by_frequency = traits.name == "embedding" and op.args[3:4] == (True,)
    if op in found.failed or not traits.derivative_trusted or scaled_by_frequency:
        return True
    return traits.name in _WRITE_TO_SLOTS and _writes_collide(op)


def _has_ordinary_kernel(op: Op) -> bool:
    """Return whether autograd runs a built-in backward for it that differences can check."""
    if not op.traits.builtin or not op.outputs[0].in_autograd_graph:
        return False
    if op.traits.name in TAKE_SAVED_STATISTICS:  # its derivative is, by design, not its own slope
        return False
    return all(
        value.is_strided and (value.dtype in _WITH_ARITHMETIC or not value.continuous)
        for value in (*op.inputs, op.outputs[0])
    )


def _measure_kernel_once(op: Op, analysis: Analysis) -> Cause | None:
    """Measure a small copy of the operation. If that does not clear it, measure it as recorded."""
    signature = kernel_signature(op)
    if signature in _kernels_found_right:
        return None
    if not _is_right_in_miniature(op, analysis):
        marks = analysis.unchecked.marks
        cause = _measure(op, analysis, AsRecorded())
        has_gradient = any(g is not None and g.any() for g in _grad_outputs(op, analysis))
        if cause is not None or analysis.unchecked.marks > marks or not has_gradient:
            return cause
    _kernels_found_right.add(signature)
    return None


def _clear_kernels_on_devices(ops: list[Op], analysis: Analysis) -> None:
    """Measure the small copies of all new kernels together, since each alone waits some 60 times.

    A kernel that is not cleared here, for whatever reason, is measured alone afterwards.
    """
    boxes: dict[BlackBox, Hashable] = {}

    def prepare(op: Op, signature: Hashable) -> Inquiry[None]:
        with _left_for_later():
            box = yield from _miniature_box(op, analysis)
            if box is not None and boxes_on_device.is_small(box):
                boxes[box] = signature

    new: dict[Hashable, Op] = {}
    for op in ops:
        is_candidate = op.outputs[0].device.type != "cpu" and op.traits.derivative_trusted
        if is_candidate and op not in analysis.rederivation.failed and _has_ordinary_kernel(op):
            new.setdefault(kernel_signature(op), op)
    with _left_for_later():
        inquiries = Inquiries(analysis.tape.store.budget.most_elements_in_doubt())
        for signature, op in new.items():
            if signature not in _kernels_found_right:
                inquiries.start(prepare(op, signature))
        inquiries.finish()
        _kernels_found_right.update(boxes[box] for box in boxes_on_device.agreeing(list(boxes)))


@contextmanager
def _left_for_later() -> Iterator[None]:
    """The measurement of a kernel alone meets the same failure, and reports it."""
    try:
        yield
    except Exception as error:
        raise_if_from_signal_handler(error)


def _is_right_in_miniature(op: Op, analysis: Analysis) -> bool:
    box = answered_now(_miniature_box(op, analysis))
    if box is None:
        return False
    return measure(box, list(range(len(box.inputs)))).measurement.outcome is Outcome.AGREES


def _miniature_box(op: Op, analysis: Analysis) -> Inquiry[BlackBox | None]:
    copy = yield from miniature(op)
    if copy is None:
        return None
    grad_outputs = [
        ordinary_gradient(value, recorded) if recorded in analysis.rederivation.gradients else None
        for value, recorded in zip(copy.outputs, op.outputs, strict=True)
    ]
    try:
        claims = _claims(copy, grad_outputs, AsRecorded())
    except ReplayError:
        return None
    return _black_box(copy, _as_function(copy), grad_outputs, claims)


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


def _measure(op: Op, analysis: Analysis, point: Point) -> Cause | None:
    """Hold the gradient that autograd gives at this point against differences."""
    traits = op.traits
    code = MeasuredCode(traits.name, op.origin, [op], _varying(op), traits.builtin)
    grad_outputs = _grad_outputs(op, analysis)
    claims: dict[Value, Tensor] = {}
    try:
        claims = _claims(op, grad_outputs, point)
    except ReplayError as error:
        if op.kind is Kind.NOT_REPLAYABLE or (
            op.passes_grad and not isinstance(error, NoDerivativeError)
        ):
            raise code.unjudged(f"it cannot be run again ({error})") from None
    function = analysis.budget.limited(_as_function(op), code.title)
    box = _black_box(op, function, grad_outputs, claims)
    cause = judge(box, code, analysis)
    # An ill-conditioned input may explain the gap, but not for a kernel that failed in miniature.
    if cause is not None and claims and traits.builtin and not isinstance(point, AsRecorded):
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


def _varying(op: Op) -> list[Value]:
    return list(dict.fromkeys(value for value in op.inputs if value.depends_on_weights))


def _grad_outputs(op: Op, analysis: Analysis) -> Gradients:
    gradients = map(analysis.rederivation.gradients.get, op.outputs)
    return [None if g is None else finite(Precision.SINGLE.cast(g)) for g in gradients]


def _as_function(op: Op) -> Function:
    """Return the operation as a function of its inputs that depend on weights."""

    def function(moved: list[Tensor], precision: Precision) -> list[Tensor]:
        if precision not in precisions_for(op, Precision.DOUBLE):
            raise ReplayError
        given = dict(zip(_varying(op), moved, strict=True))
        return execute(op, [given[v] if v in given else contents(v) for v in op.inputs], precision)

    return function


def _black_box(
    op: Op, function: Function, grad_outputs: Gradients, claims: dict[Value, Tensor]
) -> BlackBox:
    return BlackBox(
        function,
        [contents(value) for value in _varying(op)],
        [contents(value) for value in op.outputs],
        grad_outputs,
        [claims.get(value) for value in _varying(op)],
        rounding_of(op),
        kernel=not op.traits.builtin,
    )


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
