"""What transformers knows of a model and its files do not say.

It renames and fuses tensors as it loads them, restores tied ones that a file leaves out, and keeps
some weights as (in, out). An adapter is trained on that model, not on the files.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.diffing.stored import Stored
from gradaudit.diffing.worker import Worker
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import raise_if_out_of_memory

_SECONDS_FOR_AN_ARCHITECTURE = 10.0  # DeepSeek-V3 without its weights is built in half a second

# Tensors of a file that become one: each with its name and the pattern that it matched.
Sources = list[tuple[str, str, Stored]]


@dataclass
class Architecture:
    config: Any
    prefix: str  # of the model beneath a task's head
    conversions: list[Any]
    tied: dict[str, list[str]]  # every name in the model, with all the names of its tensor
    transposed: set[str]


def architecture_in(folder: Path) -> Architecture:
    """In a worker, since a configuration may ask for any number of layers."""
    function = "gradaudit.diffing.empty_model:describe"
    what = f"building the model of {folder / 'config.json'}"
    with Worker(function, what, _SECONDS_FOR_AN_ARCHITECTURE) as worker:
        architecture: Architecture = worker.call(folder)
    return architecture


def transposed_weights(model: nn.Module) -> set[str]:
    """Those of transformers' Conv1D, and of experts that say so: PEFT's own two tests."""
    names = set()
    for path, module in model.named_modules(remove_duplicate=False):
        is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
        if is_conv1d or getattr(module, "is_transposed", False):
            names |= {name for name, _ in module.named_parameters(path, recurse=False)}
    return names


def as_loaded(tensors: dict[str, Stored], architecture: Architecture) -> dict[str, Stored]:
    """The tensors of a file under the names, and in the shapes, that they have in the model."""
    from transformers import core_model_loading as loading

    renamings = [c for c in architecture.conversions if isinstance(c, loading.WeightRenaming)]
    converters = [c for c in architecture.conversions if isinstance(c, loading.WeightConverter)]
    loaded: dict[str, Stored] = {}
    groups: dict[str, Sources] = {}
    for name in sorted(tensors, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(
            name, renamings, converters, architecture.prefix, architecture.tied
        )
        if new not in architecture.tied:
            loaded[name] = tensors[name]
        elif pattern is None:
            loaded[new] = tensors[name]
        else:
            groups.setdefault(new, []).append((name, pattern, tensors[name]))

    def convert(name: str, rows: range | None, device: str) -> dict[str, Tensor]:
        converter = next(c for c in converters if groups[name][0][1] in c.source_patterns)
        return _converted(converter, name, groups[name], architecture.config, rows, device)

    latest = lru_cache(maxsize=1)(convert)
    for name, sources in groups.items():
        loaded |= _fused(partial(latest, name), len(sources) // len({s[1] for s in sources}))
    for name in list(loaded):
        for alias in architecture.tied.get(name, ()):
            loaded.setdefault(alias, loaded[name])
    return loaded


def _fused(
    convert: Callable[[range | None, str], dict[str, Tensor]], count: int
) -> dict[str, Stored]:
    """If each row comes from tensors of its own, as an expert does, only those are read."""

    def rows(name: str, is_stack: bool, start: int, stop: int) -> Tensor:
        if is_stack:
            return convert(range(start, stop), "cpu")[name].clone()
        return convert(None, "cpu")[name][start:stop].clone()

    tensors = {}
    for name, empty in convert(None, "meta").items():
        is_stack = count > 1 and len(empty) == count
        tensors[name] = Stored(tuple(empty.shape), empty.dtype, partial(rows, name, is_stack))
    return tensors


def _converted(
    converter: Any, name: str, sources: Sources, config: Any, rows: range | None, device: str
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for pattern in dict.fromkeys(pattern for _, pattern, _ in sources):
        matching = [source for source in sources if source[1] == pattern]
        for old_name, _, stored in matching if rows is None else matching[rows.start : rows.stop]:
            if device == "meta":
                tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
            else:
                tensor = stored.whole()
            converter.add_tensor(name, old_name, pattern, tensor)
    try:
        results = converter.convert(name, config=config)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise UsageError(f"transformers cannot make {name} from these files: {error}") from None
    results = results[0] if isinstance(results, tuple) else results  # in transformers 5.0
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
