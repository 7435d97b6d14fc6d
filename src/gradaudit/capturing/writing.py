"""Writes a captured step into a hidden draft, which gets its name only when it is whole."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from gradaudit.capturing.manifest import TENSORS_SUFFIX, Manifest, TensorEntry, manifest_name
from gradaudit.report.errors import UsageError
from gradaudit.torch_api import distributed

DRAFT_SUFFIX = ".unfinished"
_BYTES_IN_A_FILE = 2**27  # so that the host needs little memory, whatever the model's size
_SECONDS_UNTIL_ABANDONED = 3600  # a draft that nothing has written to for so long is a killed run's
_PRIVATE = 0o700  # it holds training data


def free_name(folder: Path, step: int) -> str:
    """Return ``step-N``, or ``step-N.2`` and so on if an earlier run has left that."""
    names = (f"step-{step}" + (f".{number}" if number > 1 else "") for number in count(1))
    return next(name for name in names if not os.path.lexists(folder / name))


def new_draft_name() -> str:
    return f".step-{uuid.uuid4().hex}{DRAFT_SUFFIX}"


def write_rank(draft: Path, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
    """Add one rank's files to the draft. It leaves room for a checkpoint of the same size."""
    draft.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(draft.parent)
    size = sum(distributed.inner(tensor).nbytes for tensor in tensors.values())
    if (free := shutil.disk_usage(draft.parent).free) < 2 * size:
        raise UsageError(f"its {size:,} bytes would leave too little of the {free:,} that are free")
    draft.mkdir(_PRIVATE, exist_ok=True)
    for group in _groups(tensors):
        content = safetensors.torch.save({name: _on_host(t) for name, t in group.items()})
        digest = hashlib.sha256(content).hexdigest()
        with suppress(FileExistsError), (draft / f"{digest}{TENSORS_SUFFIX}").open("xb") as file:
            file.write(content)  # unless another rank has the same
        manifest.tensors |= {name: _entry(tensor, digest) for name, tensor in group.items()}
    (draft / manifest_name(manifest.rank)).write_bytes(msgspec.json.encode(manifest))


def publish(draft: Path, target: Path) -> None:
    """Give the draft its name, unless another rank on this file system has just done so."""
    try:
        draft.rename(target)
    except FileNotFoundError:
        if not target.is_dir():
            raise


def remove(folder: Path) -> None:
    """Delete a draft or a captured step. Half of one never keeps its name."""
    hidden = folder.with_name(new_draft_name())
    with suppress(OSError):
        folder.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f".step-*{DRAFT_SUFFIX}"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                remove(draft)


def _groups(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Split them into files. Each kind has its own, since ranks share weights and no batch."""
    group: dict[str, Tensor] = {}
    size, last_kind = 0, ""
    for name, tensor in tensors.items():
        kind = name.partition("/")[0]
        if group and (size >= _BYTES_IN_A_FILE or kind != last_kind):
            yield group
            group, size = {}, 0
        group[name], size, last_kind = tensor, size + distributed.inner(tensor).nbytes, kind
    if group:
        yield group


def _on_host(tensor: Tensor) -> Tensor:
    local = distributed.finished_inner(tensor).detach().as_subclass(Tensor)
    return local.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _entry(tensor: Tensor, file: str) -> TensorEntry:
    local = distributed.inner(tensor)
    entry = TensorEntry(file, local.device.type, local.dim_order(), tensor.requires_grad)
    if distributed.is_dtensor(tensor):
        entry.offsets = distributed.part_of(tensor, distributed.rank()).offsets
        entry.whole_shape = tuple(tensor.shape)
    return entry
