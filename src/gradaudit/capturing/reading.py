"""Reads the files of a captured step, and refuses a folder that is damaged or is something else."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor

from gradaudit.capturing.manifest import (
    FORMAT,
    FORMAT_VERSION,
    MANIFEST_NAME,
    TENSORS_SUFFIX,
    Manifest,
    TensorEntry,
    manifest_name,
)
from gradaudit.capturing.values import decode
from gradaudit.capturing.writing import DRAFT_SUFFIX
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import raise_if_out_of_memory
from gradaudit.report.finding import some_of
from gradaudit.report.storage import require_version
from gradaudit.report.text_files import read_json
from gradaudit.torch_api.distributed import window_of


def ranks_in(folder: Path) -> list[int]:
    """Return the ranks that have left a manifest. There is at least one."""
    if folder.name.endswith(DRAFT_SUFFIX):
        raise UsageError(f"{folder} is a capture that was cut short; delete it")
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot read a captured step from {folder}: {error.strerror}") from None
    ranks = sorted(int(match[1]) for name in names if (match := MANIFEST_NAME.fullmatch(name)))
    if not ranks:
        steps = some_of(name for name in names if name.startswith("step-"))
        hint = f"give one of the steps in it: {steps}" if steps else f"it has no {manifest_name(0)}"
        raise UsageError(f"{folder} is not a captured step; {hint}")
    return ranks


class StepFiles:
    """One rank's view of a captured step. Its files are held against their digests at once."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        self._checked = cache(self._check)
        self.manifest = self._manifest_of(rank)
        for entry in self.manifest.tensors.values():
            self._checked(entry.file)

    def on_host(self, value: Any) -> Any:
        """Decode a value. A sharded tensor is put together from the parts of all ranks."""
        with self.as_damage():
            return decode(value, self._whole)

    def as_they_were(self, values: list[Any], devices: dict[str, torch.device]) -> list[Any]:
        """Decode values, with their tensors' layouts and flags, on the devices for their own."""

        @cache
        def tensor_named(name: str) -> Tensor:
            entry = self.manifest.tensors[name]
            order = list(entry.dimension_order)
            back = [order.index(dimension) for dimension in range(len(order))]
            tensor = self._whole(name).permute(order).contiguous().permute(back)
            return tensor.to(devices[entry.device]).detach().requires_grad_(entry.requires_grad)

        with self.as_damage():
            return [decode(value, tensor_named) for value in values]

    @contextmanager
    def as_damage(self) -> Iterator[None]:
        """Turn whatever a malformed file causes into one clear error."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise UsageError(f"{self._folder} is a damaged captured step: {error}") from None

    @cached_property
    def _all_manifests(self) -> list[Manifest]:
        return list(map(self._manifest_of, ranks_in(self._folder)))

    def _manifest_of(self, rank: int) -> Manifest:
        path = self._folder / manifest_name(rank)
        document = read_json(_regular_file(path))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise UsageError(f"{self._folder} is not a captured step: {path.name} is not ours")
        require_version(document.get("format_version"), FORMAT_VERSION, self._folder)
        with self.as_damage():
            return msgspec.convert(document, Manifest)

    def _check(self, digest: str) -> Path:
        path = _regular_file(self._folder / f"{digest}{TENSORS_SUFFIX}")
        with self.as_damage(), path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise ValueError(f"{path.name} has been changed or cut short")
        return path

    def _stored(self, name: str, entry: TensorEntry) -> Tensor:
        with safe_open(self._checked(entry.file), "pt") as file:
            tensor: Tensor = file.get_tensor(name).clone()
        return tensor

    def _whole(self, name: str) -> Tensor:
        entry = self.manifest.tensors[name]
        if entry.whole_shape is None:
            return self._stored(name, entry)
        entries = (manifest.tensors[name] for manifest in self._all_manifests)
        stored = ((each.offsets or (), self._stored(name, each)) for each in entries)
        parts = {(offsets, part.shape): part for offsets, part in stored}  # replicas count once
        if sum(map(Tensor.numel, parts.values())) != torch.Size(entry.whole_shape).numel():
            raise UsageError(
                f"{self._folder} lacks some ranks' parts of {name}; copy the files that each "
                "machine has written into one folder"
            )
        whole = next(iter(parts.values())).new_empty(entry.whole_shape)
        for (offsets, shape), part in parts.items():
            window_of(whole, offsets, shape).copy_(part)
        return whole


def _regular_file(path: Path) -> Path:
    """A pipe in its place would be read for ever."""
    if not path.is_file():
        raise UsageError(f"{path.parent} is a damaged captured step: {path.name} is missing")
    return path
