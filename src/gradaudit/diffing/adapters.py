"""Applies a PEFT adapter to its base model, a few rows at a time."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.files import Stored
from gradaudit.report.errors import UsageError

_PART = re.compile(r"(.*)\.(lora_(?:embedding_)?[AB]|trainable_tokens_delta)(?:\.weight)?")


def is_adapter(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.adapter) or all(".lora_" in name for name in checkpoint.tensors)


def applied(adapter: Checkpoint, base: Checkpoint) -> Checkpoint:
    """The base's tensors as the adapter changes them. The others stay the same objects."""
    settings, parts = adapter.adapter, adapter.tensors
    if not settings:
        raise UsageError(f"{adapter.label} needs its adapter_config.json, which holds its scale")
    if settings.get("use_dora") or settings.get("peft_type", "LORA") not in (
        "LORA",
        "TRAINABLE_TOKENS",
    ):
        raise UsageError(
            f"{adapter.label} is not a plain LoRA; merge it first, or compare two adapters"
        )
    tensors = base.tensors | {name: t for name, t in parts.items() if not _PART.fullmatch(name)}
    trained: dict[str, list[int]] = {}
    for name in parts:
        match = _PART.fullmatch(name)
        if match is None or match[2].endswith("B"):
            continue
        module, kind = match.groups()
        target = tensors.get(f"{module}.weight")
        if target is None:
            raise UsageError(f"{adapter.label} is unrelated to {base.label}, which has no {module}")
        if kind == "trainable_tokens_delta":
            indices = trained[f"{module}.weight"] = _token_indices(settings, module)
            rows = partial(_with_tokens, target, indices, parts[name])
        else:
            down, up = parts[name], parts.get(name.replace(kind, kind[:-1] + "B"))
            flipped = "embedding" in kind or bool(settings.get("fan_in_fan_out"))
            size = (up.length, math.prod(down.shape[1:])) if up else ()
            if up is None or (size[::-1] if flipped else size) != (
                target.length,
                math.prod(target.shape[1:]),
            ):
                raise UsageError(f"{adapter.label} does not fit {module} of {base.label}")
            rows = partial(
                _with_lora, target, down, up, _scale(settings, module, down.length), flipped
            )
        tensors[f"{module}.weight"] = replace(target, rows=rows)
    return replace(
        base,
        label=adapter.label,
        tensors=tensors,
        folder=adapter.folder or base.folder,
        trained_rows=trained,
    )


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?{key}", module))
    alpha = float(next(matching, settings.get("lora_alpha", rank)))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _token_indices(settings: dict[str, Any], module: str) -> list[int]:
    indices = settings.get("trainable_token_indices") or settings.get("token_indices") or []
    if isinstance(indices, dict):
        indices = next((ids for key, ids in indices.items() if module.endswith(key)), [])
    return list(indices)


def _with_lora(
    base: Stored, down: Stored, up: Stored, scale: float, flipped: bool, start: int, stop: int
) -> Tensor:
    a, b = (part.whole().float().flatten(1) for part in (down, up))
    change = a.T[start:stop] @ b.T if flipped else b[start:stop] @ a
    rows = base.rows(start, stop).float()
    return rows + scale * change.reshape(rows.shape)


def _with_tokens(base: Stored, indices: list[int], values: Stored, start: int, stop: int) -> Tensor:
    rows = base.rows(start, stop).float()
    for index, row in zip(indices, values.whole(), strict=True):
        if start <= index < stop:
            rows[index - start] = row
    return rows
