"""Gradient in embedding rows that no token selected, and in experts that got no token."""

from collections.abc import Iterator

from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Tracked


class IdleRows(Rule):
    """It takes an audit to say what sends the gradient, so a suspect waits for one."""

    covers = "idle rows"
    judges_updates_by_hand = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._suspects: dict[Tracked, tuple[int, events.IdleRows]] = {}
        self._shared: set[str] = set()  # read whole elsewhere, as by a tied output head
        self._explained: dict[str, Severity] = {}

    def after_update(self, record: StepRecord) -> Iterator[Fault]:
        own = set(record.parameters)
        for backward in record.applied:
            if backward.selects_rows:
                self.context.log.covered("idle-rows", record.step)
            for parameter, rows in backward.idle_rows.items():
                if parameter in own and parameter.name not in self._shared:
                    self._suspects.setdefault(parameter, (record.step, rows))
                    self._explain(parameter, rows, backward)
        for parameter, (step, _) in list(self._suspects.items()):
            if parameter.name in self._shared:
                del self._suspects[parameter]
            elif parameter.name in self._explained or record.step > step + 1:
                yield self._fault(parameter)
        record.wants_audit = record.wants_audit or bool(self._suspects)

    def at_end(self, record: StepRecord) -> Iterator[Fault]:
        yield from map(self._fault, list(self._suspects))

    def _explain(self, parameter: Tracked, rows: events.IdleRows, audited: events.Backward) -> None:
        name = parameter.name
        if name not in audited.read_whole:
            return
        if rows.of_table and audited.read_whole[name]:
            self._shared.add(name)
            self.context.log.note(
                f"idle-rows does not apply to {name}: another layer reads its rows"
            )
        elif any(f.severity is Severity.ERROR and name in f.parameters for f in audited.findings):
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
