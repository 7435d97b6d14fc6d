"""What a rule of the watch is given, and what it may answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from gradaudit.live.fault import Fault
from gradaudit.live.inventory import Inventory
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.watching.events import GradientFates
from gradaudit.watching.step_record import StepRecord


@dataclass(frozen=True)
class Context:
    """What rules may read beyond one record."""

    inventory: Inventory
    fates: GradientFates


@dataclass(frozen=True)
class Covered:
    """Yield it if the report should count this step under "checks that ran"."""

    check: str


@dataclass(frozen=True)
class Note:
    """A line for the report's coverage, which does not change the verdict."""

    text: str


class AuditRequest:
    """Asks for the optimizer's next step to be audited."""


Result = Fault | UncheckedItem | Note | Covered | AuditRequest


class Steps(Enum):
    """The steps that a rule is asked about."""

    AUDITED = auto()  # and applied
    APPLIED = auto()
    ALL = auto()  # also those that a scaler or a guard skips


class Rule:
    """Reads the records of one optimizer and yields results. It changes nothing but itself.

    By default a rule is asked only of audited steps that an optimizer applies. The class variables
    widen that. On an accelerator a watch asks it a step or two late, so that nothing waits.
    """

    covers: ClassVar[str]  # what is "not checked" if the rule raises
    reads: ClassVar[Steps] = Steps.AUDITED
    also_reads_steps_with: ClassVar[tuple[type, ...]] = ()  # these kinds of event
    judges_updates_by_hand: ClassVar[bool] = False
    judges_partitioned_steps: ClassVar[bool] = False  # DeepSpeed's, once they are taken
    is_shared: ClassVar[bool] = False  # one instance reads the records of all optimizers

    def __init__(self, context: Context) -> None:
        self.context = context

    def before_step(self, record: StepRecord) -> Iterable[Result]:
        """Judge a step before the weights move, so that a guard can still hold it back.

        An optimizer that calls others asks more than once for one step.
        """
        return ()

    def after_step(self, record: StepRecord) -> Iterable[Result]:
        """Judge what a step has done. It is called once for each, so this is the place to count."""
        return ()

    def at_end(self, record: StepRecord) -> Iterable[Result]:
        """Judge the events that no step has followed, when the optimizer or the watch has ended."""
        return ()
