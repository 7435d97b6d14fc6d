"""Trainable parameters that no update reaches."""

from collections.abc import Iterable, Iterator
from itertools import chain

from torch.nn.parameter import is_lazy

from gradaudit.live.fault import Fault
from gradaudit.live.tracked import Masks, Tracked
from gradaudit.report.finding import Severity
from gradaudit.watching.rules.rule import Context, Covered, Result, Rule
from gradaudit.watching.step_record import StepRecord


class InNoOptimizer(Fault):
    """No optimizer of this process holds these parameters. In a job, another process's may."""

    def __init__(self, parameters: Iterable[Tracked], step: int | None = None) -> None:
        summary = "{weights} get gradient, but are in no optimizer"
        masks: Masks = dict.fromkeys(parameters)
        super().__init__("never-trained", Severity.WARNING, summary, masks, step=step)


class NeverTrained(Rule):
    """It is shared, since a later stage's optimizer may train what an earlier one has not."""

    covers = "parameters that are never trained"
    judges_updates_by_hand = is_shared = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stale: set[int] = set()  # the keys of copies that a model no longer uses
        # By the number of each optimizer:
        self._first_steps: dict[int, int] = {}
        self._trainable: dict[int, set[int]] = {}  # at its last audited step
        # What optimizers that have ended never trained, each with the first step of that one.
        self._unused: dict[Tracked, int] = {}

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        if record.optimizer is None:
            return
        yield Covered("never-trained")
        reached = record.reached
        outdated = [p for p in record.parameters if p not in reached and _may_be_replaced(p)]
        stale = [p for p in record.in_no_optimizer if any(_replaces(p, old) for old in outdated)]
        if stale:
            self._stale.update(parameter.key for parameter in outdated)
            yield Fault(
                "never-trained",
                Severity.ERROR,
                "the optimizer holds stale copies of {weights}, so the model's own never move",
                dict.fromkeys(stale),
                record.made_at or record.origin,
                advice="build the optimizer after the model has its final parameters",
            )
        keys = {key for backward in record.applied for key in backward.reached}
        if missing := [p for p in record.in_no_optimizer if p.key in keys and p not in stale]:
            yield InNoOptimizer(missing)

    def after_step(self, record: StepRecord) -> Iterable[Result]:
        if record.applied and record.optimizer is not None:
            self._first_steps.setdefault(record.number, record.step)
        trainable = {p.key for p in record.parameters if p.tensor.requires_grad}
        self._trainable[record.number] = trainable
        return ()

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        """Report what never got a gradient, once its model or the run has ended too.

        What is in no optimizer may be a target network, unless it is a whole model that was given.
        """
        inventory = self.context.inventory
        own = self._trainable.pop(record.number, set()) - self._stale
        if (first_step := self._first_steps.pop(record.number, None)) is not None:
            given = map(inventory.parameters_in, inventory.given_models)
            unused_models = [model for model in given if all(map(_is_unused, model))]
            for parameter in chain((p for p in record.parameters if p.key in own), *unused_models):
                self._unused.setdefault(parameter, first_step)
        unused = {p: step for p, step in self._unused.items() if _is_unused(p)}
        final = {p: step for p, step in unused.items() if record.is_the_end or not p.in_model}
        self._unused = {p: step for p, step in unused.items() if p not in final}
        if final:
            summary = "{weights} are trainable, but never got a gradient"
            masks: Masks = dict.fromkeys(final)
            yield Fault("never-trained", Severity.WARNING, summary, masks, step=min(final.values()))


def _may_be_replaced(parameter: Tracked) -> bool:
    """Return whether it is in no model. Master weights are not either, but get a gradient."""
    is_idle = not parameter.ever_reached and parameter.tensor.grad is None
    is_loose = parameter.tensor.requires_grad and not parameter.in_model
    return is_loose and (is_idle or parameter.ever_in_model)


def _replaces(new: Tracked, old: Tracked) -> bool:
    """Return whether it is a copy, or a table or a head that has another number of rows."""
    same_rows = new.tensor.shape[1:] == old.tensor.shape[1:]
    return new.name == old.name or (new.tensor.dim() == old.tensor.dim() and same_rows)


def _is_unused(parameter: Tracked) -> bool:
    tensor = parameter.tensor
    is_trainable = tensor.requires_grad and bool(is_lazy(tensor) or tensor.numel())
    return is_trainable and not parameter.ever_reached and not parameter.ever_stepped
