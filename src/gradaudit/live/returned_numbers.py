"""Numbers that leave torch and come back into the loss.

Only calling the loss again could judge these, but their return shows on the tape.
"""

import math
from collections.abc import Iterator

from gradaudit.auditing.analysis import Analysis
from gradaudit.live.rollouts import rejoins_as_a_number, start_of_graph
from gradaudit.numerics import thresholds
from gradaudit.tape.graph import Escape, Op, lies_within
from gradaudit.tape.replay.forward import contents

_TYPED_NUMBER_ERROR = 2e-7  # a constant typed with four digits is this close to them in float32


def returned_numbers(analysis: Analysis) -> Iterator[str]:
    """Give an unchecked item for each line at which such a number leaves."""
    tape = analysis.tape
    # To this loss, what only another optimizer's weights decide is a constant.
    escapes = [escape for escape in tape.escapes if escape.value.depends_on_weights]
    if not escapes:
        return
    sources = {
        number: escape
        for escape in escapes
        for number in contents(escape.value).flatten()[: thresholds.NUMBERS_COMPARED].tolist()
    }
    start = tape.ops[start_of_graph(tape)].serial
    uses: dict[tuple[Escape, float], list[Op]] = {}
    for op in tape.live:
        if lies_within(op, analysis.black_boxes) or op.serial < escapes[0].serial:
            continue
        for number in ragged_constants(op):
            source = sources.get(number)
            if source is None and _adds_to_a_scalar(op):
                source = [escape for escape in escapes if escape.serial <= op.serial][-1]
            if source is None or source.serial > op.serial:
                continue
            if source.serial > start or not _is_data(op):
                uses.setdefault((source, number), []).append(op)
    for (source, _), ops in uses.items():
        if not _cancel(ops, analysis) and (where := source.origin.at_line()):
            yield (
                f"a number that leaves torch{where} and seems to come back "
                "into the loss as a constant; audit() can judge it"
            )


def _is_data(op: Op) -> bool:
    """Return whether it comes back as a batch, as a rollout that was stored outside torch does."""
    return op.traits.name == "lift_fresh" and not rejoins_as_a_number(op.outputs)


def _adds_to_a_scalar(op: Op) -> bool:
    return op.traits.name in ("add", "sub", "rsub") and not op.outputs[0].shape


def _cancel(ops: list[Op], analysis: Analysis) -> bool:
    """Return whether the number is taken away as often as it is added."""
    slopes = []
    for op in ops:
        gradient = analysis.rederivation.gradients.get(op.outputs[0])
        if gradient is None or not _adds_to_a_scalar(op) or op.kwargs:
            return False
        slopes.append(float(gradient) * (-1 if op.traits.name == "sub" else 1))
    return sum(slopes) == 0


def ragged_constants(op: Op) -> list[float]:
    """Give an operation's constants, less those that look typed by hand."""
    numbers = [argument for argument in op.args if isinstance(argument, float)]
    if op.traits.name == "lift_fresh" and op.inputs[0].dtype.is_floating_point:
        numbers += contents(op.inputs[0]).flatten()[: thresholds.NUMBERS_COMPARED].tolist()
    return [
        n
        for n in numbers
        if math.isfinite(n) and abs(n - float(f"{n:.4g}")) > _TYPED_NUMBER_ERROR * abs(n)
    ]
