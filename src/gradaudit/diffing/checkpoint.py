"""A checkpoint in any of its layouts, with tensor names that can be matched."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gradaudit.diffing.files import Stored, read_file, state_dict_in
from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import open_text

Source = str | os.PathLike[str] | Mapping[str, Tensor] | nn.Module

_STANDARD_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+|\b(_orig_mod|base_layer|token_adapter)\."
    r"|\bmodules_to_save\.(default\.)?"
)


@dataclass
class Checkpoint:
    label: str
    tensors: dict[str, Stored]
    folder: Path | None = None
    config: dict[str, Any] = field(default_factory=dict)
    adapter: dict[str, Any] = field(default_factory=dict)
    trained_rows: dict[str, list[int]] = field(default_factory=dict)  # where only some could move


def open_checkpoint(source: Source, role: str) -> Checkpoint:
    if isinstance(source, nn.Module | Mapping):
        state = source.state_dict() if isinstance(source, nn.Module) else source
        tensors = {name: Stored.of(tensor) for name, tensor in state_dict_in(state, role).items()}
        return Checkpoint(role, _plainly_named(tensors))
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{role} must be a path or a state dict, not {type(source).__name__}")
    path = _weights_in(Path(source)) if Path(source).is_dir() else Path(source)
    tensors = _shards(path) if path.name.endswith(".index.json") else read_file(path)
    checkpoint = Checkpoint(str(source), _plainly_named(tensors))
    if path.name in _STANDARD_FILES:  # else the files beside it may belong to anything
        checkpoint.folder, checkpoint.config = path.parent, read_json(path.parent / "config.json")
    if path.name.startswith("adapter_"):
        checkpoint.adapter = read_json(path.parent / "adapter_config.json")
    return checkpoint


def with_matching_names(before: Checkpoint, after: Checkpoint) -> None:
    """Rename the tensors of ``before`` if one of the two was saved inside a task's wrapper."""
    targets = {re.sub(r"\.(lora_|trainable_tokens).*", ".weight", name) for name in after.tensors}
    options = [before.tensors]
    for prefix in {name.partition(".")[0] + "." for name in targets if "." in name}:
        options.append({n if n in targets else prefix + n: t for n, t in before.tensors.items()})
    for prefix in {name.partition(".")[0] + "." for name in before.tensors if "." in name}:
        options.append({name.removeprefix(prefix): t for name, t in before.tensors.items()})
    before.tensors = max(options, key=lambda tensors: len(targets & tensors.keys()))


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with open_text(path) as file:
        text = file.read()
    try:
        content = json.loads(text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} should hold a JSON object")
    return content


def _weights_in(folder: Path) -> Path:
    for name in _STANDARD_FILES:
        if (folder / name).is_file():
            return folder / name
    found = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES)
    if len(found) != 1:
        names = ", ".join(path.name for path in found[:4])
        problem = (
            f"several weight files ({names}) and no index; name one" if found else "no weights"
        )
        raise UsageError(f"{folder} holds {problem}")
    return found[0]


def _shards(index: Path) -> dict[str, Stored]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise UsageError(f"{index} is missing, or has no weight_map")
    tensors: dict[str, Stored] = {}
    for file in sorted(set(places.values())):
        if Path(file).name != file:
            raise UsageError(f"{index} names a shard outside its folder: {file}")
        tensors |= read_file(index.parent / file)
    for name in places.keys() - tensors.keys():
        raise UsageError(f"{places[name]} lacks {name}, which {index} places there")
    return tensors


def _plainly_named(tensors: dict[str, Stored]) -> dict[str, Stored]:
    renamed = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors
