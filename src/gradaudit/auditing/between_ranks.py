"""Tells the disputes that one rank can settle from those that only the whole job can.

In tensor parallelism no single backward is the derivative of its own forward: one Function sums
and passes its gradient through, and another does the opposite.
"""

from collections.abc import Iterable
from functools import cached_property

from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.checks.breaks import place_of_break
from gradaudit.report.acceptance import Acceptance
from gradaudit.tape.graph import Kind, Op, Tape
from gradaudit.tape.operators import LINEAR, PRODUCTS

_PASSED_ON = (LINEAR - PRODUCTS) | {"clone", "cat", "stack", "neg"}


class BetweenRanks:
    def __init__(self, tape: Tape, acceptance: Acceptance) -> None:
        self._tape, self._acceptance = tape, acceptance

    def is_for_the_job(self, cause: Cause) -> bool:
        tape = self._tape
        if cause.rule not in ("detached", "wrong-backward"):
            return False
        if not (tape.collectives or tape.crossed or tape.on_parts):
            return False
        if cause.rule == "detached":
            is_near = not self._near_collectives.isdisjoint(cause.ops)
            return is_near and not any(map(self.is_accepted_break, cause.ops))
        return any(
            op in tape.collectives
            or (op in tape.on_parts and op.function_call is None)
            or not tape.crossed.isdisjoint((*op.inputs, *op.outputs))
            for op in cause.ops
        )

    def is_accepted_break(self, op: Op) -> bool:
        origin, _ = place_of_break(op)
        return self._acceptance.reason("detached", origin.scopes(), [], origin.mark) is not None

    @cached_property
    def _near_collectives(self) -> set[Op]:
        """What only copies, adds or scales on the way to a collective or from one.

        There a detach may be part of an idiom, as in ``own + (mean - own).detach()``.
        """
        before = _reached(self._tape.collectives, backward=True)
        return before | _reached(before, backward=False)


def _reached(start: Iterable[Op], backward: bool) -> set[Op]:
    found = set(start)
    pending = list(found)
    while pending:
        op = pending.pop()
        makers = [value.op for value in op.inputs if value.op is not None]
        users = [user for value in op.outputs for user in value.consumers]
        for other in makers if backward else users:
            is_plain = other.kind is not Kind.COMPUTE or other.traits.name in _PASSED_ON
            if is_plain and other not in found:
                found.add(other)
                pending.append(other)
    return found
