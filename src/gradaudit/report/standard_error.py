"""Writes to standard error, from inside someone else's program."""

import os
import sys
from contextlib import suppress
from typing import Any


def tell(text: str) -> None:
    """A full, closed or broken stream loses the text, and does nothing else."""
    stream: Any = sys.stderr
    with suppress(OSError, ValueError, AttributeError):
        if sys.stderr is not sys.__stderr__:
            stream.write(text)
            return
        # Text that is stuck in the stream's buffer at exit would change the exit status to 120.
        remaining = text.encode(stream.encoding, "backslashreplace")
        while remaining:
            remaining = remaining[os.write(stream.fileno(), remaining) :]
