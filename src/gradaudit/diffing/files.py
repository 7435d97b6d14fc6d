"""Weight files, read a few rows at a time. No code in a file is ever run."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics.tensors import dense
from gradaudit.report.errors import UsageError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CHUNK_ELEMENTS = 2**20
_BYTES_PER_MAPPING = 2**26
_LARGEST_HEADER = 100 * 2**20
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net", "weights")


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read. ``rows(start, stop)`` slices its first dimension."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Callable[[int, int], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        return Stored(tuple(tensor.shape), tensor.dtype, partial(_slice, tensor))

    @property
    def length(self) -> int:
        return self.shape[0] if self.shape else 1

    def whole(self) -> Tensor:
        return self.rows(0, self.length)


def paired_rows(before: Stored, after: Stored) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The rows that both have, as tables in a dtype that can hold either."""
    width, length = math.prod(after.shape[1:]), min(before.length, after.length)
    dtypes = (before.dtype, after.dtype)
    wide = torch.float64 if torch.float64 in dtypes or torch.int64 in dtypes else torch.float32
    wide = torch.complex128 if any(dtype.is_complex for dtype in dtypes) else wide
    step = max(1, _CHUNK_ELEMENTS // max(width, 1))
    for start in range(0, length if width else 0, step):
        stop = min(start + step, length)
        old, new = (t.rows(start, stop).to(wide).reshape(-1, width) for t in (before, after))
        yield start, old, new


def read_file(path: Path) -> dict[str, Stored]:
    """The format is told from the first bytes, not from the name."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if start[8:9] == b"{":
        return _safetensors(path)
    if start.startswith((b"PK", b"\x80")):
        return _TorchFile(path, zipped=start.startswith(b"PK")).tensors()
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    what = "is not a safetensors file or a PyTorch state dict" if start else "is empty"
    raise UsageError(f"{path} {what}")


def state_dict_in(content: object, source: object) -> dict[str, Tensor]:
    """The weights, from beside an optimizer's state or inside a training checkpoint."""
    while isinstance(content, Mapping):
        nest = next((key for key in _NESTS if isinstance(content.get(key), Mapping)), None)
        if nest is None:
            if tensors := {str(k): v for k, v in content.items() if isinstance(v, Tensor)}:
                return tensors
            break
        content = content[nest]
    found = f"keys {list(content)[:5]}" if isinstance(content, Mapping) else type(content).__name__
    raise UsageError(f"{source} holds no state dict (found {found})")


def _slice(tensor: Tensor, start: int, stop: int) -> Tensor:
    tensor = tensor.detach().dequantize() if tensor.is_quantized else dense(tensor.detach())
    return tensor.reshape(tensor.shape or (1,))[start:stop].to("cpu", copy=True)


def _safetensors(path: Path) -> dict[str, Stored]:
    """By plain reads: the library maps the file, and every page touched would count as ours."""
    size, tensors = path.stat().st_size, {}
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _LARGEST_HEADER):
            raise UsageError(f"{path} is truncated or damaged: its header is longer than the file")
        header = file.read(length)
    try:
        entries = {k: v for k, v in json.loads(header).items() if k != "__metadata__"}
        for name, entry in entries.items():
            shape, (start, stop) = tuple(map(int, entry["shape"])), entry["data_offsets"]
            dtype = _DTYPES[entry["dtype"]]
            if min((start, *shape)) < 0 or stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the size of {name} does not fit its shape")
            tensors[name] = Stored(
                shape, dtype, partial(_read, path, 8 + length + start, shape, dtype)
            )
        end = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} has a damaged or unsupported header: {error!r}") from None
    if end > size:
        raise UsageError(f"{path} is truncated: it has {size:,} of {end:,} bytes")
    return tensors


def _read(
    path: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype, start: int, stop: int
) -> Tensor:
    row = math.prod(shape[1:]) * dtype.itemsize
    raw = torch.empty((stop - start) * row, dtype=torch.uint8, device="cpu")
    with path.open("rb") as file:
        file.seek(offset + start * row)
        if file.readinto(memoryview(raw.numpy())) != len(raw):  # type: ignore[arg-type]
            raise UsageError(f"{path} was truncated while it was being read")
    return raw.view(dtype).view(stop - start, *shape[1:])


class _TorchFile:
    """Maps the file afresh now and then, which hands back the pages that were read."""

    def __init__(self, path: Path, zipped: bool) -> None:
        if zipped and not zipfile.is_zipfile(path):
            raise UsageError(f"{path} is truncated: the end of its archive is missing")
        self._path, self._zipped, self._bytes = path, zipped, 0
        self._state = self._load()

    def tensors(self) -> dict[str, Stored]:
        return {
            n: Stored(tuple(t.shape), t.dtype, partial(self._rows, n))
            for n, t in self._state.items()
        }

    def _rows(self, name: str, start: int, stop: int) -> Tensor:
        rows = _slice(self._state[name], start, stop)
        self._bytes += rows.nbytes
        if self._zipped and self._bytes > _BYTES_PER_MAPPING:
            self._state, self._bytes = self._load(), 0
        return rows

    def _load(self) -> dict[str, Tensor]:
        try:
            content: Any = torch.load(self._path, "cpu", weights_only=True, mmap=self._zipped)
        except pickle.UnpicklingError:
            raise UsageError(
                f"{self._path} holds more than tensors, or is damaged; loading it could run code. "
                "Save model.state_dict() alone, or use safetensors"
            ) from None
        except Exception as error:
            raise UsageError(
                f"{self._path} is truncated or is no PyTorch checkpoint: {error}"
            ) from None
        return state_dict_in(content, self._path)
