"""An operator under test that destroys a tensor which others may still need.

Whatever made an input may have saved it for its own backward, and autograd hands one gradient to
several branches. In a whole loss such a write is judged by its effect instead.
"""

from collections.abc import Iterator

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.operator_trial import GRAD_OUTPUT, HandedInput, Trial, WeightedSum
from gradaudit.numerics.affected_weights import AffectedWeights, whole_tensors
from gradaudit.numerics.tensors import same_bits
from gradaudit.tape.graph import FunctionCall, Tape, ancestors
from gradaudit.torch_api import private

_BY_DESIGN = "listed in overwrites"


def check_overwrites(analysis: Analysis) -> Iterator[Cause]:
    trial, tape = analysis.trial, analysis.tape
    if trial is None:
        return
    for handed in trial.handed_inputs:
        announced = private.version(handed.tensor) != handed.version
        if not announced and not same_bits(handed.original, handed.tensor):
            yield _overwritten_input(handed, trial, tape)
    for call in tape.function_calls:
        if call.overwrites_grad_output and _shares_the_callers_gradient(call, tape):
            yield _overwritten_gradient(call, trial, tape)


def _overwritten_input(handed: HandedInput, trial: Trial, tape: Tape) -> Cause:
    weight = tape.weights.get(handed.name)
    copies = (value for op in weight.consumers for value in op.outputs) if weight else ()
    origins = [value.overwritten for value in copies] + [c.origin for c in tape.function_calls]
    cause = Cause(
        "wrong-backward",
        next(filter(None, origins), None),
        "the operator overwrites {weights} without telling autograd",
        "an earlier operation that saved this tensor will read the wrong numbers",
        evidence="the input changed, and its version counter did not",
        advice="call ctx.mark_dirty, or list the input's position in assert_op's overwrites",
        reason=_BY_DESIGN if handed.position in trial.overwrites else None,
    )
    cause.affected = AffectedWeights()
    cause.affected.add(handed.name, handed.original != handed.tensor)
    return cause


def _shares_the_callers_gradient(call: FunctionCall, tape: Tape) -> bool:
    """A buffer that is made and used up inside the operator is its own to overwrite."""
    last = [other for other in tape.function_calls if other.name == WeightedSum.__name__]
    return any(value.grad_overwritten_by is call for other in last for value in other.inputs)


def _overwritten_gradient(call: FunctionCall, trial: Trial, tape: Tape) -> Cause:
    reached: dict[str, Tensor] = {
        value.name: value.recorded
        for op in ancestors(tape.live, call.inputs)
        for value in op.outputs
        if value.name is not None
    }
    return Cause(
        "wrong-backward",
        call.origin,
        "the backward for {weights} overwrites the gradient that it is given",
        "another branch that shares this gradient, such as a residual, will read the wrong numbers",
        evidence="grad_output changed during the backward",
        advice=f'write to a new tensor, or list "{GRAD_OUTPUT}" in assert_op\'s overwrites',
        reason=_BY_DESIGN if GRAD_OUTPUT in trial.overwrites else None,
        affected=whole_tensors(reached),
    )
