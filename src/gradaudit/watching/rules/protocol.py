"""What every rule of the watch looks like."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from gradaudit.watching.fault import Fault
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.ranks.job import Ranks
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Tracked


@dataclass
class Context:
    """What lies beyond one record. Rules use the log for coverage, notes and unchecked items."""

    inventory: Inventory
    log: RunLog
    orphans: Callable[[], list[Tracked]]  # with a gradient, and in no optimizer
    ranks: Ranks | None = None
    stops_bad_steps: bool = False  # then what can be known before the update must be
    has_ended: bool = False
    stepped_elsewhere: set[str] = field(default_factory=set)  # the names that other ranks step
    # Parameters that their optimizer never trained, with its first step.
    unused: dict[Tracked, int] = field(default_factory=dict)


class Rule:
    """Reads the records of one optimizer, and yields faults. Each phase has its own instance."""

    covers: ClassVar[str]  # for the unchecked item, if it fails
    reads_every_step: ClassVar[bool] = False  # else only checked ones that no scaler has skipped
    judges_updates_by_hand: ClassVar[bool] = False
    judges_partitioned_steps: ClassVar[bool] = False  # DeepSpeed's; it is asked after them

    def __init__(self, context: Context) -> None:
        self.context = context

    def before_update(self, record: StepRecord) -> Iterable[Fault]:
        """The weights have not moved yet. Nested optimizers ask more than once for one record."""
        return ()

    def after_update(self, record: StepRecord) -> Iterable[Fault]:
        """Called once for each record, so this is the place to count."""
        return ()

    def at_end(self, record: StepRecord) -> Iterable[Fault]:
        """The optimizer or the watch has ended. No step has followed the record's events."""
        return ()
