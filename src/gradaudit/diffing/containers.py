"""Opens a data file as a stream: unpacked if it is compressed, refused if it is binary.

The first bytes decide, not the name: pandas calls a Parquet file ``data.parquet.gzip``.
"""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, TextIO

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import open_bytes

TOO_LONG = f"is longer than the limit of {thresholds.LONGEST_RECORD:,} characters"
_BYTES_INSPECTED = 4096  # binary data has a zero byte among so many, and text has none
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
_DECOMPRESSORS: dict[bytes, Callable[[BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
_PARQUET = rb"PAR1\x15"
_EXPORT = "export its data as Parquet, JSON Lines or CSV"
# What a file is, and what to do with it, by its first bytes. The first match counts.
_BINARY_FILES = {
    _PARQUET: "a Parquet file; give it with --data",
    rb"PK\x03\x04": f"a zip archive, as an Excel or PyTorch file is too; unpack it, or {_EXPORT}",
    rb".{257}ustar *\0": "a tar archive; unpack it",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it",
    rb"\x1f\x8b": "compressed twice; unpack it",
    rb"ARROW1\0|\xff\xff\xff\xff": f"an Arrow file; {_EXPORT}",
    rb"\x93NUMPY": f"a NumPy array; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle; {_EXPORT}",
    rb"SQLite format 3\0": f"an SQLite database; {_EXPORT}",
    rb"%PDF-": "a PDF document; extract its text",
    rb".*\0": "not text: it holds zero bytes, as binary data and UTF-16 without its mark do",
}


@contextmanager
def open_unpacked(path: Path) -> Iterator[BufferedReader]:
    with ExitStack() as stack:
        stream = stack.enter_context(open_bytes(path))
        unpack = next((f for start, f in _DECOMPRESSORS.items() if _begins(stream, start)), None)
        if unpack is None:
            yield stream
            return
        try:
            yield stack.enter_context(BufferedReader(unpack(stream)))
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise UsageError(
                f"cannot unpack {path}, which is damaged or cut short: {error}"
            ) from None


def format_suffix(path: Path) -> str:
    """Return the suffix that names the format, as ``.jsonl`` in ``train.jsonl.gz``."""
    is_packed = path.suffix.lower() in _COMPRESSED_SUFFIXES
    return (Path(path.stem) if is_packed else path).suffix.lower()


def is_parquet(stream: BufferedReader) -> bool:
    return _begins(stream, _PARQUET)


def require_text(stream: BufferedReader, path: Path) -> None:
    """Raise an error that says what the file is, if it is binary."""
    if stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return
    for start, kind in _BINARY_FILES.items():
        if _begins(stream, start):
            raise UsageError(f"{path} is {kind}")


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    number = 0
    while line := file.readline(thresholds.LONGEST_RECORD + 1):
        number += 1
        if "\0" in line and number == 1:
            raise UsageError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8")
        if len(line) > thresholds.LONGEST_RECORD:
            raise UsageError(f"{path}, line {number} {TOO_LONG}")
        yield line


def _begins(stream: BufferedReader, pattern: bytes) -> bool:
    return bool(re.match(pattern, stream.peek(_BYTES_INSPECTED)[:_BYTES_INSPECTED], re.DOTALL))
