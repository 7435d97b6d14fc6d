"""Puts back whatever calling the user's loss changed."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradaudit.numerics.random_state import GlobalRandomState, HostGenerator, devices_in_use
from gradaudit.numerics.reductions import moved_by_a_share
from gradaudit.numerics.tensors import is_dense_block, is_freed, is_plain, like_layout, overwrite
from gradaudit.report.failures import logger
from gradaudit.tape.flags import Flag, as_small_mask, bits_differ, read_now, read_together
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.record.recording import Recording
from gradaudit.torch_api import private
from gradaudit.torch_api.patches import Patch, applied

_SavedTables = list[tuple[dict[str, Any], dict[str, Any]]]


class SavedState:
    """The audited parameters, the random state, and whatever a recording meets on its way."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        modules: Iterable[nn.Module],
        generators: Iterable[HostGenerator],
        budget: MemoryBudget | None = None,
    ) -> None:
        self.parameters, self._budget = parameters, budget or MemoryBudget()
        self.originals = {id(p): self._budget.copy(p) for p in parameters.values()}
        self._names = {id(p): name for name, p in parameters.items()}
        self._storages = [(p, p.data, p.requires_grad) for p in parameters.values()]
        self._gradients = {id(p): (p, p.grad) for p in parameters.values()}
        # Weak, since DataParallel makes new replicas, with copies of the weights, in every call.
        self._modules: WeakKeyDictionary[nn.Module, _SavedTables] = WeakKeyDictionary()
        self._thread = threading.get_ident()
        # Each buffer that the present call has met, with a copy if that was in another thread.
        self._met_buffers: dict[int, tuple[Tensor, StoredTensor] | None] = {}
        self._moved: set[int] = set()
        self._buffers: list[tuple[Tensor, Tensor]] = []
        self._random = GlobalRandomState(devices_in_use(parameters.values()), generators)
        for module in modules:
            self._save_module(module)

    @contextmanager
    def borrowed(self, snapshots: bool = True, finds_modules: bool = True) -> Iterator[Recording]:
        """Lend a recording for one call of the user's code, and undo that call afterwards.

        Use it within ``interrupts_deferred``, so that Ctrl-C cannot land in the undoing.
        ``finds_modules`` takes a global hook, which compiled code would trace.
        """
        recording = Recording(lambda tensor: self._names.get(id(tensor)), self._budget, snapshots)
        with self.undoing(recording, finds_modules):
            yield recording

    @contextmanager
    def undoing(self, recording: Recording, finds_modules: bool) -> Iterator[None]:
        """Undo what the user's code does within the block, as far as this recording sees it."""
        recording.must_be_undone = recording.builder.clears_new_memory = True
        recording.builder.on_leaf = self.set_gradient_aside
        recording.builder.originals = self.originals
        patches = {
            Patch.BEFORE_ANY_MODULE: lambda module, _: self._before_forward(module),
            Patch.GLOBAL_HOOK_WARNING: None,
        }
        try:
            for parameter in self.parameters.values():
                parameter.grad = None
            torch.clear_autocast_cache()
            with applied(patches if finds_modules else {}):
                yield
        finally:
            torch.clear_autocast_cache()
            with private.unobserved():
                try:
                    self._undo(recording)
                except Exception as error:
                    # Comparing tensors allocates a little. Undoing twice does no harm.
                    logger.debug("the restore failed, and is tried again", exc_info=error)
                    self._undo(recording)

    @contextmanager
    def undone(self, writes_only: bool = True) -> Iterator[Recording]:
        """For a call of the user's code of which no tape is wanted."""
        with self.borrowed(snapshots=False) as recording, recording.forward():
            recording.writes_only = recording.probing = writes_only
            yield recording
        recording.raise_if_failed()

    @contextmanager
    def undone_like(self, earlier: Recording) -> Iterator[None]:
        """For calls that nothing may listen to, which touch what an earlier one was seen to."""
        with self.borrowed(snapshots=False, finds_modules=False) as recording:
            recording.builder.aliasing.inherit_originals(earlier.builder.aliasing)
            recording.builder.generators.update(earlier.builder.generators)
            yield
        recording.release()

    def move(self, parameter: Tensor, direction: Tensor, share: float) -> None:
        """Until the end of ``borrowed``."""
        self._moved.add(id(parameter))
        weight = parameter.data
        if weight.dtype is torch.float32 and _is_writable_block(weight):
            moved_by_a_share(weight, direction, share, out=weight)
        else:
            overwrite(weight, like_layout(moved_by_a_share(weight, direction, share), weight))

    def release(self) -> None:
        """Recordings refer to this from cycles, which would keep weights and gradients alive."""
        for original in self.originals.values():
            original.free()
        self.parameters = {}
        for held in (self._gradients, self._storages, self._modules, self._buffers):
            held.clear()

    def set_gradient_aside(self, leaf: Tensor) -> None:
        """Keep a backward from adding to a ``.grad`` that is not ours."""
        if id(leaf) not in self._names:
            self._gradients.setdefault(id(leaf), (leaf, leaf.grad))
            leaf.grad = None

    def _before_forward(self, module: nn.Module) -> None:
        """Save the module. In another thread no write is recorded, so copy its buffers there."""
        self._save_module(module)
        is_recorded = threading.get_ident() == self._thread
        for buffer in private.own_buffers(module):
            if id(buffer) not in self._met_buffers and not nn.parameter.is_lazy(buffer):
                saved = None if is_recorded else (buffer, StoredTensor(buffer.detach().clone()))
                self._met_buffers.setdefault(id(buffer), saved)

    def _save_module(self, module: nn.Module) -> None:
        if module not in self._modules:
            self._modules[module] = [(t, dict(t)) for t in private.attribute_tables(module)]
            self._buffers += [(buffer, buffer.data) for buffer in private.own_buffers(module)]

    def _undo(self, recording: Recording) -> None:
        for tables in self._modules.values():
            for table, entries in tables:
                table.clear()
                table.update(entries)
        for buffer, storage in self._buffers:
            buffer.data = storage
        for parameter, storage, requires_grad in self._storages:
            parameter.data = storage
            parameter.requires_grad_(requires_grad)
        for leaf, gradient in self._gradients.values():
            leaf.grad = gradient
        self._gradients = {key: pair for key, pair in self._gradients.items() if key in self._names}
        for generator, state in recording.builder.generators.items():
            generator.set_state(state)
        self._random.restore()  # last, since a default generator may also have been named midway
        try:
            _put_back(list(recording.builder.aliasing.originals()))
            _put_back([pair for pair in self._met_buffers.values() if pair is not None])
            self._met_buffers.clear()
        finally:  # last, since a recording with moved weights takes those for the originals
            self._put_weights_back()

    def _put_weights_back(self) -> None:
        weights = {id(p): (storage, self.originals[id(p)]) for p, storage, _ in self._storages}
        _overwrite_all([weights.pop(key) for key in self._moved])
        _put_back(list(weights.values()))
        self._moved.clear()


