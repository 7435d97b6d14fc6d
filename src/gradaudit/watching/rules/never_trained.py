"""Trainable parameters that no update reaches."""

import math
from collections.abc import Iterator
from itertools import chain

from torch.nn.parameter import is_lazy

from gradaudit.report.finding import Severity
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Masks, Tracked

_IN_NO_OPTIMIZER = "{weights} get gradient, but are in no optimizer"


class NeverTrained(Rule):
    covers = "parameters that are never trained"
    judges_updates_by_hand = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first_step: int | None = None
        self._orphans: dict[Tracked, int] = {}  # each with the step at which it was one
        self._stale: set[int] = set()
        self._trainable: set[int] = set()  # at its last checked step

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        if record.update is None or record.update.optimizer is None:
            return
        self.context.log.covered("never-trained", record.step)
        orphans = self.context.orphans()
        reached = record.reached
        outdated = [p for p in record.parameters if p not in reached and _may_be_replaced(p)]
        stale = [p for p in orphans if any(_replaces(p, old) for old in outdated)]
        if stale:
            self._stale.update(parameter.key for parameter in outdated)
            yield Fault(
                "never-trained",
                Severity.ERROR,
                "the optimizer holds stale copies of {weights}, so the model's own never move",
                dict.fromkeys(stale),
                record.update.made_at or record.update.origin,
                advice="build the optimizer after the model has its final parameters",
            )
        keys = {key for backward in record.applied for key in backward.reached}
        missing = [p for p in orphans if p.key in keys and p not in stale]
        if self.context.ranks is not None:  # another rank may step them, which shows only later
            self._orphans = dict.fromkeys(missing, record.step) | self._orphans
        elif missing:
            yield Fault("never-trained", Severity.WARNING, _IN_NO_OPTIMIZER, dict.fromkeys(missing))

    def after_update(self, record: StepRecord) -> Iterator[Fault]:
        yield from self._orphans_of_all_ranks(before=record.step - 1)
        if (
            self._first_step is None
            and record.applied
            and record.update
            and record.update.optimizer
        ):
            self._first_step = record.step
        self._trainable = {p.key for p in record.parameters if p.tensor.requires_grad}

    def _orphans_of_all_ranks(self, before: float) -> Iterator[Fault]:
        due = {p: step for p, step in self._orphans.items() if step < before}
        self._orphans = {p: step for p, step in self._orphans.items() if p not in due}
        if missing := [p for p in due if p.name not in self.context.stepped_elsewhere]:
            masks: Masks = dict.fromkeys(missing)
            step = min(due.values())
            yield Fault("never-trained", Severity.WARNING, _IN_NO_OPTIMIZER, masks, step=step)

    def at_end(self, record: StepRecord) -> Iterator[Fault]:
        """A later stage may yet train what this one has not, so the verdict waits for the model's
        end. What is in no optimizer may be a target network, unless it is a model of its own.
        """
        yield from self._orphans_of_all_ranks(before=math.inf)
        context, own = self.context, self._trainable - self._stale
        if self._first_step is not None:
            given = map(context.inventory.parameters_in, context.inventory.given_models)
            unused_models = [model for model in given if all(map(_is_unused, model))]
            for parameter in chain((p for p in record.parameters if p.key in own), *unused_models):
                context.unused.setdefault(parameter, self._first_step)
        context.unused = {p: step for p, step in context.unused.items() if _is_unused(p)}
        final = {p: n for p, n in context.unused.items() if context.has_ended or not p.in_model}
        if final:
            context.unused = {p: step for p, step in context.unused.items() if p not in final}
            summary = "{weights} are trainable, but never got a gradient"
            masks: Masks = dict.fromkeys(final)
            yield Fault("never-trained", Severity.WARNING, summary, masks, step=min(final.values()))


def _may_be_replaced(parameter: Tracked) -> bool:
    """Master weights are in no model either, but they are handed a gradient."""
    is_idle = not parameter.ever_reached and parameter.tensor.grad is None
    is_loose = parameter.tensor.requires_grad and not parameter.in_model
    return is_loose and (is_idle or parameter.ever_in_model)


def _replaces(new: Tracked, old: Tracked) -> bool:
    """A copy, or a table or a head that has another number of rows."""
    same_rows = new.tensor.shape[1:] == old.tensor.shape[1:]
    return new.name == old.name or (new.tensor.dim() == old.tensor.dim() and same_rows)


def _is_unused(parameter: Tracked) -> bool:
    tensor = parameter.tensor
    is_trainable = tensor.requires_grad and bool(is_lazy(tensor) or tensor.numel())
    return is_trainable and not parameter.ever_reached and not parameter.ever_stepped
