"""The step of the whole job: from what each rank's backward delivers to what all of them apply.

The answer comes when all ranks have sent their statements. A guard waits for it; a watch reports
a fault on a later step than its own.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

from gradaudit.distributed.comparisons import Comparisons
from gradaudit.distributed.crossings import Crossings
from gradaudit.distributed.ddp import Declared, declared_of
from gradaudit.distributed.registry import RankRegistry
from gradaudit.distributed.statement import Answer, Problem, ProblemKind
from gradaudit.distributed.statement_writer import OwnShare, StatementWriter
from gradaudit.distributed.zero import Partition
from gradaudit.live.fault import Fault
from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Masks, Tracked
from gradaudit.report.finding import Severity
from gradaudit.report.unchecked import as_item
from gradaudit.tape.origin import Origin
from gradaudit.watching import events
from gradaudit.watching.rules.gradient_changed import EditedGradient
from gradaudit.watching.rules.never_trained import InNoOptimizer
from gradaudit.watching.rules.rule import Covered, Note, Result
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.step_record import Outcome, StepRecord


@dataclass(frozen=True)
class _Wording:
    rule: str
    summary: str
    label: str = ""
    advice: str = ""
    severity: Severity = Severity.ERROR


_WORDINGS = {
    ProblemKind.APART: _Wording(
        "gradient-changed",
        "the ranks step with different gradients for {weights}",
        advice="a reduction is missing: these are copies of one parameter, so sum or average "
        "their gradients over the ranks",
    ),
    ProblemKind.OTHER_WEIGHTS: _Wording(
        "weights-changed",
        "the ranks share a gradient, but hold different values of {weights}",
        advice="start all ranks from the same weights, and give them the same optimizer",
    ),
    ProblemKind.NOT_THE_SUM: _Wording(
        "gradient-changed",
        "the gradient of {weights} is not the sum or mean of what the ranks' backward delivered",
        "this hook joins the ranks' gradients",
    ),
    ProblemKind.CLIPPED_APART: _Wording(
        "gradient-changed",
        "each rank scales its part of the gradient of {weights} by a factor of its own",
        "this scales it",
        "clip by the norm of the whole gradient: sum the squares over the ranks first",
    ),
    ProblemKind.CLIPPED_BEFORE_SUM: _Wording(
        "misplaced-clip",
        "each rank clips its own gradient of {weights} before the ranks sum them",
        "this clips it",
        "clip after the sum",
        Severity.WARNING,
    ),
    ProblemKind.NOT_THE_DERIVATIVE: _Wording(
        "wrong-backward", "the gradient of {weights} is not the derivative of the job's loss"
    ),
    ProblemKind.SAME_GRADIENT: _Wording(
        "same-batch",
        "all data-parallel ranks compute the very same gradient for {weights}",
        advice="give each rank its own data, with a DistributedSampler or a seed for each rank",
        severity=Severity.WARNING,
    ),
    ProblemKind.UNEVEN_MEAN: _Wording(
        "uneven-mean",
        "ranks with different numbers of tokens count equally in the gradient of {weights}",
        "each rank takes its own mean here",
        "sum each, divide by the number of tokens on all ranks, and multiply by the ranks",
        Severity.WARNING,
    ),
}
_BY_HAND = (
    "gradients across ranks: backward leaves them unfinished, and without an optimizer it cannot "
    "be told what the update uses"
)
_CUT = (
    "gradients that were clipped by value after a sum by hand were compared between the ranks, "
    "but the sum itself was trusted"
)
_CALL_THE_WRAPPER = "call the DistributedDataParallel wrapper, not the module inside it"
_STEPS_WITH_ONE_GRADIENT = 8  # of the first ten, which are all compared
_FOLLOW_FROM_DRIFT = (ProblemKind.APART, ProblemKind.OTHER_WEIGHTS, ProblemKind.NOT_THE_DERIVATIVE)


class _OptimizerState:
    def __init__(self, writer: StatementWriter) -> None:
        self.writer = writer
        self.last_posted = -1
        self._steps_alike, self._have_differed = 0, False  # the ranks' own gradients
        self._first_apart: set[str] = set()  # all that was wrong when replicas began to part

    def without_consequences(self, problems: list[Problem]) -> list[Problem]:
        """Name only the replicas that drifted apart first. After that, all gradients are off."""
        is_same = any(problem.kind is ProblemKind.SAME_GRADIENT for problem in problems)
        self._have_differed |= not is_same
        self._steps_alike += is_same
        if self._have_differed or self._steps_alike < _STEPS_WITH_ONE_GRADIENT:
            problems = [p for p in problems if p.kind is not ProblemKind.SAME_GRADIENT]
        apart = {name for p in problems if p.kind is ProblemKind.APART for name in p.names}
        if apart.isdisjoint(self._first_apart):
            self._first_apart = {name for p in problems for name in p.names} if apart else set()
            return problems
        for problem in problems:
            if problem.kind in _FOLLOW_FROM_DRIFT:
                problem.names = [name for name in problem.names if name in self._first_apart]
        return [problem for problem in problems if problem.names]


class StepComparer:
    """Posts this rank's statements, and turns the answers into results. A guard ``waits``."""

    def __init__(
        self,
        registry: RankRegistry,
        comparisons: Comparisons,
        inventory: Inventory,
        log: RunLog,
        waits: bool,
    ) -> None:
        self._registry, self._comparisons, self._waits = registry, comparisons, waits
        self._inventory, self._log = inventory, log
        self._states: WeakKeyDictionary[object, _OptimizerState] = WeakKeyDictionary()
        self._current: StepRecord | None = None  # while it is compared
        self._results: list[Result] = []
        self._in_no_optimizer: dict[Tracked, int] = {}  # each with its first step
        self._stepped_elsewhere: set[str] = set()
        self._editing_lines: set[tuple[str, int] | None] = set()

    def take_over(self, record: StepRecord, results: list[Result]) -> list[Result]:
        """Return a step's results without the faults that only the whole job can judge.

        An edit may be an average by hand. On a step that is not compared it is taken for one if a
        collective has made it, or a line that has been seen on a compared step.
        """
        edits = [each for each in results if isinstance(each, EditedGradient)]
        lines = [edit.origin.line() if edit.origin else None for edit in edits]
        if record.is_routine or (record.is_compared and self._registry.size == 1):
            self._editing_lines.update(lines, [None] if edits else [])
        own = [
            edit
            for edit, line in zip(edits, lines, strict=True)
            if line not in self._editing_lines and not edit.by_collective
        ]
        for result in results:
            if isinstance(result, InNoOptimizer):
                self._in_no_optimizer = (
                    dict.fromkeys(result.parameters, record.step) | self._in_no_optimizer
                )
        return [*(r for r in results if not isinstance(r, InNoOptimizer | EditedGradient)), *own]

    def compare(
        self, record: StepRecord, shares: list[OwnShare], partitions: Mapping[int, Partition]
    ) -> list[Result]:
        """Post the step's statement if one is due, and return the results that have come in.

        ``shares`` belong to the backward calls that the step applies.
        """
        self._current = record
        try:
            if record.outcome is Outcome.APPLIED and self._is_due(record, shares):
                self._post(record, shares, partitions)
            self._comparisons.poll()
        finally:
            self._current = None
        return self._take_results(before=record.step - 1)

    def last_results(self) -> list[Result]:
        return self._take_results(before=math.inf)

    def _is_due(self, record: StepRecord, shares: list[OwnShare]) -> bool:
        state = self._states.get(record.optimizer or self)
        if state is not None and state.last_posted == record.step:
            return False
        crosses = any(each.crossings and each.crossings.true is not None for each in shares)
        is_alone = record.is_compared and self._registry.size == 1 and record.optimizer is not None
        receives = state is not None and state.writer.uses_new_messages(shares)
        return record.is_routine or crosses or is_alone or receives

    def _post(
        self, record: StepRecord, shares: list[OwnShare], partitions: Mapping[int, Partition]
    ) -> None:
        owner = record.optimizer or self
        if owner not in self._states:
            declared = declared_of(self._inventory, {p.key for p in record.parameters})
            self._states[owner] = _OptimizerState(StatementWriter(self._registry.rank, declared))
        state = self._states[owner]
        state.last_posted, declared = record.step, state.writer.declared
        statement = state.writer.write(record, shares, partitions)
        if declared.has_lossy_hook:
            self._results.append(
                Note(f"the communication hook {declared.hook.__name__} was trusted")
            )
        if any(entry.is_cut for entry in statement.entries):
            self._results.append(Note(_CUT))
        on_answer = partial(self._on_answer, record, state, state.writer.crossings)
        self._comparisons.post(record.step, str(record.place), statement, on_answer)
        if self._waits and record.is_routine:
            self._comparisons.wait_for_the_latest()

    def _on_answer(
        self,
        record: StepRecord,
        state: _OptimizerState,
        crossings: Crossings | None,
        answer: Answer,
    ) -> None:
        if answer.problems and record.optimizer is None:
            answer.problems, answer.unchecked = [], [*answer.unchecked, _BY_HAND]
        self._results += [as_item(item, step=record.step) for item in answer.unchecked]
        self._stepped_elsewhere.update(answer.stepped_elsewhere)
        results: list[Result] = []
        if answer.is_compared and not answer.unchecked:
            results.append(Covered("ranks"))
        for problem in state.without_consequences(answer.problems):
            for fault in _faults(problem, record, state.writer.declared):
                if crossings is not None:
                    _blame_a_site(fault, problem, answer, crossings)
                results.append(fault)
        if record is self._current:
            self._results += results
        else:  # too late for its step's verdict
            self._log.enter(results, record.step)

    def _take_results(self, before: float) -> list[Result]:
        """Add the parameters from before this step that no other rank has said it steps."""
        results, self._results = self._results, []
        due = {p: step for p, step in self._in_no_optimizer.items() if step < before}
        for parameter in due:
            del self._in_no_optimizer[parameter]
        if missing := [p for p in due if p.name not in self._stepped_elsewhere]:
            results.append(InNoOptimizer(missing, min(due.values())))
        return results


