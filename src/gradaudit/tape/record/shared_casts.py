"""Autocast casts a weight once and reuses the result, even across a custom Function's border."""

from dataclasses import replace

from gradaudit.tape.graph import Block, Kind, Op, Tape, Value, differentiating_block
from gradaudit.tape.operators import traits_of


def unshare_casts(tape: Tape) -> set[Value]:
    """Give each side of a border its own cast, and return the casts that were shared.

    A Function's backward answers for its own use of the weight, whoever cast it first.
    """
    ops: list[Op] = []
    shared: set[Value] = set()
    for op in tape.ops if tape.blocks else ():
        block = differentiating_block(op)
        for position, value in enumerate(op.inputs if op.kind in (Kind.COMPUTE, Kind.VIEW) else ()):
            cast, weight = value.op, _weight_behind(value)
            if cast is not None and weight is not None and differentiating_block(cast) is not block:
                shared.add(value)
                own = op.inputs[position] = replace(value, consumers=[])
                own.op = replace(cast, inputs=[_within(block, weight)], outputs=[own])
                own.op.block, own.op.origin = op.block, op.origin
                ops.append(own.op)
        ops.append(op)
    tape.ops = ops or tape.ops
    return shared


def _weight_behind(value: Value) -> Value | None:
    cast = value.op
    if cast is None or not cast.grad_enabled or traits_of(cast.func).name != "_to_copy":
        return None
    source = cast.inputs[0]
    if source.op is not None and source.op.kind is Kind.ENTER:
        source = source.op.inputs[0]
    return source if source.name else None


def _within(block: Block | None, weight: Value) -> Value:
    entered = block.inputs if block else ()
    return next((v for v in entered if v.op is not None and v.op.inputs[0] is weight), weight)
