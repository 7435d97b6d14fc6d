"""Picks the line that can have changed a gradient between two points where it was observed."""

from gradaudit.auditing.blame.cause import Cause
from gradaudit.numerics.noise import Difference
from gradaudit.tape.graph import Kind, Op, Value, differentiating_call
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin


def describe(cause: Cause, difference: Difference, expected: float) -> None:
    cause.size, cause.noise = difference.size, difference.noise
    cause.evidence = (
        f"the derivative here has norm {expected:.1e}; the backward is off by "
        f"{difference.size:.1e} (noise {difference.noise:.0e})"
    )


def suspect_among(value: Value, ops: list[Op]) -> tuple[str, Origin | None, str]:
    """The rule, line and label for whatever can change a gradient between observed points."""
    unobserved = [v for op in ops for v in op.outputs if not v.grad_observed]
    for hooked in (value, *unobserved):
        if hooked.hook is not None:
            return "wrong-backward", hooked.hook, "this hook changes the gradient"
    for shared in (value, *(output for op in ops for output in op.outputs)):
        if (culprit := shared.grad_overwritten_by) is not None:
            label = (
                f"the backward of {culprit.name} overwrites the gradient that it is given, "
                "which another branch shares"
            )
            return "wrong-backward", culprit.origin, label
    for op in ops:
        call = differentiating_call(op)
        if call is not None and call.recomputes:
            inner = [
                o.function_call
                for o in call.ops
                if o.function_call is not None and o.function_call is not call
            ]
            if inner and not any(traits_of(o.func).seeded for o in call.ops):
                return "wrong-backward", inner[0].origin, f"{inner[0].name} runs in a checkpoint"
            return "wrong-backward", call.origin, "backward recomputes something else here"
        if call is not None and op.kind is not Kind.ENTER:
            return "detached", call.origin, f"{call.name} uses a tensor that is not its input"
    for op in ops:
        if op.kind is not Kind.COMPUTE or not op.outputs[0].in_autograd_graph:
            continue
        for saved in (*op.outputs, *op.inputs):
            if saved.overwritten is not None:
                label = f"this overwrites a tensor that {op.traits.name} saved for backward"
                return "wrong-backward", saved.overwritten, label
    for op in ops:
        if (caller := op.origin.outside("torch.utils.checkpoint")) is not None:
            return "wrong-backward", caller, "backward recomputes something else here"
    computing = [op for op in ops if op.kind is Kind.COMPUTE] or ops
    if not computing:
        return "wrong-backward", None, "gradient arrives from outside the loss"
    op = min(computing, key=lambda op: op.traits.derivative_trusted)
    return "wrong-backward", op.origin, "the gradient changes here; the culprit is not known"
