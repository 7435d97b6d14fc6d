"""The step of the whole job: from what each rank's backward delivers to what all of them apply.

The answer comes when all ranks have sent their statements. A guard waits for it; a watch reports
a fault on a later step than its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from gradaudit.report.finding import Severity
from gradaudit.tape.origin import Origin
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.ranks.crossings import Crossings
from gradaudit.watching.ranks.statement import Answer, Kind, Problem
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.rules.statements import Statements
from gradaudit.watching.rules.wrappers import Declared, declared_of
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Masks


@dataclass(frozen=True)
class _Wording:
    rule: str
    summary: str
    label: str = ""
    advice: str = ""
    severity: Severity = Severity.ERROR


_WORDINGS = {
    Kind.APART: _Wording(
        "gradient-changed",
        "the ranks step with different gradients for {weights}",
        advice="a reduction is missing: these are copies of one parameter, so sum or average "
        "their gradients over the ranks",
    ),
    Kind.OTHER_WEIGHTS: _Wording(
        "weights-changed",
        "the ranks share a gradient, but hold different values of {weights}",
        advice="start all ranks from the same weights, and give them the same optimizer",
    ),
    Kind.NOT_THE_SUM: _Wording(
        "gradient-changed",
        "the gradient of {weights} is not the sum or mean of what the ranks' backward delivered",
        "this hook joins the ranks' gradients",
    ),
    Kind.CLIPPED_APART: _Wording(
        "gradient-changed",
        "each rank scales its part of the gradient of {weights} by a factor of its own",
        "this scales it",
        "clip by the norm of the whole gradient: sum the squares over the ranks first",
    ),
    Kind.CLIPPED_BEFORE_SUM: _Wording(
        "misplaced-clip",
        "each rank clips its own gradient of {weights} before the ranks sum them",
        "this clips it",
        "clip after the sum",
        Severity.WARNING,
    ),
    Kind.NOT_THE_DERIVATIVE: _Wording(
        "wrong-backward", "the gradient of {weights} is not the derivative of the job's loss"
    ),
    Kind.UNEVEN_MEAN: _Wording(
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


class RanksDisagree(Rule):
    covers = "gradients across ranks"
    reads_every_step = True  # to hear answers
    judges_partitioned_steps = judges_updates_by_hand = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._statements: Statements | None = None
        self._posted = -1
        self._first_apart: set[str] = set()  # all that was wrong when replicas began to part

    def before_update(self, record: StepRecord) -> Iterable[Fault]:
        ranks, update = self.context.ranks, record.update
        if ranks is None or update is None or update.skipped or record.step == self._posted:
            return ()
        crosses = any(b.crossings and b.crossings.true is not None for b in record.applied)
        is_alone = record.checked and ranks.size == 1 and update.optimizer is not None
        receives = self._statements is not None and self._statements.uses_new_messages(record)
        if not (record.on_all_ranks or crosses or is_alone or receives):
            return ()
        self._posted = record.step
        if self._statements is None:
            keys = {parameter.key for parameter in record.parameters}
            self._statements = Statements(ranks.rank, declared_of(self.context.inventory, keys))
        declared = self._statements.declared
        orphans = [] if update.optimizer is None else self.context.orphans()
        statement = self._statements.of(record, orphans)
        if declared.has_lossy_hook:
            self.context.log.note(f"the communication hook {declared.hook.__name__} was trusted")
        if any(entry.is_cut for entry in statement.entries):
            self.context.log.note(_CUT)
        hear = partial(self._hear, record, declared, self._statements.crossings)
        ranks.comparisons.post(record.step, str(record.subject), statement, hear)
        if ranks.ballot is not None and record.on_all_ranks:
            ranks.comparisons.wait_for_the_latest()
        ranks.comparisons.poll()
        return ()

    def after_update(self, record: StepRecord) -> Iterable[Fault]:
        if self.context.ranks is not None:
            self.context.ranks.comparisons.poll()
        return ()

    def _hear(
        self, record: StepRecord, declared: Declared, crossings: Crossings | None, answer: Answer
    ) -> None:
        log = self.context.log
        if answer.problems and record.subject < 0:
            answer.problems, answer.unchecked = [], [*answer.unchecked, _BY_HAND]
        for item in answer.unchecked:
            log.unchecked.mark(item, record.step)
        self.context.stepped_elsewhere.update(answer.stepped_elsewhere)
        if answer.is_compared and not answer.unchecked:
            log.covered("ranks", record.step)
        for problem in self._without_consequences(answer.problems):
            for fault in _faults(problem, record, declared):
                if crossings is not None:
                    _blame_a_site(fault, problem, answer, crossings)
                record.findings.append(log.observe(fault, record.step))

    def _without_consequences(self, problems: list[Problem]) -> list[Problem]:
        """Once some replicas have drifted apart, all gradients are off. Name only the first."""
        apart = {name for p in problems if p.kind is Kind.APART for name in p.names}
        if apart.isdisjoint(self._first_apart):
            self._first_apart = {name for p in problems for name in p.names} if apart else set()
            return problems
        for problem in problems:
            if problem.kind in (Kind.APART, Kind.OTHER_WEIGHTS, Kind.NOT_THE_DERIVATIVE):
                problem.names = [name for name in problem.names if name in self._first_apart]
        return [problem for problem in problems if problem.names]


def _faults(problem: Problem, record: StepRecord, declared: Declared) -> list[Fault]:
    names = set(problem.names)
    masks: Masks = dict.fromkeys(p for p in record.parameters if p.name in names)
    if problem.kind in (Kind.EDITED, Kind.NOT_THE_SUM):
        edits = [_of_these(edit, masks) for edit in record.all(events.GradientEdited)]
        faults = [Fault.of_gradient_edit(edit) for edit in edits if edit.parameters]
        if faults or problem.kind is Kind.EDITED:
            return faults
    wording = _WORDINGS[problem.kind]
    fault = Fault(wording.rule, wording.severity, wording.summary, masks)
    fault.label, fault.advice, fault.evidence = wording.label, wording.advice, problem.evidence
    fault.origin = _origin(problem, record, declared)
    if problem.kind is Kind.APART and any(p.key in declared.groups for p in masks):
        fault.advice = _CALL_THE_WRAPPER if declared.hook is None else fault.advice
    return [fault]


def _of_these(edit: events.GradientEdited, masks: Masks) -> events.GradientEdited:
    return replace(edit, parameters={p: mask for p, mask in edit.parameters.items() if p in masks})


def _origin(problem: Problem, record: StepRecord, declared: Declared) -> Origin | None:
    if problem.kind is Kind.UNEVEN_MEAN:
        return next(b.means[problem.term].origin for b in record.applied if problem.term in b.means)
    if problem.kind in (Kind.CLIPPED_APART, Kind.CLIPPED_BEFORE_SUM):
        scalings = [*record.all(events.Rescaled), *record.all(events.Clipped)]
        return next((event.origin for event in scalings if event.origin is not None), None)
    if problem.kind is Kind.NOT_THE_SUM and declared.hook is not None:
        return Origin(()).at_definition(declared.hook)
    return None


def _blame_a_site(fault: Fault, problem: Problem, answer: Answer, crossings: Crossings) -> None:
    if problem.kind not in (Kind.APART, Kind.NOT_THE_DERIVATIVE):
        return
    is_apart = problem.kind is Kind.APART
    site = crossings.suspect(
        problem.names, answer.shards, None if is_apart else problem.right_ratio
    )
    if site is not None:
        fault.origin, fault.label = site.origin, site.label
        fault.rule = fault.rule if is_apart else site.rule
