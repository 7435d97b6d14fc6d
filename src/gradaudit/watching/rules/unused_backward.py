"""Accounts for every backward: those that lead to no step leave the run inconclusive."""

from collections.abc import Iterable, Iterator

from gradaudit.numerics import thresholds
from gradaudit.watching.events import Backward
from gradaudit.watching.rules.rule import Context, Note, Result, Rule, Steps
from gradaudit.watching.step_record import StepRecord


class UnusedBackward(Rule):
    covers = "backward calls that lead to no step"
    reads = Steps.ALL
    judges_partitioned_steps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._most_in_a_step = 0
        self._training_sites: set[object] = set()

    def after_step(self, record: StepRecord) -> Iterable[Result]:
        backwards = record.all(Backward)
        if record.is_audited:
            self._training_sites.update(backward.site for backward in backwards)
        self._most_in_a_step = max(self._most_in_a_step, len(backwards))
        return ()

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        backwards = record.all(Backward)
        if backwards and not any(parameter.ever_stepped for parameter in record.reached):
            yield backwards[0].without_a_step("their optimizer has never stepped")
            return
        unused = [each for each in backwards if not self.context.fates.came_to_a_step(each)]
        of_the_loop = [backward for backward in unused if backward.site in self._training_sites]
        # The end of an epoch may leave part of a step, and a scaler by hand may skip a few.
        if len(of_the_loop) > thresholds.STEPS_THAT_MAKE_A_HABIT * self._most_in_a_step:
            yield of_the_loop[0].without_a_step("their optimizer has stopped stepping")
        elif unused:
            yield Note(f"no step followed the last backward{unused[-1].origin.at_line()}")
