"""A phase of training is its optimizer: it has its own record, its own rules and first audits."""

import weakref
from collections.abc import Sequence

from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import Backward
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Tracked


class Phase:
    """It does not keep its optimizer alive. Without one, it stands for updates by hand."""

    def __init__(self, optimizer: Optimizer | None, rules: Sequence[Rule], last_step: int) -> None:
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        self.title = "the updates by hand" if optimizer is None else type(optimizer).__name__
        self.rules = rules
        self.parameters: list[Tracked] = []
        self.keys: frozenset[int] = frozenset()
        self.trainable: list[bool] = []  # as of its last step
        self.record = StepRecord()
        self.updates = 0
        self.steps_missed = 0  # which other ranks took, within DDP's join()
        self.was_refused = False  # its last step, by a guard and so on all ranks
        self.calls_other_steps = False  # an inherited one, or those of optimizers inside it
        self.last_step = last_step  # of the run; before its own first, the one that it was made in
        self.made_at: Origin | None = None  # if the watch has heard its optimizer being made
        self.first_origin: Origin | None = None  # of a step
        self.lacks_audit = False  # it was owed one, and has had none so far
        self.audits_owed = self.checks_owed = 0
        # An optimizer that is made long before its use must not keep the checks on until then.
        self.awake_until = last_step
        self._audits_tried = 0

    @property
    def optimizer(self) -> Optimizer | None:
        return None if self._optimizer is None else self._optimizer()

    def hold(self, parameters: list[Tracked]) -> None:
        self.parameters = self.record.parameters = parameters
        self.keys = frozenset(parameter.key for parameter in parameters)

    def owe(self, audits: int, checks: int, until: int) -> None:
        """Ask for these on its next steps, if they come before the run's step ``until``."""
        self.audits_owed = max(self.audits_owed, audits)
        self.checks_owed = max(self.checks_owed, checks)
        self.awake_until = max(self.awake_until, until)
        self._audits_tried = 0

    def shift_steps(self, shift: int) -> None:
        """The run's count of steps has jumped by this much."""
        self.last_step += shift
        self.awake_until += shift

    def close_record(self) -> StepRecord:
        record, self.record = self.record, StepRecord(self.parameters)
        return record

    def pay_debts(self, record: StepRecord) -> None:
        """An audit that a step could not have, as when it overflows, is tried again on the next."""
        # L-BFGS clears the gradient of its first closure call, which is the one that is audited.
        applied = record.applied + [b for b in record.all(Backward) if b.discarded]
        self.checks_owed = max(self.checks_owed - record.checked, 0)
        self.lacks_audit = self.lacks_audit and not any(b.audited for b in applied)
        self._audits_tried += 1
        if not applied or any(b.audited or b.audit_failed for b in applied):
            self.audits_owed = max(self.audits_owed - 1, 0)
        elif self._audits_tried >= thresholds.MOST_AUDITS_TRIED:
            self.audits_owed = 0
