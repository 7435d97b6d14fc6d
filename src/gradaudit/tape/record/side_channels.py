"""Tensors that leave a Function's forward other than as its outputs: on ``ctx``, or on a module.

They have no graph, so whatever uses them later sends no gradient back. That is how a second
derivative is lost, and how reentrant checkpoints lose an activation that they share.
"""

from dataclasses import replace

from gradaudit.tape.graph import (
    FunctionCall,
    Kind,
    Op,
    Slot,
    Tape,
    Value,
    ancestors,
    differentiating_call,
    identity,
    with_parents,
)


def cut_side_channels(tape: Tape) -> None:
    """Put a break between each such value and its later uses, on the line that made it."""
    if not tape.function_calls:
        return
    ops: list[Op] = []
    outside: dict[tuple[Value, FunctionCall | None], Value] = {}
    for op in tape.ops:
        for position, value in enumerate(op.inputs):
            if _escapes_its_function(value, op):
                key = value, _checkpoint_around(value, op)
                if key not in outside:
                    ops.append(_break_after(*key))
                    outside[key] = ops[-1].outputs[0]
                op.inputs[position] = outside[key]
        ops.append(op)
    tape.ops = ops
    if outside:
        _blame_checkpoints_at_their_channels(tape)


def _escapes_its_function(value: Value, user: Op) -> bool:
    maker = value.op
    if maker is None or maker.function_call is None or Kind.EXIT in (maker.kind, user.kind):
        return False
    if user.side_channel or value.requires_grad or not value.depends_on_weights:
        return False
    owner, around_user = differentiating_call(maker), set(with_parents(user.function_call))
    if owner not in around_user:
        return owner is not None
    # A Function inside a reentrant checkpoint gets its node only when backward runs it again.
    left = (call for call in with_parents(maker.function_call) if call not in around_user)
    return owner.recomputes and not all(_is_returned(value, call) for call in left)


def _is_returned(value: Value, call: FunctionCall) -> bool:
    """Whether a call that has no node returns this value, or a view of it."""
    pending = set(call.outputs)
    while pending and value not in pending:
        makers = [each.op for each in pending if each.op and each.op.kind is Kind.VIEW]
        pending = {source for op in makers for source in op.inputs}
    return bool(pending)


def _checkpoint_around(value: Value, user: Op) -> FunctionCall | None:
    """Return the checkpoint that holds both the value and its user, if there is one."""
    owner = None if value.op is None else differentiating_call(value.op)
    return owner if owner in set(with_parents(user.function_call)) else None


def _break_after(value: Value, within: FunctionCall | None) -> Op:
    assert value.op is not None
    origin, call = value.op.origin, value.op.function_call
    if call is not None and not call.has_node and value in call.outputs:
        # An inner Function has returned it properly. The line that applied that one keeps it.
        origin = origin.outside("torch.autograd.function") or origin
    detached = Value.like(value, value.stored)
    detached.op = Op(Kind.DETACH, identity, [value], [detached], origin, (Slot(0),))
    detached.op.side_channel = detached.depends_on_weights = True
    detached.op.function_call = within
    return detached.op


def _blame_checkpoints_at_their_channels(tape: Tape) -> None:
    """Give a checkpoint that fills or reads a side channel the line of that tensor.

    Backward runs it again, when the channel may be full already or hold another block's tensor.
    If that gives another gradient, the channel is the cause, unless the block draws random numbers.
    """
    live = ancestors(tape.ops, tape.seeds)
    settled = {differentiating_call(op) for op in live if op.traits.seeded}
    for user in (op for op in live if any(value.continuous for value in op.outputs)):
        for cut in (value.op for value in user.inputs if value.op and value.op.side_channel):
            for op in filter(None, (cut.inputs[0].op, user)):
                call = differentiating_call(op)
                if call is not None and call.recomputes and call not in settled:
                    call.origin = replace(cut.origin, mark=call.origin.mark)
                    settled.add(call)
