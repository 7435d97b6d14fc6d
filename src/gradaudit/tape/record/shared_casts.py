"""Autocast casts a weight once and reuses the result, even across a custom Function's border."""

from dataclasses import replace

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.numerics.tensors import same_bits
from gradaudit.tape.graph import FunctionCall, Kind, Op, Tape, Value, differentiating_call
from gradaudit.tape.operators import traits_of


def unshare_casts(tape: Tape) -> set[Value]:
    """Give each side of a border its own cast, and return the casts that were shared.

    A Function's backward answers for its own use of the weight, whoever cast it first.
    """
    if not tape.function_calls:
        return set()
    ops: list[Op] = []
    shared: set[Value] = set()
    for op in tape.ops:
        call = differentiating_call(op)
        used = op.inputs if op.kind in (Kind.COMPUTE, Kind.VIEW) else []
        for position, value in enumerate(used):
            cast, weight = value.op, _weight_behind(value)
            if cast is not None and weight is not None and differentiating_call(cast) is not call:
                shared.add(value)
                own = op.inputs[position] = replace(value, consumers=[])
                own.op = replace(cast, inputs=[_within(call, weight)], outputs=[own])
                own.op.function_call, own.op.origin = op.function_call, op.origin
                ops.append(own.op)
        ops.append(op)
    tape.ops = ops
    return shared


def weight_cast_in(tensor: Tensor, node: Node) -> Tensor | None:
    """The weight of which a tensor is an up-to-date cast, if it is one."""
    if not node.name().startswith("ToCopyBackward"):
        return None
    weight: Tensor | None = getattr(node.next_functions[0][0], "variable", None)
    is_current = weight is not None and same_bits(weight.detach().to(tensor.dtype), tensor.detach())
    return weight if is_current else None


def _weight_behind(value: Value) -> Value | None:
    cast = value.op
    if cast is None or not cast.grad_enabled or traits_of(cast.func).name != "_to_copy":
        return None
    source = cast.inputs[0]
    if source.op is not None and source.op.kind is Kind.ENTER:
        source = source.op.inputs[0]
    return source if source.name else None


def _within(call: FunctionCall | None, weight: Value) -> Value:
    entered = call.inputs if call else ()
    return next((v for v in entered if v.op is not None and v.op.inputs[0] is weight), weight)
