"""Splits a loss at the additions that end in it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import PurePath

from torch import Tensor

from gradaudit.auditing.addends import addends_of
from gradaudit.numerics import thresholds
from gradaudit.tape.collectives import Collective
from gradaudit.tape.graph import FunctionCall, Kind, Op, Slot, Tape, Value, ancestors
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin, cell_of
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.forward import contents
from gradaudit.tape.replay.point import Point


@dataclass(eq=False)
class Term:
    name: str
    origin: Origin | None
    tape: Tape
    parts: dict[Value, float] = field(default_factory=dict)  # with their coefficients
    alone: bool = False

    @property
    def title(self) -> str:
        return "loss" if self.alone else self.name

    @property
    def value(self) -> float:
        return sum(k * float(contents(part).sum()) for part, k in self.parts.items())

    @property
    def has_weight(self) -> bool:
        """A term that is multiplied by zero sends no gradient."""
        return any(self.parts.values())

    @cached_property
    def ops(self) -> list[Op]:
        return ancestors(self.tape.live, self.parts)

    def gradients(self, black_boxes: Collection[FunctionCall]) -> Iterator[tuple[str, Tensor]]:
        """This term's share of each parameter's gradient, along autograd's graph."""
        scale = next(iter(self.tape.seeds.values())).sum()
        seeds = {part: (k * scale).expand(part.shape) for part, k in self.parts.items()}
        backward = BackwardPass(Point(), seeds, stops=lambda op: True, approximated=black_boxes)
        return ((name, g) for name, g in backward.weights(self.ops) if g is not None)


def split(tape: Tape) -> list[Term]:
    """Terms take the user's names. Unnamed ones made by one expression, as in a loop, are one."""
    root = next(iter(tape.seeds))
    if len(tape.seeds) > 1 or root.shape.numel() != 1:
        return []

    def parts_of(value: Value) -> list[tuple[Value, float]] | None:
        return None if value.op is None or value in tape.term_names else _addends(value.op)

    terms: dict[object, Term] = {}
    made = [(addend.core.op, addend) for addend in addends_of([root], parts_of) if addend.core.op]
    for op, (_, value, coefficient) in sorted(made, key=lambda pair: -pair[0].index):
        key = tape.term_names.get(value) or (op.origin.instruction(), *op.origin.calls())
        name = tape.term_names.get(value) or _name(op.origin, terms.values())
        terms.setdefault(key, Term(name, op.origin, tape)).parts[value] = coefficient
    found = list(terms.values())[::-1]
    if len(found) == 1 and not tape.term_names:
        found[0].alone = True
    return found


def term_of(ops: Collection[Op], terms: list[Term]) -> Term | None:
    """The one term that these operations feed, if there is only one."""
    fed = [term for term in terms if not set(ops).isdisjoint(term.ops)]
    return fed[0] if len(fed) == 1 else None


def last_multipliers(tape: Tape) -> list[float]:
    """The constants by which the whole loss was multiplied at its end."""
    value, found = next(iter(tape.seeds)), []
    while value.op is not None and len(addends := _addends(value.op) or []) == 1:
        value, factor = addends[0]
        found.append(factor)
    return found


def sum_of_magnitudes(part: Value) -> float:
    """What a sum, a mean or an inner product would be if none of its addends were negative."""
    op = part.op
    if op is None or op.traits.name not in ("sum", "mean", "dot"):
        return 0.0
    addends = reduce(Tensor.mul, map(contents, op.inputs)).abs().float()
    return float(addends.mean() if op.traits.name == "mean" else addends.sum())


def _name(origin: Origin, taken: Collection[Term]) -> str:
    line = origin.line()
    name = f"{cell_of(line[0]) or PurePath(line[0]).name}:{line[1]}" if line else "term"
    twins = sum(term.name.partition(" #")[0] == name for term in taken)
    return f"{name} #{twins + 1}" if twins else name


def _addends(op: Op) -> list[tuple[Value, float]] | None:
    """The scalars of which an operation's result is a weighted sum, if it is one."""
    name, inputs = op.traits.name, op.inputs
    if op.function_call is not None or not inputs or isinstance(op.func, Collective):
        return None
    if name in ("sum", "mean") and inputs[0].op is not None:
        stack = inputs[0].op
        if traits_of(stack.func).name in ("stack", "cat") and _all_scalars(stack.inputs):
            return [(v, 1.0 if name == "sum" else 1 / len(stack.inputs)) for v in stack.inputs]
    if not _all_scalars(inputs):
        return None
    if name in ("add", "sub"):
        if _cancels_a_constant(op):
            return None
        second = float(op.kwargs.get("alpha", 1)) * (-1 if name == "sub" else 1)
        return list(zip(inputs, (1.0, second), strict=False))
    if name in ("_to_copy", "clone", "neg", "sum", "mean") or (
        op.kind is Kind.VIEW and op.passes_grad
    ):
        return [(inputs[0], -1.0 if name == "neg" else 1.0)]
    if name in ("mul", "div") and not op.kwargs:
        left, right = (inputs[a.index] if isinstance(a, Slot) else a for a in op.args[:2])
        if name == "mul" and not _varies(left):
            left, right = right, left
        if _varies(left) and not _varies(right):
            factor = float(contents(right) if isinstance(right, Value) else right)
            return [(left, factor if name == "mul" else 1 / factor)]
    return None


def _cancels_a_constant(op: Op) -> bool:
    """``large - constant`` is one small term. Split, its parts would dwarf the whole loss."""
    varying = [value for value in op.inputs if value.depends_on_weights]
    if len(varying) != 1:
        return False
    operand, result = (abs(float(contents(value))) for value in (varying[0], op.outputs[0]))
    return operand > thresholds.FAR_ABOVE_RESOLUTION * result


def _varies(operand: object) -> bool:
    return isinstance(operand, Value) and operand.depends_on_weights


def _all_scalars(values: list[Value]) -> bool:
    return all(value.shape.numel() == 1 and not value.dtype.is_complex for value in values)
