"""The measuring witness, for operators whose backward the tape cannot vouch for."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradaudit.auditing.blame.cause import DETACHED, NOT_THE_DERIVATIVE, Cause
from gradaudit.auditing.rederive import Rederivation
from gradaudit.numerics.black_box import BlackBox, Direction, Measurement, Outcome
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import finite, norm
from gradaudit.tape.graph import Kind, Op, Tape, Value, ancestors, in_black_box
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.derivatives import NoDerivativeError, vjp
from gradaudit.tape.replay.forward import (
    ReplayError,
    contents,
    execute,
    precisions_for,
    replayed_values,
)
from gradaudit.tape.replay.jitter import points, rounding_of
from gradaudit.tape.replay.point import Gradients, Point

_MOST_PARAMETERS_TRIED_ALONE = 16
_TANGENT_STEP = 1e-7
_WORST_CONDITIONING = 0.25


class UnmeasurableError(Exception):
    """No measurement could decide; the message says what was left unjudged."""


@dataclass
class MeasuredCode:
    """What a black box stands for on the tape."""

    name: str
    origin: Origin
    ops: list[Op]
    inputs: Sequence[Value]
    builtin: bool = False

    def unjudged(self, why: str) -> UnmeasurableError:
        line = self.origin.line()
        where = f" at {line[0]}:{line[1]}" if line else ""
        return UnmeasurableError(f"the gradient through {self.name}{where}: {why}")


def needs_measuring(op: Op, found: Rederivation) -> bool:
    if op.kind not in (Kind.COMPUTE, Kind.NOT_REPLAYABLE):
        return False
    if in_black_box(op):
        return False
    traits = traits_of(op.func)
    scaled_by_frequency = traits.name == "embedding" and op.args[3:4] == (True,)
    doubtful = op in found.failed or not traits.derivative_trusted or scaled_by_frequency
    return doubtful and any(value in found.gradients for value in op.outputs)


def measure_operator(op: Op, found: Rederivation) -> Cause | None:
    traits = traits_of(op.func)
    varying = list(dict.fromkeys(value for value in op.inputs if value.depends_on_weights))
    subject = MeasuredCode(traits.name, op.origin, [op], varying, traits.builtin)
    grad_outputs = [found.gradients.get(value) for value in op.outputs]
    grad_outputs = [None if g is None else finite(Precision.SINGLE.cast(g)) for g in grad_outputs]
    claims: dict[Value, Tensor] = {}
    try:
        claims = _claims(op, grad_outputs, Point())
    except ReplayError as error:
        if op.kind is Kind.NOT_REPLAYABLE or (
            op.passes_grad and not isinstance(error, NoDerivativeError)
        ):
            raise subject.unjudged(f"it cannot be run again ({error})") from None

    def function(moved: list[Tensor], precision: Precision) -> list[Tensor]:
        if precision not in precisions_for(op, Precision.DOUBLE):
            raise ReplayError
        given = dict(zip(varying, moved, strict=True))
        return execute(op, [given[v] if v in given else contents(v) for v in op.inputs], precision)

    box = BlackBox(
        function,
        [contents(value) for value in varying],
        [contents(value) for value in op.outputs],
        grad_outputs,
        [claims.get(value) for value in varying],
        rounding_of(op),
        second_opinion=not traits.builtin,
    )
    cause = judge(box, subject, found.tape)
    if cause is not None and claims and traits.builtin:
        box.claim_error = _sensitivity(op, grad_outputs, claims)
        if box.claim_error > _WORST_CONDITIONING:
            raise subject.unjudged("its input is too ill-conditioned for its dtype")
        cause = judge(box, subject, found.tape)
    if cause is not None and not any(claim.any() for claim in claims.values()):
        cause.rule, cause.summary = "detached", DETACHED
        cause.label = f"the value of {traits.name} follows its input; no gradient comes back"
    return cause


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


def judge(box: BlackBox, subject: MeasuredCode, tape: Tape) -> Cause | None:
    """Measure a black box along a few directions, and name the inputs whose gradient is off."""
    indices = range(len(subject.inputs))
    if subject.builtin and _measure(box, list(indices)).outcome is Outcome.AGREES:
        return None
    results = {index: _measure(box, [index]) for index in indices}
    wrong = [index for index, result in results.items() if result.outcome is Outcome.DIFFERS]
    if not wrong:
        if any(result.outcome is Outcome.UNRESOLVED for result in results.values()):
            raise subject.unjudged("differences of its value are too coarse to check it")
        return None
    marks = {subject.inputs[index]: _mark(box, index) for index in wrong}
    only = _confirmed_parameters(box, subject, marks, tape)
    if only is not None and not only:
        return None
    worst = results[wrong[0]]
    return Cause(
        "wrong-backward",
        subject.origin,
        NOT_THE_DERIVATIVE,
        f"the backward of {subject.name} disagrees with its own value",
        subject.ops,
        lambda point: marks,
        size=abs(worst.predicted - worst.measured),
        noise=worst.noise,
        evidence=(
            f"the gradient predicts a change of {worst.predicted:.4g}; "
            f"measured {worst.measured:.4g} (noise {worst.noise:.0e})"
        ),
        exact=False,
        only=only,
    )


def _measure(box: BlackBox, indices: list[int]) -> Measurement:
    count = len(box.inputs)
    aligned = [box.aligned(n) if n in indices else None for n in range(count)]
    results = []
    if any(part is not None and part.any() for part in aligned):
        results.append(box.compare(aligned, coherent=True))
    for seed in range(1 if len(indices) > 1 else 2):
        results.append(
            box.compare([box.random(n, seed) if n in indices else None for n in range(count)])
        )
    order = [Outcome.DIFFERS, Outcome.AGREES, Outcome.UNRESOLVED]
    result = min(results, key=lambda result: order.index(result.outcome))
    if result.outcome is Outcome.UNRESOLVED and not box.confined:
        box.confined = True  # a probability of exactly 1 cannot move both ways
        return _measure(box, indices)
    return result


def _mark(box: BlackBox, index: int) -> Tensor:
    """A stand-in for the error, which a few directions cannot give element by element."""
    claimed, pattern = box.claimed[index], draw(box.inputs[index], index, away_from_zero=True)
    if claimed is None or not claimed.any():
        return pattern.to(Precision.SINGLE.dtype(box.inputs[index].dtype))
    return finite(Precision.SINGLE.cast(claimed)) * (1 + pattern / 2)


def _confirmed_parameters(
    box: BlackBox, subject: MeasuredCode, marks: dict[Value, Tensor], tape: Tape
) -> set[str] | None:
    """The parameters along which the error shows; None where that cannot be narrowed down.

    A formula may hold only for the inputs that can occur, such as symmetric matrices or
    log-probabilities. So measure along the changes that the weights themselves can make.
    """
    before = ancestors(tape.live, subject.inputs)
    if any(op.function_call is not None and op.function_call.opaque for op in before):
        return None
    if subject.builtin:  # rounding before it bends the constraint that its formula relies on
        box.rounding = max([box.rounding, *map(rounding_of, before)])
    gradients = {
        name: g for name, g in BackwardPass(Point(), marks).weights(before) if g is not None
    }

    def differs(names: Sequence[str]) -> bool:
        for seed in range(3):
            moves = {
                tape.weights[name]: gradients[name].sgn()
                if seed == 0
                else draw(gradients[name], seed * 7919 + n, away_from_zero=True)
                for n, name in enumerate(names)
            }
            direction = _tangent(before, moves, subject.inputs, box)
            if direction and box.compare(direction, seed == 0).outcome is not Outcome.AGREES:
                return True
        return False

    try:
        if len(gradients) <= _MOST_PARAMETERS_TRIED_ALONE:
            return {name for name in gradients if differs([name])}
        return None if differs(list(gradients)) else set()
    except ReplayError:
        return None


def _tangent(
    ops: list[Op], moves: dict[Value, Tensor], inputs: Sequence[Value], box: BlackBox
) -> Direction | None:
    weights = {op.outputs[0]: op.outputs[0].recorded for op in ops if op.kind is Kind.WEIGHT}
    start = {value: Precision.DOUBLE.cast(tensor) for value, tensor in weights.items()}
    ends = []
    for step in (_TANGENT_STEP, -_TANGENT_STEP):
        moved = start | {v: start[v] + step * Precision.DOUBLE.cast(d) for v, d in moves.items()}
        ends.append(replayed_values(ops, moved, inputs, Precision.DOUBLE))
    changes = [finite(a - b) for a, b in zip(*ends, strict=True)]
    size = max(norm(change) / (norm(box.scale(n)) or 1.0) for n, change in enumerate(changes))
    parts: Gradients = [change / size for change in changes] if size > 1e-13 else []
    return parts or None
