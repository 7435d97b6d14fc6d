"""What the callbacks of all frameworks share."""

from typing import Any

from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report
from gradaudit.watching.session import Watch, watch


class WatchingCallback:
    """Takes the keyword arguments of ``gradaudit.watch``."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._watch: Watch | None = None

    @property
    def report(self) -> Report:
        if self._watch is None:
            raise UsageError("there is no report before training has begun")
        return self._watch.report

    def _start(self, model: Any, optimizers: Any, first_step: int) -> None:
        self._stop(RuntimeError)  # a run that crashed, if any
        self._watch = watch(model, optimizers, **self._options)._start(first_step)

    def _stop(self, failure: type[BaseException] | None = None) -> None:
        if self._watch is not None:
            self._watch.__exit__(failure)
