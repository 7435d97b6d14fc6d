"""An operator under test that changes its input without autograd's knowledge.

Whatever made that input may have saved it for its own backward.
"""

from collections.abc import Iterator

from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.numerics.tensors import same_bits
from gradaudit.tape.graph import Tape, Value
from gradaudit.torch_api import private


def check_overwritten_inputs(analysis: Analysis) -> Iterator[Cause]:
    for handed in analysis.handed_inputs:
        weight = analysis.tape.weights[handed.name]
        announced = private.version(handed.tensor) != handed.version
        if not announced and not same_bits(weight.recorded, handed.tensor):
            yield _cause(weight, weight.recorded != handed.tensor, analysis.tape)


def _cause(weight: Value, changed: Tensor, tape: Tape) -> Cause:
    clone = weight.consumers[0] if weight.consumers else None
    origin = clone.outputs[0].overwritten if clone else None
    return Cause(
        "wrong-backward",
        origin or next((call.origin for call in tape.function_calls), None),
        "the operator overwrites {weights} of its input without telling autograd",
        "an earlier operation that saved this tensor will read the wrong numbers",
        [],
        lambda point: {weight: changed.to(weight.dtype)},
        evidence="the input changed, and its version counter did not",
        exact=False,
    )
