"""A checkpoint in any of its layouts."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from gradaudit.diffing import locations, peft_models
from gradaudit.diffing.architecture import transposed_weights
from gradaudit.diffing.files import read_files
from gradaudit.diffing.pickles import state_dict_in, tensors_in
from gradaudit.diffing.stored import Stored, require_within_limits, stored_bytes, stored_tensors
from gradaudit.report.errors import UsageError

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[str, Tensor] | nn.Module

_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+|\b(_orig_mod|token_adapter)\."
    r"|\bmodules_to_save\.(default\.)?|\b(base_layer\.)+(?!base_layer\.|lora_)"
    r"|(?<=lora_embedding_[AB])\.default$"
)


@dataclass
class Checkpoint:
    label: str
    tensors: dict[str, Stored]
    folder: Path | None = None
    config: dict[str, Any] = field(default_factory=dict)
    adapter: dict[str, Any] = field(default_factory=dict)
    trained_rows: dict[str, list[int]] = field(default_factory=dict)  # where only some could move
    untied: set[str] = field(default_factory=set)  # copies, whatever the configuration says
    notes: list[str] = field(default_factory=list)
    # Of a model in memory: what lies beneath its adapters, and the weights stored as (in, out).
    unadapted: dict[Stored, Stored] = field(default_factory=dict)
    transposed: set[Stored] | None = None


def open_checkpoint(source: Source, role: str) -> Checkpoint:
    if isinstance(source, nn.Module):
        return _of_module(source, role)
    if isinstance(source, Mapping):
        return Checkpoint(role, plainly_named(_in_memory(source, role)))
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{role} must be a path or a state dict, not {type(source).__name__}")
    path = locations.local_path(source)
    path = locations.weights_in(path) if path.is_dir() else path
    checkpoint = Checkpoint(str(source), {})
    checkpoint.tensors = plainly_named(_on_disk(path, checkpoint))
    if locations.belongs_to_its_folder(path):
        checkpoint.folder = path.parent
        checkpoint.config = locations.read_settings(path.parent / "config.json")
    if path.name.startswith("adapter_"):
        checkpoint.adapter = locations.read_settings(path.parent / "adapter_config.json")
    return checkpoint


def _of_module(model: nn.Module, role: str) -> Checkpoint:
    tensors = _in_memory(model.state_dict(), role)
    merged = peft_models.merged(model, tensors)
    names = dict(zip(merged.tensors, plainly_named(merged.tensors), strict=True))
    transposed = [tensors[name] for name in transposed_weights(model) & tensors.keys()]
    return Checkpoint(
        role,
        plainly_named(merged.tensors),
        trained_rows={names[name]: rows for name, rows in merged.trained_rows.items()},
        unadapted=merged.unadapted,
        transposed={merged.adapted.get(tensor, tensor) for tensor in transposed},
    )


def _in_memory(content: object, role: str) -> dict[str, Stored]:
    state = tensors_in(state_dict_in(content, role))
    tensors = stored_tensors(state, role, lambda _, tensor: Stored.of(tensor))
    require_within_limits(tensors, stored_bytes(state.values()), role)
    return tensors


def _on_disk(path: Path, checkpoint: Checkpoint) -> dict[str, Stored]:
    if not locations.is_index(path):
        return read_files([path], checkpoint.label, checkpoint.notes)
    places = locations.shards_of(path)
    tensors = read_files(sorted(set(places.values())), checkpoint.label, checkpoint.notes)
    for name in places.keys() - tensors.keys():
        raise UsageError(f"{places[name]} lacks {name}, which {path} places there")
    return tensors


def plainly_named(tensors: dict[str, T]) -> dict[str, T]:
    """Drop the parts that wrappers add to names, unless two would then be the same."""
    renamed = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors
