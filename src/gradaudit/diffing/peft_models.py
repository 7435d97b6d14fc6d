"""A PEFT model in memory, as ``merge_and_unload`` would leave it.

PEFT itself merges a copy of one layer at a time, so every kind of adapter that it merges works.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradaudit.diffing.stored import Stored, slice_rows
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import raise_if_out_of_memory

# An adapter's layer, and the name of a tensor in the layer that it wraps.
Owner = tuple[Any, str]


@dataclass
class Merged:
    tensors: dict[str, Stored]
    adapted: dict[Stored, Stored] = field(default_factory=dict)  # by the model's own tensor
    unadapted: dict[Stored, Stored] = field(default_factory=dict)  # by the adapted one
    trained_rows: dict[str, list[int]] = field(default_factory=dict)


def merged(model: nn.Module, tensors: dict[str, Stored]) -> Merged:
    """``tensors`` is the model's state dict. The model is left as it is."""
    if "peft" not in sys.modules:
        return Merged(tensors)
    from peft.tuners.tuners_utils import BaseTunerLayer

    owners: dict[Stored, list[Owner]] = defaultdict(list)  # tied weights may have several
    layers: dict[str, Any] = dict(model.named_modules())
    for path, layer in layers.items():
        if isinstance(layer, BaseTunerLayer) and isinstance(layer, nn.Module):
            base = layer.get_base_layer()
            inner = next(name for name, module in layer.named_modules() if module is base)
            for name in base.state_dict():
                if stored := tensors.get(f"{path}.{inner}.{name}".lstrip(".")):
                    owners[stored].append((layer, name))
    compute = lru_cache(maxsize=1)(lambda stored, merge: _on_a_copy(owners[stored], merge))
    adapted = {old: replace(old, rows=partial(_rows, compute, old, True)) for old in owners}
    kept = {new: tensors[old] for old, new in _names_when_unloaded(model, tensors).items()}
    result = Merged({name: adapted.get(stored, stored) for name, stored in kept.items()}, adapted)
    for old, new in adapted.items():
        is_merged = any(layer.merged for layer, _ in owners[old])
        result.unadapted[new] = (
            replace(old, rows=partial(_rows, compute, old, False)) if is_merged else old
        )
    for name, stored in kept.items():
        for layer, _ in owners.get(stored, ()):
            if indices := getattr(layer, "token_indices", None):
                result.trained_rows[name] = [row for rows in indices.values() for row in rows]
    return result


def _names_when_unloaded(model: nn.Module, tensors: dict[str, Stored]) -> dict[str, str]:
    """Each of PEFT's wrappers gives way to one of its parts. Tensors in the others are dropped."""
    parts = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if (part := _part_that_stays(module)) is not None:
            parts[f"{path}." if path else ""] = f"{part}."
    names = {}
    for name in tensors:
        passed, plain, rest = "", "", name
        while rest:
            if passed not in parts:
                step, dot, rest = rest.partition(".")
                passed, plain = passed + step + dot, plain + step + dot
            elif rest.startswith(parts[passed]):
                passed, rest = passed + parts[passed], rest.removeprefix(parts[passed])
            else:
                break
        else:
            names[name] = plain
    return names


def _part_that_stays(module: Any) -> str | None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(module, BaseTunerLayer):
        return "base_layer"
    if isinstance(module, TrainableTokensWrapper):
        return "token_adapter"
    if isinstance(module, ModulesToSaveWrapper):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        return f"modules_to_save.{active[0]}" if active else "original_module"
    return None


def _rows(
    compute: Callable[[Stored, bool], Tensor], stored: Stored, merge: bool, start: int, stop: int
) -> Tensor:
    return slice_rows(compute(stored, merge), start, stop)


class _CopiesViews(TorchFunctionMode):
    """A tied adapter keeps a view of another's parameter, which deepcopy would refuse."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _on_a_copy(owners: list[Owner], merge: bool) -> Tensor:
    try:
        with _CopiesViews():
            copies = copy.deepcopy(owners)
        with torch.no_grad():
            for layer, _ in copies:
                if merge and set(layer.active_adapters) - set(layer.merged_adapters):
                    layer.merge()
                elif not merge and layer.merged:
                    layer.unmerge()
    except Exception as error:
        raise_if_out_of_memory(error)
        kind = type(owners[0][0]).__name__
        raise UsageError(
            f"PEFT cannot merge this model's {kind} ({error}); save two adapters and compare those"
        ) from None
    layer, name = copies[0]
    weight: Tensor = layer.get_base_layer().state_dict()[name]
    return weight
