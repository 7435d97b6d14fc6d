"""Weight files, of which only a small part is in memory at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gradaudit.diffing.pickles import TorchFile, Unread, new_surveyor, tensors_in
from gradaudit.diffing.stored import Stored, require_within_limits, slice_rows, stored_tensors
from gradaudit.diffing.worker import Worker
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError

BYTES_PER_MAPPING = 2**26  # pages of a file count as ours until it is mapped afresh

View = Callable[[str], Tensor]
"""Gives a tensor of a mapped file by name, without reading it."""


def read_files(paths: Sequence[Path], label: str, notes: list[str]) -> dict[str, Stored]:
    """The tensors of one file, or of the shards of one checkpoint."""
    mapping = _Mapping()
    tensors: dict[str, Stored] = {}
    with new_surveyor() as surveyor:
        for path in paths:
            state, reopen = _open(path, surveyor, notes)
            tensors |= stored_tensors(state, path, partial(mapping.store, reopen))
    require_within_limits(tensors, sum(path.stat().st_size for path in paths), label)
    return tensors


class _Mapping:
    """Keeps one file mapped, and maps it afresh now and then, which hands back the pages read."""

    def __init__(self) -> None:
        self._reopen: Callable[[], View] | None = None
        self._view: View
        self._bytes = 0

    def store(self, reopen: Callable[[], View], name: str, tensor: Tensor) -> Stored:
        return replace(Stored.of(tensor), rows=partial(self._rows, reopen, name))

    def _rows(self, reopen: Callable[[], View], name: str, start: int, stop: int) -> Tensor:
        if reopen is not self._reopen or self._bytes > BYTES_PER_MAPPING:
            self._view, self._reopen, self._bytes = reopen(), reopen, 0
        rows = slice_rows(self._view(name), start, stop)
        self._bytes += rows.nbytes
        return rows


def _open(
    path: Path, surveyor: Worker, notes: list[str]
) -> tuple[dict[str, Tensor], Callable[[], View]]:
    """The format is told from the first bytes, not from the name."""
    start = _first_bytes(path)
    if start[8:9] == b"{":
        return _safetensors(path), partial(_map_safetensors, path)
    if start.startswith((b"PK", b"\x80")):
        file = TorchFile(path, start.startswith(b"PK"), surveyor)
        content = file.load()
        state = tensors_in(content)
        unread = [k for k, v in content.items() if isinstance(k, str) and isinstance(v, Unread)]
        if unread:
            notes.append(f"objects in {path} that are no tensors were not read: {unread[:4]}")
        if file.is_mapped:
            return state, lambda: tensors_in(file.load()).__getitem__
        return state, lambda: state.__getitem__
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    what = "is not a safetensors file or a PyTorch state dict" if start else "is empty"
    raise UsageError(f"{path} {what}")


def _first_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a pipe, a device or a folder, not a file of weights")
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _safetensors(path: Path) -> dict[str, Tensor]:
    try:
        file: Any = safe_open(path, "pt")
        names = file.offset_keys()
        return {name: file.get_tensor(name) for name in names[: thresholds.MOST_TENSORS + 1]}
    except (SafetensorError, RuntimeError, TypeError, OSError) as error:
        raise UsageError(f"{path} is truncated, damaged or unsupported: {error}") from None


def _map_safetensors(path: Path) -> View:
    try:
        view: View = safe_open(path, "pt").get_tensor
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} changed while it was being read: {error}") from None
    return view
