"""Tells a stored rollout from a path that was cut by mistake.

On the first step after a rollout, its data still depends on the present weights, and the tape shows
a detached path. It is data if the next step reads the same memory again, after the weights have
moved. So such a finding waits for the next audit.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from gradaudit.auditing.checks.breaks import place_of_break
from gradaudit.auditing.examination import Examination
from gradaudit.report.finding import Finding
from gradaudit.tape.graph import Kind, Op, Tape, Value
from gradaudit.tape.operators import traits_of
from gradaudit.tape.record.builder import TapeBuilder

Line = tuple[str, int]


@dataclass
class _Held:
    finding: Finding
    step: int
    memory: set[object]


class Rollouts:
    def __init__(self) -> None:
        self._held: dict[Line, _Held] = {}
        self._known: set[Line] = set()  # lines whose results have been seen to be stored

    @property
    def waiting(self) -> bool:
        return bool(self._held)

    def decide(self, builder: TapeBuilder, step: int) -> list[tuple[Finding, int]]:
        """The earlier findings that this tape shows to be real."""
        reached = {n for n, w in builder.tape.weights.items() if w.observed_grad is not None}
        due = {
            line: held
            for line, held in self._held.items()
            if held.step < step and not reached.isdisjoint(held.finding.parameters)
        }
        if not due:
            return []
        read = _memory_of(_constants_read(builder.tape), builder)
        for line, held in due.items():
            del self._held[line]
            self._known.update([] if held.memory.isdisjoint(read) else [line])
        return [(h.finding, h.step) for line, h in due.items() if line not in self._known]

    def hold_back(self, examination: Examination, builder: TapeBuilder, step: int) -> None:
        """Take the findings that may be about stored data out of the examination."""
        tape = builder.tape
        for finding in list(examination.findings):
            breaks = breaks_behind(finding, examination)
            start = start_of_graph(tape) if breaks else 0
            if not breaks or any(op.index >= start for op in breaks):
                continue
            outputs = [value for op in breaks for value in op.outputs]
            if rejoins_as_a_number(outputs):
                continue
            examination.findings.remove(finding)
            assert finding.location is not None
            line = finding.location.file, finding.location.line
            if line not in self._known:
                memory = _memory_of(_made_from(outputs, tape.live, start), builder)
                self._held.setdefault(line, _Held(finding, step, memory))

    def give_up(self, before_step: float) -> list[tuple[Finding, int]]:
        """The findings for which no later audit has come."""
        old = [line for line, held in self._held.items() if held.step < before_step]
        return [(held.finding, held.step) for held in map(self._held.pop, old)]


def breaks_behind(finding: Finding, examination: Examination) -> list[Op]:
    if finding.rule != "detached" or finding.location is None or finding.reason is not None:
        return []
    line = finding.location.file, finding.location.line
    breaks = examination.analysis.rederivation.breaks
    return [op for op in breaks if place_of_break(op)[0].line() == line]


def start_of_graph(tape: Tape) -> int:
    """The index of the first operation that the backward ran through."""
    for op in tape.live:
        if op.kind is not Kind.WEIGHT and any(v.stored_grad is not None for v in op.outputs):
            return op.index
    return 0


def rejoins_as_a_number(values: Iterable[Value]) -> bool:
    """Whether they come into the loss as a term or a factor, and not row by row as data does."""
    pending = list(values)
    seen: set[Op] = set()
    while pending:
        value = pending.pop()
        for op in set(value.consumers) - seen:
            seen.add(op)
            if not any(output.in_autograd_graph for output in op.outputs):
                pending += op.outputs
            elif value.shape.numel() == 1:
                return True
    return False


def _made_from(values: list[Value], ops: list[Op], before: int) -> set[Value]:
    made = set(values)
    for op in ops:
        if op.index < before and not made.isdisjoint(op.inputs):
            made.update(op.outputs)
    return made


def _constants_read(tape: Tape) -> set[Value]:
    read = (op.inputs[1:] if traits_of(op.func).ignores_self else op.inputs for op in tape.live)
    return {value for inputs in read for value in inputs if value.op is None}


def _memory_of(values: Iterable[Value], builder: TapeBuilder) -> set[object]:
    """Weak references to storages. While one exists, no other storage gets its address."""
    places = builder.aliasing.places
    return {places[value][0].guard for value in values if value in places} - {None}
