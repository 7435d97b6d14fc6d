"""Every rule of the watch, and which of them are asked about a step."""

from typing import Literal

from gradaudit.watching.rules.discarded_batch import DiscardedBatch
from gradaudit.watching.rules.frozen_moved import FrozenMoved
from gradaudit.watching.rules.gradient_changed import GradientChanged
from gradaudit.watching.rules.idle_rows import IdleRows
from gradaudit.watching.rules.lost_update import LostUpdate
from gradaudit.watching.rules.misplaced_clip import MisplacedClip
from gradaudit.watching.rules.never_trained import NeverTrained
from gradaudit.watching.rules.non_finite import NonFinite
from gradaudit.watching.rules.repeated_update import RepeatedUpdate
from gradaudit.watching.rules.rule import Context, Rule, Steps
from gradaudit.watching.rules.scale_not_removed import ScaleNotRemoved
from gradaudit.watching.rules.stale_weights import StaleWeights
from gradaudit.watching.rules.state_lost import StateLost
from gradaudit.watching.rules.uneven_mean import UnevenMean
from gradaudit.watching.rules.untrained_term import UntrainedTerm
from gradaudit.watching.rules.unused_backward import UnusedBackward
from gradaudit.watching.rules.weights_changed import WeightsChanged
from gradaudit.watching.rules.wrong_update import WrongUpdate
from gradaudit.watching.rules.zero_gradient import ZeroGradient
from gradaudit.watching.step_record import Outcome, StepRecord

Moment = Literal["before_step", "after_step", "at_end"]

# The order is only that of reports.
RULES: tuple[type[Rule], ...] = (
    NonFinite,
    GradientChanged,
    WeightsChanged,
    RepeatedUpdate,
    DiscardedBatch,
    StaleWeights,
    WrongUpdate,
    NeverTrained,
    IdleRows,
    UnevenMean,
    MisplacedClip,
    ScaleNotRemoved,
    FrozenMoved,
    StateLost,
    UntrainedTerm,
    LostUpdate,
    ZeroGradient,
    UnusedBackward,
)


class Rules:
    """The instances of the rules: a set for each optimizer, and those that all of them share."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._shared = {kind: kind(context) for kind in RULES if kind.is_shared}
        self._by_optimizer: dict[int, list[Rule]] = {}
        self._chosen: dict[tuple[int, Moment, bool, bool, frozenset[type]], list[Rule]] = {}

    def for_record(self, record: StepRecord, moment: Moment) -> list[Rule]:
        """Return the rules to ask. At its end, an optimizer's own are forgotten."""
        if record.number not in self._by_optimizer:
            self._by_optimizer[record.number] = self._new_rules(record)
        if moment == "at_end":
            self._chosen = {
                key: own for key, own in self._chosen.items() if key[0] != record.number
            }
            return self._by_optimizer.pop(record.number)
        is_applied, kinds = record.outcome is Outcome.APPLIED, frozenset(map(type, record.events))
        key = record.number, moment, is_applied, record.is_audited, kinds
        if key not in self._chosen:
            steps = {Steps.ALL}
            if is_applied:
                steps = set(Steps) if record.is_audited else {Steps.ALL, Steps.APPLIED}
            self._chosen[key] = [
                rule
                for rule in self._by_optimizer[record.number]
                if rule.reads in steps or not kinds.isdisjoint(rule.also_reads_steps_with)
                if getattr(type(rule), moment) is not getattr(Rule, moment)
            ]
        return self._chosen[key]

    def _new_rules(self, record: StepRecord) -> list[Rule]:
        return [
            self._shared.get(kind) or kind(self._context)
            for kind in RULES
            if kind.judges_updates_by_hand or not record.is_by_hand
            if kind.judges_partitioned_steps or not record.is_partitioned
        ]
