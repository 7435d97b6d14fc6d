"""Applies a saved PEFT adapter to its base model, a few rows at a time."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

from torch import Tensor

from gradaudit.diffing.adapter_options import options_of
from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.names import load_as_transformers_does, with_best_prefix
from gradaudit.diffing.stored import Stored
from gradaudit.report.errors import UsageError

# An adapter on several parameters of one module nests them, each in the base_layer of the next.
_PART = re.compile(r"(.*?)(?:\.base_layer)*\.(lora_.*|trainable_tokens_delta)")
_COMPANIONS = {
    "lora_A.weight": ("lora_B.weight", "lora_B.bias"),
    "lora_embedding_A": ("lora_embedding_B",),
    "trainable_tokens_delta": (),
}

Change = Callable[[Tensor, int, int], Tensor]
"""Turns some rows of the base, with their start and stop, into those of the merged model."""


def is_adapter(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.adapter) or all(".lora_" in name for name in checkpoint.tensors)


class Merge:
    """What ``merge_and_unload`` makes of a base and an adapter. The base may be renamed."""

    def __init__(self, adapter: Checkpoint, base: Checkpoint) -> None:
        self._adapter, self._base, self._options = adapter, base, options_of(adapter)
        self._parts = {name: m for name in adapter.tensors if (m := _PART.fullmatch(name))}
        self._modules = {match[1] for match in self._parts.values()}
        # The two halves of one LoRA serve many slices in a row.
        self._whole = lru_cache(maxsize=2)(_whole_in_float32)
        self._match_names()
        self._tensors = {name: base.unadapted.get(t, t) for name, t in base.tensors.items()}
        self._transposed = {n for n, t in base.tensors.items() if t in (base.transposed or ())}
        self._names_in: dict[str, list[str]] = defaultdict(list)
        aliases: dict[Stored, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            self._names_in[_module_of(name)].append(name)
            aliases[tensor].append(name)
        self._aliases = {name: names for names in aliases.values() for name in names}
        self._untied: set[str] = set()
        self._trained_rows: dict[str, list[int]] = {}

    def result(self) -> Checkpoint:
        """Tensors that the adapter leaves alone stay the same objects."""
        for name, tensor in self._adapter.tensors.items():
            if name not in self._parts:
                self._put_saved(name, tensor)
        waiting = set(self._parts)
        for name, match in self._parts.items():
            if match[2] in _COMPANIONS:
                stem = name.removesuffix(match[2])
                waiting -= {name, *(stem + other for other in _COMPANIONS[match[2]])}
                self._apply(match[1], stem, match[2])
        if waiting:
            raise UsageError(f"{self._adapter.label} holds {min(waiting)}, which diff cannot apply")
        return replace(
            self._base,
            label=self._adapter.label,
            tensors=self._tensors,
            folder=self._adapter.folder or self._base.folder,
            trained_rows=self._trained_rows,
            untied=self._untied,
            notes=self._adapter.notes,
        )

    def _match_names(self) -> None:
        base, wanted = self._base, set(map(_module_of, self._adapter.tensors))
        in_files, base.tensors = base.tensors, with_best_prefix(base.tensors, wanted, _module_of)
        matched, found = base.tensors, wanted.intersection(map(_module_of, base.tensors))
        if found == wanted and not self._may_be_transposed():
            return
        base.tensors = in_files
        load_as_transformers_does(base)
        base.tensors = with_best_prefix(base.tensors, wanted, _module_of)
        if len(wanted.intersection(map(_module_of, base.tensors))) < len(found):
            base.tensors = matched  # an adapter from before transformers changed these names

    def _may_be_transposed(self) -> bool:
        """PEFT decides that for each layer, and saves one flag. A bias betrays such a layer."""
        tensors = self._base.tensors
        for name, bias in tensors.items():
            weight = tensors.get(name.removesuffix("bias") + "weight")
            if weight and weight.shape[1:] == bias.shape != weight.shape[:1]:
                return True
        return self._options.fan_in_fan_out or bool(self._options.target_parameters)

    def _put_saved(self, name: str, tensor: Stored) -> None:
        """A module to save is a copy of its own. Any other tensor is loaded into the base's."""
        module = f".{_module_of(name)}."
        is_copy = any(f"{saved}." in module for saved in self._options.modules_to_save)
        if is_copy or name not in self._tensors:
            self._tensors[name] = tensor
            self._untied.add(name)
        else:
            self._replace(name, tensor)

    def _replace(self, name: str, new: Stored) -> None:
        """Under all of its names: what is merged into a tied head reaches the embeddings."""
        old = self._tensors[name]
        for alias in self._aliases.get(name, [name]):
            if self._tensors[alias] is old:
                self._tensors[alias] = new

    def _change(self, name: str, change: Change) -> None:
        old = self._tensors[name]
        if not old.dtype.is_floating_point or old.dtype.itemsize == 1:
            raise UsageError(f"{name} of {self._base.label} is quantized; give the original model")
        self._replace(name, replace(old, rows=partial(_changed_rows, old, change)))

    def _apply(self, module: str, stem: str, kind: str) -> None:
        if module not in self._names_in:
            raise UsageError(
                "; ".join(
                    [
                        f"{self._adapter.label} is unrelated to {self._base.label}, "
                        f"which has no {module}",
                        *self._base.notes,
                    ]
                )
            )
        parts, first = self._adapter.tensors, self._adapter.tensors[stem + kind]
        if kind == "trainable_tokens_delta":
            self._apply_tokens(module, first)
            return
        up = parts.get(stem + _COMPANIONS[kind][0])
        if up is None or not first.length or up.shape[1:2] != first.shape[:1]:
            raise self._misfit(module)
        name, is_transposed = self._target(module, first, up, kind == "lora_embedding_A")
        experts = self._tensors[name].length if _has_experts(self._tensors[name], first) else 0
        # PEFT's patterns name a module, unless a bare parameter is the target.
        is_bare = self._is_target_parameter(name)
        scale = self._options.scale(name if is_bare else module, first.length // (experts or 1))
        self._change(name, partial(self._with_lora, first, up, scale, is_transposed, experts))
        if (bias := parts.get(stem + "lora_B.bias")) is not None:
            own = self._tensors.get(f"{module}.bias")
            if own is None or own.shape != bias.shape:
                raise self._misfit(f"{module}.bias")
            self._change(f"{module}.bias", partial(_with_bias, bias, scale))

    def _target(self, module: str, down: Stored, up: Stored, is_table: bool) -> tuple[str, bool]:
        """The tensor of the module that a LoRA fits, and whether it is stored as (in, out)."""
        names = [name for name in self._names_in[module] if self._is_target_parameter(name)]
        fits = []
        for name in names or {f"{module}.weight"} & self._tensors.keys():
            tensor = self._tensors[name]
            shape = (
                tensor.shape[1:] if _has_experts(tensor, down) else (tensor.length, tensor.width)
            )
            ways = {False: (up.length, down.width), True: (down.width, up.length)}
            fits += [(name, way) for way in ways if ways[way] == shape]
        if len({name for name, _ in fits}) != 1 or up.width != down.length:
            raise self._misfit(module)
        name = fits[0][0]
        if len(fits) == 1:
            return fits[0]
        if is_table or self._base.transposed is not None:
            return name, is_table or name in self._transposed
        if self._may_be_transposed():
            raise UsageError(
                f"{name} is square, and may be stored as (in, out) or as (out, in); give "
                f"{self._base.label} as a module, or as a folder that transformers can load"
            )
        return name, False

    def _is_target_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for end in self._options.target_parameters)

    def _apply_tokens(self, module: str, values: Stored) -> None:
        name, indices = f"{module}.weight", self._options.tokens_of(module)
        table = self._tensors.get(name)
        if table is None or values.shape != (len(indices), table.width):
            raise self._misfit(module)
        if not all(0 <= index < table.length for index in indices):
            raise UsageError(
                f"{self._adapter.label} trains tokens outside {module} of {self._base.label}; "
                "resize the base first"
            )
        self._trained_rows[name] = indices
        self._change(name, partial(self._with_tokens, indices, values))

    def _misfit(self, module: str) -> UsageError:
        return UsageError(f"{self._adapter.label} does not fit {module} of {self._base.label}")

    def _with_lora(
        self,
        down: Stored,
        up: Stored,
        scale: float,
        is_transposed: bool,
        experts: int,
        rows: Tensor,
        start: int,
        stop: int,
    ) -> Tensor:
        change: Tensor
        a, b = self._whole(down).flatten(1), self._whole(up).flatten(1)
        if experts:  # PEFT stacks them along the rank: outermost in A, and innermost in B
            a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
            change = b[start:stop] @ a[start:stop]
            change = change.mT if is_transposed else change
        else:
            change = a.T[start:stop] @ b.T if is_transposed else b[start:stop] @ a
        return rows + scale * change.reshape(rows.shape)

    def _with_tokens(
        self, indices: list[int], values: Stored, rows: Tensor, start: int, stop: int
    ) -> Tensor:
        for index, row in zip(indices, self._whole(values), strict=True):
            if start <= index < stop:
                rows[index - start] = row
        return rows


def _whole_in_float32(stored: Stored) -> Tensor:
    return stored.whole().float()


def _module_of(name: str) -> str:
    match = _PART.fullmatch(name)
    return match[1] if match else name.rpartition(".")[0]


def _has_experts(target: Stored, down: Stored) -> bool:
    """The LoRA of a convolution has as many dimensions as its weight."""
    is_stack = len(target.shape) == 3 and len(down.shape) == 2
    return is_stack and target.length > 0 and down.length % target.length == 0


def _changed_rows(base: Stored, change: Change, start: int, stop: int) -> Tensor:
    """A merge rounds to the dtype of the base."""
    return change(base.rows(start, stop), start, stop).to(base.dtype)


def _with_bias(bias: Stored, scale: float, rows: Tensor, start: int, stop: int) -> Tensor:
    return rows + scale * bias.rows(start, stop).float()
