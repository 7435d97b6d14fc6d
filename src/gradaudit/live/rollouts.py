"""Tells a stored rollout from a path that was cut by mistake.

On the first step after a rollout, its data still depends on the present weights, and the tape shows
a detached path. It is data if the next step reads the same memory again, after the weights have
moved. So such a finding waits for the next audit.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from gradaudit.auditing.examination import Examination
from gradaudit.report.finding import Finding
from gradaudit.tape.graph import Kind, Op, Tape, Value, ancestors
from gradaudit.tape.record.view import TapeView

Line = tuple[str, int]
_STORES = {"copy", "index_put", "fill", "stack", "cat", "index", "index_select"}


@dataclass
class _Held:
    finding: Finding
    step: int
    memory: set[object]


class Rollouts:
    def __init__(self, leaves_may_be_inputs: bool) -> None:
        self._leaves_may_be_inputs = leaves_may_be_inputs
        self._held: dict[Line, _Held] = {}
        self._known: set[Line] = set()  # lines whose results have been seen to be stored
        self._real: set[Line] = set()  # and those that are computed anew for each step

    @property
    def is_waiting(self) -> bool:
        return bool(self._held)

    def decide(self, view: TapeView, step: int) -> list[tuple[Finding, int]]:
        """Return the deferred findings that this tape shows to be real, with their steps."""
        reached = {n for n, w in view.tape.weights.items() if w.stored_grad is not None}
        due = {
            line: held
            for line, held in self._held.items()
            if held.step < step and not reached.isdisjoint(held.finding.parameters)
        }
        if not due:
            return []
        read = _memory_of(_constants_read(view.tape), view)
        for line, held in due.items():
            del self._held[line]
            (self._real if held.memory.isdisjoint(read) else self._known).add(line)
        return [(h.finding, h.step) for line, h in due.items() if line not in self._known]

    def defer(self, examination: Examination, view: TapeView, step: int) -> list[Op]:
        """Take the findings that may be about stored data out of the examination.

        Return the breaks that are undecided.
        """
        tape, undecided = view.tape, []
        for finding in list(examination.findings):
            if not self.may_be_data(finding, examination):
                continue
            examination.findings.remove(finding)
            if (line := _line_of(finding)) not in self._known:
                breaks = breaks_behind(finding, examination)
                outputs = [value for op in breaks for value in op.outputs]
                memory = _memory_of(_made_from(outputs, tape.live), view)
                self._held.setdefault(line, _Held(finding, step, memory))
                undecided += breaks
        return undecided

    def may_be_data(self, finding: Finding, examination: Examination) -> bool:
        """Return whether it is a batch from a forward of its own, which the loss could use again.

        Such a batch is gathered in a buffer, or its weights are evaluated once more for the loss.
        """
        breaks, analysis = breaks_behind(finding, examination), examination.analysis
        if not breaks or _line_of(finding) in self._real:
            return False
        tape, cut = analysis.tape, [value for op in breaks for value in op.outputs]
        differentiated = tape.differentiated()
        before = [op for op in ancestors(tape.live, cut) if op.kind is Kind.COMPUTE]
        shared = (v for op in before if op.traits.name != "_to_copy" for v in op.outputs)
        if rejoins_as_a_number(cut) or any(
            v.in_autograd_graph and v in differentiated for v in shared
        ):
            return False
        made = _made_from(cut, tape.live)
        after = [op for op in tape.live if not made.isdisjoint(op.inputs)]
        computing = [op for op in after if op.kind is Kind.COMPUTE and op.outputs[0] in made]
        uses_data = any(self._leaves_may_be_inputs or _reads_data(op) for op in computing)
        if not before and not uses_data:
            return False  # the weights themselves, which are no record of an earlier step
        reached = (w.name for w in tape.weights.values() if w.name and w in differentiated)
        trained = {name for own in reached for name in analysis.stand_ins.get(own, [own])}
        return trained.issuperset(finding.parameters) or any(
            op.traits.name in _STORES for op in after
        )

    def give_up(self, before_step: float) -> list[tuple[Finding, int]]:
        """Return the deferred findings for which no later audit has come."""
        old = [line for line, held in self._held.items() if held.step < before_step]
        return [(held.finding, held.step) for held in map(self._held.pop, old)]


def _line_of(finding: Finding) -> Line:
    assert finding.location is not None
    return finding.location.file, finding.location.line


def breaks_behind(finding: Finding, examination: Examination) -> list[Op]:
    if finding.rule != "detached" or finding.location is None or finding.reason is not None:
        return []
    return examination.breaks_by_line.get(_line_of(finding), [])


def rejoins_as_a_number(values: Iterable[Value]) -> bool:
    """Return whether they join the loss as a term or a factor, and not row by row as data does."""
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


def _reads_data(op: Op) -> bool:
    constants = (value for value in op.inputs if not value.depends_on_weights)
    return any(value.shape.numel() > 1 for value in constants)


def _made_from(values: list[Value], ops: list[Op]) -> set[Value]:
    """Return these values, and all that is made from them outside autograd's graph."""
    made = set(values)
    for op in ops:
        if not made.isdisjoint(op.inputs):
            made.update(value for value in op.outputs if not value.in_autograd_graph)
    return made


def _constants_read(tape: Tape) -> set[Value]:
    read = (op.inputs[1:] if op.traits.ignores_self else op.inputs for op in tape.live)
    return {value for inputs in read for value in inputs if value.op is None}


def _memory_of(values: Iterable[Value], view: TapeView) -> set[object]:
    """Return what stands for their storages, in this recording and in later ones."""
    places = view.memory
    return {places[value][0].identity for value in values if value in places} - {None}
