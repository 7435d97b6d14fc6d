"""The loss and the audits over a whole run, in a bounded number of points."""

import math

from gradaudit.report.report import Timeline
from gradaudit.watching.step_record import StepRecord

_MOST_POINTS = 256


class TimelineLog:
    """Each point is the highest loss of a stretch of steps, so that no spike is thinned away."""

    def __init__(self) -> None:
        self._stretch, self._last_step = 1, -1
        self._losses: dict[int, tuple[float, int]] = {}  # by stretch, with the step
        self._audits: list[int] = []

    def add_step(self, record: StepRecord) -> None:
        """Enter a step's loss. Of several optimizers, the first one's counts."""
        if record.step > self._last_step and (loss := record.loss) is not None:
            self._last_step = record.step
            self._enter(loss if math.isfinite(loss) else math.inf, record.step)
            if len(self._losses) > _MOST_POINTS:
                points, self._losses, self._stretch = self._losses.values(), {}, 2 * self._stretch
                for point in points:
                    self._enter(*point)

    def add_audit(self, step: int) -> None:
        if not self._audits or self._audits[-1] // self._stretch != step // self._stretch:
            self._audits.append(step)
        if len(self._audits) > 2 * _MOST_POINTS:
            self._audits = list({each // self._stretch: each for each in self._audits}.values())

    def as_timeline(self) -> Timeline:
        points = self._losses.values()
        losses = [(step, loss if math.isfinite(loss) else None) for loss, step in points]
        return Timeline(losses, [*self._audits])

    def _enter(self, loss: float, step: int) -> None:
        stretch = step // self._stretch
        if stretch not in self._losses or loss > self._losses[stretch][0]:
            self._losses[stretch] = loss, step