def _faults(problem: Problem, record: StepRecord, declared: Declared) -> list[Fault]:
    names = set(problem.names)
    masks: Masks = dict.fromkeys(p for p in record.parameters if p.name in names)
    if problem.kind in (ProblemKind.EDITED, ProblemKind.NOT_THE_SUM):
        edits = [_of_these(edit, masks) for edit in record.all(events.GradientEdited)]
        faults: list[Fault] = [EditedGradient(edit) for edit in edits if edit.parameters]
        if faults or problem.kind is ProblemKind.EDITED:
            return faults
    wording = _WORDINGS[problem.kind]
    fault = Fault(wording.rule, wording.severity, wording.summary, masks)
    fault.label, fault.advice, fault.evidence = wording.label, wording.advice, problem.evidence
    fault.origin = _origin(problem, record, declared)
    if problem.kind is ProblemKind.APART and any(p.key in declared.groups for p in masks):
        fault.advice = _CALL_THE_WRAPPER if declared.hook is None else fault.advice
    return [fault]


def _of_these(edit: events.GradientEdited, masks: Masks) -> events.GradientEdited:
    return replace(edit, parameters={p: mask for p, mask in edit.parameters.items() if p in masks})


def _origin(problem: Problem, record: StepRecord, declared: Declared) -> Origin | None:
    if problem.kind is ProblemKind.UNEVEN_MEAN:
        return next(b.means[problem.term].origin for b in record.applied if problem.term in b.means)
    if problem.kind in (ProblemKind.CLIPPED_APART, ProblemKind.CLIPPED_BEFORE_SUM):
        scalings = [*record.all(events.Rescaled), *record.all(events.Clipped)]
        return next((event.origin for event in scalings if event.origin is not None), None)
    if problem.kind is ProblemKind.NOT_THE_SUM and declared.hook is not None:
        return Origin(()).at_definition(declared.hook)
    return None


def _blame_a_site(fault: Fault, problem: Problem, answer: Answer, crossings: Crossings) -> None:
    if problem.kind not in (ProblemKind.APART, ProblemKind.NOT_THE_DERIVATIVE):
        return
    is_apart = problem.kind is ProblemKind.APART
    site = crossings.suspect(
        problem.names, answer.shards, None if is_apart else problem.right_ratio
    )
    if site is not None:
        fault.origin, fault.label = site.origin, site.label
        fault.rule = fault.rule if is_apart else site.rule
