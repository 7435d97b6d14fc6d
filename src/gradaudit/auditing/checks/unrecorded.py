"""Parts of the graph that the recording did not see."""

from collections import defaultdict
from collections.abc import Iterator

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.tape.graph import FunctionCall, Tape, Value
from gradaudit.torch_api.data_parallel import REPLICATE, SCATTER_GATHER, UNSEEN_REPLICAS

_MOST_NAMED = 3


def check_unrecorded(analysis: Analysis) -> Iterator[Cause]:
    tape = analysis.tape
    names = sorted(tape.unrecorded)
    if _gathers_unseen_outputs(tape) and _gives_weights_to_replicas(tape):
        analysis.unchecked.mark(UNSEEN_REPLICAS)
    elif names:
        analysis.unchecked.mark(
            f"the gradient of {', '.join(names[:_MOST_NAMED])}: part of its graph was built before "
            "the recording began, in another thread or from earlier weights"
        )
    return iter(())


def _gathers_unseen_outputs(tape: Tape) -> bool:
    """Whether the loss uses outputs of several replicas that no recorded operation has made."""
    unseen: defaultdict[FunctionCall, set[Value]] = defaultdict(set)
    for op in tape.live:
        if op.function_call is not None:
            unseen[op.function_call].update(value for value in op.inputs if value.op is None)
    return any(
        len(values) > 1 and call.origin.outside(SCATTER_GATHER) is not None
        for call, values in unseen.items()
    )


def _gives_weights_to_replicas(tape: Tape) -> bool:
    """Whether they got weights or values that depend on weights, as a frozen teacher does not."""
    return any(
        op.origin.outside(module) is not None
        for op in tape.ops
        if any(value.depends_on_weights for value in op.inputs)
        for module in (REPLICATE, SCATTER_GATHER)
    )
