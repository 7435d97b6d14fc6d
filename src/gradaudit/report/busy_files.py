"""Waits for a file that another process has open for a moment.

Windows refuses to replace or delete a file that is being read, and to open one that is being
replaced. The processes of a job do both to each other's reports, and so does a virus scanner.
"""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Half a second in all. A real lack of permission looks the same, and is reported that much later.
_SECONDS_BETWEEN_TRIES = (0.001, 0.003, 0.01, 0.03, 0.06, 0.1, 0.1, 0.2)


def retry_while_busy(action: Callable[[], T]) -> T:
    """Call ``action``, and again for a moment while it raises ``PermissionError``."""
    for seconds in _SECONDS_BETWEEN_TRIES:
        try:
            return action()
        except PermissionError:
            time.sleep(seconds)
    return action()
