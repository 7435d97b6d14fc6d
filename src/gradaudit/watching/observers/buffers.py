"""The models' buffers, such as a batch norm's statistics, which a forward moves without a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from gradaudit.live.inventory import Inventory
from gradaudit.numerics import thresholds
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.tensors import overwrite
from gradaudit.torch_api import private

Place = tuple[nn.Module, str]


class Buffers:
    """Follows the small ones, and the large ones that have been seen to change."""

    def __init__(self, inventory: Inventory) -> None:
        self.names: list[str] = []  # in the order of the fingerprints' keys
        self._inventory = inventory
        self._followed: WeakKeyDictionary[nn.Module, list[tuple[dict[str, Any], str]]]
        self._followed = WeakKeyDictionary()
        self._write_counts: dict[str, tuple[int, int] | None] = {}  # None once it has changed
        self._copies: list[Tensor] = []

    def search(self) -> None:
        self.names = []
        for model in self._inventory.models:
            followed = self._followed[model] = []
            for name, table, key in private.buffer_entries(model):
                if type(buffer := table[key]) is not Tensor:  # as a lazy one, or None
                    continue
                count = private.write_count(buffer)
                if self._write_counts.setdefault(name, count) != count:
                    self._write_counts[name] = None
                if (
                    buffer.numel() <= thresholds.LARGEST_COPIED_CONSTANT
                    or not self._write_counts[name]
                ):
                    followed.append((table, key))
                    self.names.append(name)

    def fingerprints(self) -> Fingerprints | None:
        buffers = [(n, each) for n, each in enumerate(self._now()) if each.is_floating_point()]
        return Fingerprints(buffers) if buffers else None

    def remember(self) -> None:
        """Copy them before a step's forward, for a guard that may have to go back to them."""
        buffers = self._now()
        if self._are_copies_of(buffers):
            private.copy_all(self._copies, buffers)
        else:
            self._copies = [buffer.clone() for buffer in buffers]

    def restore_if_non_finite(self) -> None:
        """Put them back if a NaN batch has spoiled any, which happens long before its step."""
        buffers, prints = self._now(), self.fingerprints()
        if prints is not None and self._are_copies_of(buffers):
            spoiled = prints.non_finite()
            if any(self._copies[n].isfinite().all() for n in spoiled):
                _overwrite_all(buffers, self._copies)

    @contextmanager
    def as_before_the_forward(self) -> Iterator[None]:
        """For a second call, whose own writes to them are undone afterwards."""
        with private.unobserved():
            buffers = self._now()
            now = [buffer.clone() for buffer in buffers]
        try:
            if self._are_copies_of(buffers):
                _overwrite_all(buffers, self._copies)
            yield
        finally:
            _overwrite_all(buffers, now)

    def _now(self) -> list[Tensor]:
        found = [table.get(key) for own in self._followed.values() for table, key in own]
        return [buffer for buffer in found if buffer is not None]

    def _are_copies_of(self, buffers: list[Tensor]) -> bool:
        forms = [[(t.shape, t.dtype, t.device) for t in each] for each in (buffers, self._copies)]
        return bool(buffers) and forms[0] == forms[1]


def _overwrite_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    with private.unobserved():
        for target, source in zip(targets, sources, strict=True):
            overwrite(target, source)
