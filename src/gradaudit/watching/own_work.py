"""Sets gradaudit's own work apart from the user's: unheard, timed, and unable to stop the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gradaudit.report.unchecked import Unchecked
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import interrupts_deferred
from gradaudit.watching.schedule import Schedule


class OwnWork:
    """A failure in any of these blocks becomes an unchecked item."""

    def __init__(
        self,
        unchecked: Unchecked,
        schedule: Schedule,
        step: Callable[[], int],
        start_afresh: Callable[[], None],
        workspace: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.busy = False
        self.sampled = False  # only the checks of a sampled step count toward their budget
        self._unchecked, self._schedule = unchecked, schedule
        self._step, self._start_afresh = step, start_afresh
        self._workspace = workspace

    @contextmanager
    def checks(self) -> Iterator[None]:
        """If they stop halfway, the copies that they keep are dropped: stale ones would accuse."""
        was_busy, self.busy, start = self.busy, True, time.perf_counter()
        try:
            with private.unobserved(), self._workspace():
                try:
                    yield
                except BaseException:
                    self._start_afresh()
                    raise
        except Exception as error:
            self._unchecked.mark_failure("the checks of a step", error, self._step())
        finally:
            self.busy = was_busy
            if not was_busy and self.sampled:
                self._schedule.spent(time.perf_counter() - start, on_audit=False)

    @contextmanager
    def audit(self) -> Iterator[None]:
        """An audit changes modes, random state and modules, which Ctrl-C must not strand."""
        with interrupts_deferred():
            was_busy, self.busy, start = self.busy, True, time.perf_counter()
            try:
                yield
            except Exception as error:
                self._unchecked.mark_failure("the audit of a step", error, self._step())
            finally:
                self.busy = was_busy
                if not was_busy:
                    self._schedule.spent(time.perf_counter() - start, on_audit=True)
