"""The pictures on the page, as data that its template can place."""

import base64
import math
import struct
import zlib
from collections.abc import Sequence

_BLANK = (238, 240, 244)
# From faint to strong. Red is kept for findings: that a weight moves is no fault.
_RAMPS = {"fault": ((253, 208, 162), (166, 28, 14)), "movement": ((198, 219, 239), (33, 102, 172))}
_LONGEST_SIDE = 256  # above that of any picture that gradaudit makes; a saved report may be edited
_DECADES = 8  # below 100%, on the scale of a comparison; one more lies above


def heat_image(cells: Sequence[Sequence[float]], ramp: str = "fault") -> str:
    """A PNG with one pixel for each cell, as a data URI."""
    cells = [row[:_LONGEST_SIDE] for row in cells[:_LONGEST_SIDE]]
    width = max(map(len, cells), default=0) or 1
    lines = [[*row, *[0.0] * (width - len(row))] for row in cells or [[]]]
    pixels = b"".join(b"\0" + bytes(map(_level, row)) for row in lines)
    chunks = [
        (b"IHDR", struct.pack(">IIBBBBB", width, len(lines), 8, 3, 0, 0, 0)),
        (b"PLTE", _palette(max(pixels), *_RAMPS[ramp])),
        (b"IDAT", zlib.compress(pixels)),
        (b"IEND", b""),
    ]
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _level(cell: float) -> int:
    """Only zero is blank."""
    return math.ceil(255 * min(cell, 1)) if cell > 0 else 0


def _palette(last: int, faint: Sequence[int], strong: Sequence[int]) -> bytes:
    ramp = (
        round(a + (b - a) * n / 255)
        for n in range(1, last + 1)
        for a, b in zip(faint, strong, strict=True)
    )
    return bytes([*_BLANK, *ramp])


def on_log_scale(share: float | None) -> float:
    """Return a share's place from 0 to 100. None, for what is not finite, lies at the far end."""
    if share is None:
        return 100.0
    place = (math.log10(share) + _DECADES) / (_DECADES + 1) if share > 0 else 0.0
    return round(100 * min(max(place, 0.0), 1.0), 1)


def polyline(steps: Sequence[int], values: Sequence[float], last_step: int) -> str:
    """Points in a box of 100 by 30. A single point becomes a dot."""
    low, high = min(values, default=0.0), max(values, default=0.0)
    heights = [(value - low) / (high - low) if high > low else 0.5 for value in values]
    points = [
        f"{100 * step / max(last_step, 1):.2f},{27 - 24 * height:.2f}"
        for step, height in zip(steps, heights, strict=False)
    ]
    return " ".join(points * 2 if len(points) == 1 else points)
