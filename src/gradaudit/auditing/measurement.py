"""Judges a Function or an operator by measuring it, where the tape cannot vouch for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradaudit.auditing.analysis import Analysis, gradient_through
from gradaudit.auditing.blame.cause import NOT_THE_DERIVATIVE, Cause
from gradaudit.numerics import thresholds
from gradaudit.numerics.black_box import BlackBox, Direction, Measurement, Outcome
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import finite, norm
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Kind, Op, Value, ancestors
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.forward import (
    ReplayError,
    replayed_values,
)
from gradaudit.tape.replay.jitter import rounding_of
from gradaudit.tape.replay.point import Gradients, Point


@dataclass
class MeasuredCode:
    """What a black box stands for on the tape."""

    name: str
    origin: Origin
    ops: list[Op]
    inputs: Sequence[Value]
    builtin: bool = False

    def unjudged(self, why: str) -> UncheckedError:
        return UncheckedError(f"{gradient_through(self.name, self.origin)}: {why}")


def judge(box: BlackBox, code: MeasuredCode, analysis: Analysis) -> Cause | None:
    """Measure a black box along a few directions, and name the inputs whose gradient is off."""
    indices = range(len(code.inputs))
    if code.builtin and _measure(box, list(indices)).outcome is Outcome.AGREES:
        return None
    results = {index: _measure(box, [index]) for index in indices}
    wrong = [index for index, result in results.items() if result.outcome is Outcome.DIFFERS]
    if not wrong:
        if any(result.outcome is Outcome.UNRESOLVED for result in results.values()):
            raise code.unjudged("differences of its value are too coarse to check it")
        return None
    marks = {code.inputs[index]: _mark(box, index) for index in wrong}
    only = _confirmed_parameters(box, code, marks, analysis)
    if only is not None and not only:
        return None
    worst = results[wrong[0]]
    return Cause(
        "wrong-backward",
        code.origin,
        NOT_THE_DERIVATIVE,
        f"the backward of {code.name} disagrees with its own value",
        code.ops,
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
    box: BlackBox, code: MeasuredCode, marks: dict[Value, Tensor], analysis: Analysis
) -> set[str] | None:
    """The parameters along which the error shows; None where that cannot be narrowed down.

    A formula may hold only for the inputs that can occur, such as symmetric matrices or
    log-probabilities. So measure along the changes that the weights themselves can make.
    """
    tape = analysis.tape
    before = ancestors(tape.live, code.inputs)
    if any(op.function_call in analysis.black_boxes for op in before):
        return None
    if code.builtin:  # rounding before it bends the constraint that its formula relies on
        box.rounding = max([box.rounding, *map(rounding_of, before)])
    gradients = {
        name: g
        for name, g in analysis.backward_pass(Point(), marks).weights(before)
        if g is not None
    }

    def differs(names: Sequence[str]) -> bool:
        for seed in range(thresholds.DIRECTIONS_TRIED):
            moves = {
                tape.weights[name]: gradients[name].sgn()
                if seed == 0
                else draw(gradients[name], seed_of(seed, n), away_from_zero=True)
                for n, name in enumerate(names)
            }
            direction = _tangent(before, moves, code.inputs, box)
            if direction and box.compare(direction, seed == 0).outcome is not Outcome.AGREES:
                return True
        return False

    try:
        if len(gradients) <= thresholds.MOST_PARAMETERS_TRIED_ALONE:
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
    for step in (thresholds.TANGENT_STEP, -thresholds.TANGENT_STEP):
        moved = start | {v: start[v] + step * Precision.DOUBLE.cast(d) for v, d in moves.items()}
        ends.append(replayed_values(ops, moved, inputs, Precision.DOUBLE))
    changes = [finite(a - b) for a, b in zip(*ends, strict=True)]
    size = max(norm(change) / (norm(box.scale(n)) or 1.0) for n, change in enumerate(changes))
    parts: Gradients = (
        [change / size for change in changes] if size > thresholds.FLOAT64_NOISE else []
    )
    return parts or None
