"""Tells the user's code from gradaudit's own, and keeps our own work from disturbing it."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, TypeVar

from gradaudit.report.failures import raise_if_from_signal_handler
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import interrupts_deferred

T = TypeVar("T")


class Work(Enum):
    """The two kinds of our own work. Each value is the subject of its unchecked item."""

    CHECKS = "the checks of a step"
    AUDIT = "the audit of a step"


class OwnWork:
    """Runs our work so that no hook of ours takes it for the user's, and times it.

    An exception goes to ``on_failure``, and the result is then None. ``on_failure`` must raise
    again what is no ``Exception``, such as a ``KeyboardInterrupt``.
    """

    def __init__(self, on_failure: Callable[[Work, BaseException], None]) -> None:
        self.is_running = False
        self.is_attached = False  # whether our hooks are installed
        self.in_users_backward = False
        self.seconds = 0.0  # that all of it has taken
        self.audit_seconds = 0.0  # the audits' part, since whoever plans them last took it
        self.workspace: Callable[[], AbstractContextManager[None]] | None = None
        self._on_failure = on_failure
        self._process, self._thread = os.getpid(), threading.get_ident()

    def begin_here(self) -> None:
        """Take the calling thread for the one whose code is the user's."""
        self._process, self._thread = os.getpid(), threading.get_ident()

    def is_on(self) -> bool:
        """Return whether our hooks count in this process. A forked one has inherited them."""
        return self.is_attached and os.getpid() == self._process

    def is_users_thread(self) -> bool:
        """Return whether this is the user's thread, or one on which autograd runs its backward."""
        if threading.get_ident() == self._thread:
            return True
        return self.in_users_backward and private.in_backward()

    def is_users_turn(self) -> bool:
        """Return whether the code that runs now is the user's, and can be observed."""
        if self.is_running or not self.is_on() or not self.is_users_thread():
            return False
        return not private.is_capturing()

    def report_failure(self, error: Exception) -> None:
        """Pass on an exception from work of ours that ran outside ``check``."""
        raise_if_from_signal_handler(error)
        self.check(self._on_failure, Work.CHECKS, error)

    def check(self, action: Callable[..., T], *args: Any) -> T | None:
        """Run tensor work that no mode, autocast or autograd may see. It must not change modes."""
        was_running, self.is_running, start = self.is_running, True, time.perf_counter()
        try:
            with private.unobserved():
                if self.workspace is None:
                    return action(*args)
                with self.workspace():
                    return action(*args)
        except BaseException as error:
            self._on_failure(Work.CHECKS, error)
            return None
        finally:
            self.is_running = was_running
            if not was_running:
                self.seconds += time.perf_counter() - start

    def audit(self, action: Callable[..., T], *args: Any) -> T | None:
        """Run work that changes modes, random state or modules. Signals wait until it is over."""
        with interrupts_deferred():
            was_running, self.is_running, start = self.is_running, True, time.perf_counter()
            try:
                return action(*args)
            except BaseException as error:
                self._on_failure(Work.AUDIT, error)
                return None
            finally:
                self.is_running = was_running
                if not was_running:
                    self.count_as_audit(time.perf_counter() - start)

    def count_as_audit(self, seconds: float) -> None:
        self.seconds += seconds
        self.audit_seconds += seconds
