"""What the callbacks of all frameworks share."""

from functools import partial
from typing import Any

from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report
from gradaudit.watching.options import Action, parse_action
from gradaudit.watching.session import Watch, guard, watch


class WatchingCallback:
    """Takes the keyword arguments of ``gradaudit.watch``. ``guard`` makes it a guard's action."""

    def __init__(self, *, guard: Action | None = None, **options: Any) -> None:
        self._action, self._options = None if guard is None else parse_action(guard), options
        self._watch: Watch | None = None

    @property
    def report(self) -> Report:
        if self._watch is None:
            raise UsageError("there is no report before training has begun")
        return self._watch.report

    def _start(self, model: Any, optimizers: Any, first_step: int) -> None:
        self._stop(RuntimeError)  # a run that crashed, if any
        begin = watch if self._action is None else partial(guard, action=self._action)
        self._watch = begin(model, optimizers, **self._options)._start(first_step)

    def _stop(self, failure: type[BaseException] | None = None) -> None:
        if self._watch is not None:
            self._watch.__exit__(failure)
