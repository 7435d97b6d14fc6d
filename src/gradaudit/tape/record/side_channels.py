"""Tensors that leave a Function's forward other than as its outputs: on ``ctx``, or on a module.

They have no graph, so whatever uses them later sends no gradient back. That is how a second
derivative is lost, and how reentrant checkpoints lose an activation that they share.
"""

from gradaudit.tape.graph import (
    Kind,
    Op,
    Slot,
    Tape,
    Value,
    differentiating_call,
    identity,
    with_parents,
)


def cut_side_channels(tape: Tape) -> None:
    """Put a break between each such value and its later uses, on the line that made it."""
    if not tape.function_calls:
        return
    ops: list[Op] = []
    outside: dict[Value, Value] = {}
    for op in tape.ops:
        for position, value in enumerate(op.inputs):
            if _escapes_its_function(value, op):
                if value not in outside:
                    ops.append(_break_after(value))
                    outside[value] = ops[-1].outputs[0]
                op.inputs[position] = outside[value]
        ops.append(op)
    tape.ops = ops


def _escapes_its_function(value: Value, user: Op) -> bool:
    maker = value.op
    if maker is None or maker.function_call is None or Kind.EXIT in (maker.kind, user.kind):
        return False
    if user.side_channel or value.requires_grad or not value.depends_on_weights:
        return False
    owner = differentiating_call(maker)
    return owner is not None and owner not in with_parents(user.function_call)


def _break_after(value: Value) -> Op:
    assert value.op is not None
    detached = Value.like(value, value.stored)
    detached.op = Op(Kind.DETACH, identity, [value], [detached], value.op.origin, (Slot(0),))
    detached.op.side_channel = detached.depends_on_weights = True
    return detached.op
