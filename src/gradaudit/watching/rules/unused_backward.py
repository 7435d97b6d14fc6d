"""Accounts for every backward: those that lead to no step leave the run inconclusive."""

import weakref
from collections.abc import Iterable

from gradaudit.numerics import thresholds
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Tracked, weights_sample


class UnusedBackward(Rule):
    covers = "backward calls that lead to no step"
    reads_every_step = True
    judges_updates_by_hand = True
    judges_partitioned_steps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._most_in_a_step = 0
        self._training_sites: set[object] = set()
        # Without an optimizer, only their moving shows that weights are trained.
        self._unmoved: weakref.WeakKeyDictionary[Tracked, tuple[int, events.Backward]]
        self._unmoved = weakref.WeakKeyDictionary()

    def after_update(self, record: StepRecord) -> Iterable[Fault]:
        assert record.update is not None
        backwards = record.all(events.Backward)
        if record.update.optimizer is None:
            self._follow_by_hand(record, backwards[-1])
        elif record.checked:
            self._training_sites.update(backward.site for backward in backwards)
        self._most_in_a_step = max(self._most_in_a_step, len(backwards))
        return ()

    def at_end(self, record: StepRecord) -> Iterable[Fault]:
        self._note_moves(list(self._unmoved))
        for parameter, (_, backward) in self._unmoved.items():
            if not parameter.ever_stepped:
                self._mark(backward, "nothing has moved the weights that they reach")
        backwards = record.all(events.Backward)
        if backwards and not any(parameter.ever_stepped for parameter in record.reached):
            self._mark(backwards[0], "their optimizer has never stepped")
            return ()
        unused = [backward for backward in backwards if not backward.served]
        of_the_loop = [backward for backward in unused if backward.site in self._training_sites]
        # The end of an epoch may leave part of a step, and a scaler by hand may skip a few.
        if len(of_the_loop) > thresholds.STEPS_THAT_MAKE_A_HABIT * self._most_in_a_step:
            self._mark(of_the_loop[0], "their optimizer has stopped stepping")
        elif unused:
            self.context.log.note(
                f"no step followed the last backward{unused[-1].origin.at_line()}"
            )
        return ()

    def _follow_by_hand(self, record: StepRecord, backward: events.Backward) -> None:
        self._note_moves([p for p in record.parameters if p in self._unmoved])
        if any(parameter.ever_stepped for parameter in record.parameters):
            return
        sample = weights_sample(record.parameters)
        for parameter in record.parameters:
            self._unmoved.setdefault(parameter, (sample[parameter.key], backward))

    def _note_moves(self, parameters: list[Tracked]) -> None:
        sample = weights_sample(parameters)
        moved = {self._unmoved[p][1] for p in parameters if sample[p.key] != self._unmoved[p][0]}
        for parameter, (_, backward) in list(self._unmoved.items()):
            if backward in moved:
                if not parameter.ever_stepped:
                    self.context.log.note(
                        "the updates of weights that no optimizer holds were trusted"
                    )
                parameter.ever_stepped = True
                del self._unmoved[parameter]

    def _mark(self, backward: events.Backward, why: str) -> None:
        item = f"backward calls{backward.origin.at_line()} that lead to no step: {why}"
        self.context.log.unchecked.mark(item, backward.step)
