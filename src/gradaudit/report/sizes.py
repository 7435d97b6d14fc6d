"""Reads a size in bytes. The command does so before the script has imported torch."""

import re
from contextlib import suppress

from gradaudit.report.errors import UsageError

_KILO, _KIBI = 1000, 1024


def parse_size(size: object) -> int | None:
    """Bytes, from a number or from text such as "4GB" or "512 MiB"."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d[\d.e+]*)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    with suppress(ValueError, OverflowError):
        if match:
            unit = (_KIBI if match[3] else _KILO) ** (" kmgt".index(match[2] or " "))
            if (count := int(float(match[1]) * unit)) > 0:
                return count
    raise UsageError(f'max_memory must be a number of bytes or a size such as "4GB", not {size!r}')
