"""Gradient in embedding rows that no token selected, and in experts that got no token."""

from collections.abc import Iterator

from gradaudit.live.audit import AuditResult
from gradaudit.live.fault import Fault
from gradaudit.live.tracked import Tracked
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.rules.rule import AuditRequest, Context, Covered, Note, Result, Rule
from gradaudit.watching.step_record import StepRecord


class IdleRows(Rule):
    """It takes an audit to say what sends the gradient, so a suspect waits for one."""

    covers = "idle rows"
    judges_updates_by_hand = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._suspects: dict[Tracked, tuple[int, events.IdleRowGradient]] = {}
        self._shared: set[str] = set()  # read whole elsewhere, as by a tied output head
        self._explained: dict[str, Severity] = {}

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        own = set(record.parameters)
        for backward in record.applied:
            if backward.details is None:
                continue
            if backward.details.selects_rows:
                yield Covered("idle-rows")
            for parameter, rows in backward.details.idle_rows.items():
                if parameter in own and parameter.name not in self._shared:
                    self._suspects.setdefault(parameter, (record.step, rows))
                    if backward.audit.is_complete:
                        yield from self._explain(parameter.name, rows, backward.audit)
        for parameter, (step, _) in list(self._suspects.items()):
            if parameter.name in self._shared:
                del self._suspects[parameter]
            elif parameter.name in self._explained or record.step > step + 1:
                yield self._fault(parameter)
        if self._suspects:
            yield AuditRequest()

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        yield from map(self._fault, list(self._suspects))

    def _explain(
        self, name: str, rows: events.IdleRowGradient, audit: AuditResult
    ) -> Iterator[Note]:
        """Decide from an audit whether a suspect is honest, an error or only a warning."""
        if rows.of_table and name in audit.read_whole:
            self._shared.add(name)
            yield Note(f"idle-rows does not apply to {name}: another layer reads its rows")
        elif any(name in error.parameters for error in audit.errors):
            self._explained[name] = Severity.ERROR
        else:
            self._explained[name] = Severity.WARNING

    def _fault(self, parameter: Tracked) -> Fault:
        step, rows = self._suspects.pop(parameter)
        severity = self._explained.setdefault(parameter.name, Severity.WARNING)
        what = "rows of tokens that are not in the batch"
        summary = (
            f"{{weights}} get gradient in {what if rows.of_table else 'experts that got no token'}"
        )
        fault = Fault("idle-rows", severity, summary, {parameter: rows.mask}, step=step)
        largest = float((rows.magnitude * rows.mask).max())
        fault.magnitudes = {parameter: rows.magnitude}
        fault.evidence = f"their largest gradient is {largest:.1e}; the data gives them 0"
        return fault
