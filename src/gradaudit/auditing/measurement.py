"""Judges a Function or an operator by measuring it, where the tape cannot vouch for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradaudit.auditing.analysis import Analysis, gradient_through
from gradaudit.auditing.blame.cause import NOT_THE_DERIVATIVE, Cause
from gradaudit.auditing.blame.idioms import idiom_of_draw
from gradaudit.auditing.progress import show_progress
from gradaudit.auditing.saturation import has_only_a_tails_error
from gradaudit.numerics import thresholds
from gradaudit.numerics.black_box import BlackBox, Outcome, Probe
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.probes import Result, measure
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import finite, norm
from gradaudit.numerics.sampling import Direction
from gradaudit.numerics.tensors import dense, like_layout
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Op, Value, ancestors
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.forward import ReplayError, first_order_changes
from gradaudit.tape.replay.jitter import rounding_of
from gradaudit.tape.replay.point import Gradients, Point

_TANGENT_STEP = 1e-7  # for a float64 replay: near the square root of its epsilon


@dataclass
class MeasuredCode:
    """What a black box stands for on the tape."""

    name: str
    origin: Origin
    ops: list[Op]
    inputs: Sequence[Value]
    builtin: bool = False

    @property
    def title(self) -> str:
        return gradient_through(self.name, self.origin)

    def unjudged(self, why: str) -> UncheckedError:
        return UncheckedError(f"{self.title}: {why}")


def judge(box: BlackBox, code: MeasuredCode, analysis: Analysis) -> Cause | None:
    """Measure a black box along a few directions, and name the inputs whose gradient is off."""
    show_progress(f"measuring {code.name}")
    indices = list(range(len(code.inputs)))
    if code.builtin and measure(box, indices).measurement.outcome is Outcome.AGREES:
        return None
    wrong: dict[int, Result] = {}
    for index in indices:
        with analysis.unchecked.guard(code.title):
            result = measure(box, [index])
            outcome = result.measurement.outcome
            if outcome is Outcome.AGREES or has_only_a_tails_error(
                box, index, code.inputs[index], code.builtin, analysis.tape
            ):
                continue
            if outcome is Outcome.UNRESOLVED:
                raise code.unjudged("differences of its value are too coarse to check it")
            wrong[index] = result
    if not wrong:
        return None
    marks = {code.inputs[n]: _mark(box, n, result.elements) for n, result in wrong.items()}
    only = None
    if all(result.elements is None for result in wrong.values()):  # else they would drown
        only = _confirmed_parameters(box, code, marks, analysis)
    if only is not None and not only:
        return None
    first = next(iter(wrong.values())).measurement
    return Cause(
        "wrong-backward",
        code.origin,
        NOT_THE_DERIVATIVE,
        f"the backward of {code.name} disagrees with its own value",
        code.ops,
        lambda point: marks,
        size=abs(first.predicted - first.measured),
        noise=first.noise,
        relative_error=first.relative_error,
        evidence=(
            f"the gradient predicts a change of {first.predicted:.5g}; "
            f"measured {first.measured:.5g} (noise {first.noise:.0e})"
        ),
        advice=idiom_of_draw(code.ops),
        exact=False,
        only=only,
    )


def _mark(box: BlackBox, index: int, elements: Tensor | None) -> Tensor:
    """A stand-in for the error, which a few directions cannot give element by element."""
    claimed, pattern = box.claimed[index], draw(box.inputs[index], index, away_from_zero=True)
    if elements is not None:
        pattern = pattern * elements
    if elements is not None or claimed is None or not claimed.any():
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
            if direction and box.compare(Probe(direction, seed == 0)).outcome is not Outcome.AGREES:
                return True
        return False

    try:
        if len(gradients) <= thresholds.MOST_PARAMETERS_TRIED_ALONE:
            return {name for name in gradients if differs([name])}
        return None if differs(list(gradients)) else set()
    except (ReplayError, UncheckedError):  # the fault stands; only its weights are less precise
        return None


def _tangent(
    ops: list[Op], moves: dict[Value, Tensor], inputs: Sequence[Value], box: BlackBox
) -> Direction | None:
    small_moves = {
        weight: like_layout(_TANGENT_STEP * Precision.DOUBLE.cast(move), weight.recorded)
        for weight, move in moves.items()
    }
    changes = list(map(dense, first_order_changes(ops, small_moves, inputs)))
    size = max(norm(change) / (norm(box.scale(n)) or 1.0) for n, change in enumerate(changes))
    parts: Gradients = (
        [change / size for change in changes] if size > thresholds.FLOAT64_NOISE else []
    )
    return parts or None
