"""Writes to standard error, from inside someone else's program."""

import sys
from contextlib import suppress
from typing import Any

from gradaudit.report.home_folder import with_tilde


def tell(text: str) -> None:
    """Write the text, less the home folder. A full, closed or broken stream only loses it."""
    text = with_tilde(text)
    stream: Any = sys.stderr
    with suppress(OSError, ValueError, AttributeError):
        if sys.stderr is not sys.__stderr__:
            stream.write(text)
            return
        # Text that is stuck in the stream's buffer at exit would change the exit status to 120.
        # Windows' console shows UTF-8 only through the raw stream, and not through its descriptor.
        raw = getattr(stream.buffer, "raw", stream.buffer)
        remaining = text.encode(stream.encoding, "backslashreplace")
        while remaining and (written := raw.write(remaining)):
            remaining = remaining[written:]
