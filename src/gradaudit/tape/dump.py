"""A tape as text, for people who work on gradaudit. GRADAUDIT_DEBUG=tape logs each one.

For example:

    0  %0 float32[2] = weight w        grad 7.87
    1  %1 float32[2] = detach(%0)      no grad      example.py:9
    2  %2 float32[2] = exp(%1)                      example.py:9
    3  %3 float32[2] = mul(%2, %0)     grad 1.41    example.py:10
"""

from collections import defaultdict
from itertools import count
from pathlib import PurePath
from typing import Any

from gradaudit.numerics.reductions import norm
from gradaudit.tape.graph import Kind, Op, Slot, Tape, Value, with_parents

_OWN_STEPS = (Kind.ENTER, Kind.EXIT, Kind.REATTACH, Kind.DETACH)


def dump(tape: Tape) -> str:
    """One line for each operation that the loss depends on. Constants are ``$n``."""
    numbers: dict[Value, int] = defaultdict(count().__next__)

    def label(value: Value) -> str:
        return f"{'$' if value.op is None else '%'}{numbers[value]}"

    lines = []
    for op in tape.live:
        arguments = [_argument(argument, [*map(label, op.inputs)]) for argument in op.args]
        results = ", ".join(f"{label(value)} {_type(value)}" for value in op.outputs)
        depth = len([*with_parents(op.function_call)])
        statement = f"{'  ' * depth}{results} = {_expression(op, arguments)}"
        lines.append(f"{op.index:>4}  {statement:<40}  {_gradient(op):<13}  {_line(op)}".rstrip())
    lines += [f"      {label(escape.value)} leaves torch" for escape in tape.escapes]
    lines += [f"      {label(root)} is the loss: {tape.total:g}" for root in tape.seeds]
    return "\n".join(lines)


def _expression(op: Op, arguments: list[str]) -> str:
    if op.kind is Kind.WEIGHT:
        return f"weight {op.outputs[0].name}"
    name = op.kind if op.kind in _OWN_STEPS else op.traits.name
    if op.kind in (Kind.ENTER, Kind.EXIT) and op.function_call is not None:
        name += f" {op.function_call.name}"
    return f"{name}({', '.join(arguments)})"


def _argument(argument: Any, inputs: list[str]) -> str:
    if isinstance(argument, Slot):
        return inputs[argument.index]
    if isinstance(argument, list):
        return f"[{', '.join(_argument(item, inputs) for item in argument)}]"
    return str(argument)


def _type(value: Value) -> str:
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _gradient(op: Op) -> str:
    """The norm of the gradient that was observed at the first output, or that it stops here."""
    if not op.passes_grad and any(value.in_autograd_graph for value in op.inputs):
        return "no grad"
    first = op.outputs[0]
    return f"grad {norm(first.observed_grad):.3g}" if first.grad_observed else ""


def _line(op: Op) -> str:
    line = op.origin.line()
    return f"{PurePath(line[0]).name}:{line[1]}" if line else ""