def _put_back(pairs: list[tuple[Tensor, StoredTensor]]) -> None:
    """In this order. Memory that has not changed is not written to: it may be read-only."""
    pairs = [pair for pair in pairs if _has_memory(pair[0])]
    have_changed = read_together([_has_changed(*pair) for pair in pairs])
    changed = {_memory_key(tensor) for tensor, _ in compress(pairs, have_changed)}
    for tensor, original in pairs if changed else ():
        if _memory_key(tensor) in changed:  # an earlier pair may have written over this one
            _overwrite(tensor, original)


def _has_memory(tensor: Tensor) -> bool:
    return not (tensor.is_meta or private.is_fake(tensor) or is_freed(tensor))


def _has_changed(tensor: Tensor, original: StoredTensor) -> Flag:
    parts = (part for part in original.parts_beside(tensor) if part[0].shape == part[1].shape)
    flags = (bits_differ(old, new) for old, new in parts)
    if original.is_spilled:
        return any(map(read_now, flags))
    flag = next(flags, False)
    return flag if isinstance(flag, bool) else as_small_mask(flag)


def _overwrite(tensor: Tensor, original: StoredTensor) -> None:
    for old, new in original.parts_beside(tensor):
        if new.shape == old.shape:
            overwrite(new, old)


def _overwrite_all(pairs: list[tuple[Tensor, StoredTensor]]) -> None:
    """For ``.data`` of parameters, whose writes autograd does not notice. Most take one call."""
    targets, sources = [], []
    for tensor, original in pairs:
        if _is_writable_block(tensor) and not original.is_spilled:
            targets.append(tensor)
            sources.append(original.load())
        else:
            _overwrite(tensor, original)
    if targets:
        private.copy_all(targets, sources)


def _is_writable_block(tensor: Tensor) -> bool:
    return is_dense_block(tensor) and not tensor.is_inference()


def _memory_key(tensor: Tensor) -> int:
    return private.storage_id(tensor) if is_plain(tensor) else id(tensor)
