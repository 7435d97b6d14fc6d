"""Text files as people save them: any line ending, with or without a byte-order mark."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gradaudit.report.errors import UsageError


@contextmanager
def open_text(path: str | os.PathLike[str], errors: str = "strict") -> Iterator[TextIO]:
    try:
        with Path(path).open("rb") as raw:
            wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", errors)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 or UTF-16 text ({error}); save it as UTF-8"
        ) from None
