"""The models' buffers, such as a batch norm's statistics, which a forward moves without a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from gradaudit.live.inventory import Inventory, plain_name, unwrapped
from gradaudit.numerics import thresholds
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.tensors import overwrite
from gradaudit.torch_api import private


class Buffers:
    """Follows the small ones, and the large ones that have been seen to change.

    Each has a key that stands for its place in its module, since two models may share a name.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.names: dict[int, str] = {}
        self._inventory = inventory
        self._followed: WeakKeyDictionary[nn.Module, dict[int, tuple[dict[str, Any], str]]]
        self._followed = WeakKeyDictionary()
        self._write_counts: dict[int, tuple[int, int] | None] = {}  # None once it has changed
        self._copies: dict[int, Tensor] = {}

    def search(self) -> None:
        self.names = {}
        for model in self._inventory.models:
            followed = self._followed[model] = {}
            for name, table, entry in private.buffer_entries(model):
                if type(buffer := table[entry]) is not Tensor:  # as a lazy one, or None
                    continue
                key, count = _key(table, entry), private.write_count(buffer)
                if self._write_counts.setdefault(key, count) != count:
                    self._write_counts[key] = None
                is_small = buffer.numel() <= thresholds.LARGEST_COPIED_CONSTANT
                if is_small or not self._write_counts[key]:
                    followed[key], self.names[key] = (table, entry), name

    def fingerprints(self) -> Fingerprints | None:
        buffers = [(key, each) for key, each in self._now().items() if each.is_floating_point()]
        return Fingerprints(buffers) if buffers else None

    def remember(self) -> None:
        """Copy them before a step's forward, for a guard that may have to go back to them."""
        buffers = self._now()
        if self._are_copies_of(buffers):
            private.copy_all([*self._copies.values()], [*buffers.values()])
        else:
            self._copies = self.copies()

    def copies(self) -> dict[int, Tensor]:
        return {key: buffer.clone() for key, buffer in self._now().items()}

    def by_name(self, model: nn.Module, copies: dict[int, Tensor]) -> dict[str, Tensor]:
        """Return those of the copies that are one model's, by their names without wrappers."""
        entries = private.buffer_entries(unwrapped(model))
        keys = {plain_name(name): _key(table, entry) for name, table, entry in entries}
        return {name: copies[key] for name, key in keys.items() if key in copies}

    def restore_if_non_finite(self) -> None:
        """Put them back if a NaN batch has spoiled any, which happens long before its step."""
        buffers, prints = self._now(), self.fingerprints()
        if prints is not None and self._are_copies_of(buffers):
            spoiled = prints.non_finite()
            if any(self._copies[key].isfinite().all() for key in spoiled):
                _overwrite_all(buffers, self._copies)

    @contextmanager
    def as_before_the_forward(self) -> Iterator[None]:
        """For a second call, whose own writes to them are undone afterwards."""
        with private.unobserved():
            buffers, now = self._now(), self.copies()
        try:
            if self._are_copies_of(buffers):
                _overwrite_all(buffers, self._copies)
            yield
        finally:
            _overwrite_all(buffers, now)

    def _now(self) -> dict[int, Tensor]:
        return {
            key: buffer
            for followed in self._followed.values()
            for key, (table, entry) in followed.items()
            if (buffer := table.get(entry)) is not None
        }

    def _are_copies_of(self, buffers: dict[int, Tensor]) -> bool:
        return bool(buffers) and _forms(buffers) == _forms(self._copies)


def _key(table: dict[str, Any], entry: str) -> int:
    return hash((id(table), entry))


def _forms(tensors: dict[int, Tensor]) -> list[tuple[object, ...]]:
    return [(key, tensor.shape, tensor.dtype, tensor.device) for key, tensor in tensors.items()]


def _overwrite_all(targets: dict[int, Tensor], sources: dict[int, Tensor]) -> None:
    with private.unobserved():
        for key, target in targets.items():
            overwrite(target, sources[key])
