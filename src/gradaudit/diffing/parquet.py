"""The rows of a Parquet file, read in small batches through the optional library pyarrow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gradaudit.report.errors import UsageError

_ROWS_AT_ONCE = 64  # a row may be a whole document
_BYTES_AT_ONCE = 2**20  # without a buffer, pyarrow reads all of a group of rows


def parquet_rows(stream: BinaryIO, path: Path) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise UsageError(
            f"{path} is a Parquet file, which needs pyarrow, from the extra huggingface"
        ) from None
    try:
        file = ParquetFile(stream, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
        # Times hold no tokens, and Python cannot represent all of them.
        names = [field.name for field in file.schema_arrow if not pa.types.is_temporal(field.type)]
        for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            yield from batch.select(names).to_pylist()
    except (pa.ArrowException, OSError, OverflowError, ValueError) as error:
        raise UsageError(f"cannot read the Parquet file {path}: {error}") from None
