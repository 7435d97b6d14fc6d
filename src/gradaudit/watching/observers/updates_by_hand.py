"""Finds out whether weights that no optimizer holds are trained. Only their moving shows it."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gradaudit.live.tracked import Tracked, weights_sample
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.watching.events import Backward
from gradaudit.watching.run_log import RunLog


class UpdatesByHand:
    def __init__(self, log: RunLog) -> None:
        self._log = log
        # Each with its weights' sample at the first backward that reached it.
        self._unmoved: WeakKeyDictionary[Tracked, tuple[int, Backward]] = WeakKeyDictionary()

    def after_backward(self, parameters: Sequence[Tracked], backwards: list[Backward]) -> None:
        self._note_moves([parameter for parameter in parameters if parameter in self._unmoved])
        if backwards and not any(parameter.ever_stepped for parameter in parameters):
            sample = weights_sample(parameters)
            for parameter in parameters:
                self._unmoved.setdefault(parameter, (sample[parameter.key], backwards[-1]))

    def never_moved(self) -> list[UncheckedItem]:
        self._note_moves(list(self._unmoved))
        idle = [backward for p, (_, backward) in self._unmoved.items() if not p.ever_stepped]
        why = "nothing has moved the weights that they reach"
        return [backward.without_a_step(why) for backward in idle]

    def _note_moves(self, parameters: list[Tracked]) -> None:
        """Take all parameters of a backward for trained, once any of them has moved."""
        sample = weights_sample(parameters)
        moved = {self._unmoved[p][1] for p in parameters if sample[p.key] != self._unmoved[p][0]}
        for parameter, (_, backward) in list(self._unmoved.items()):
            if backward in moved:
                if not parameter.ever_stepped:
                    self._log.note("the updates of weights that no optimizer holds were trusted")
                parameter.ever_stepped = True
                del self._unmoved[parameter]
