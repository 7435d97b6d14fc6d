"""Puts back whatever calling the user's loss changed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.numerics.random_state import GlobalRandomState, HostGenerator
from gradaudit.numerics.tensors import overwrite, same_bits
from gradaudit.report.failures import logger
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.record.recording import Recording
from gradaudit.torch_api import private
from gradaudit.torch_api.patches import Patch, applied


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
        self._modules: dict[nn.Module, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
        self._buffers: list[tuple[Tensor, Tensor]] = []
        self._random = GlobalRandomState(_devices_in_use(parameters.values()), generators)
        for module in modules:
            self._save_module(module)

    @contextmanager
    def borrowed(self, snapshots: bool = True) -> Iterator[Recording]:
        """Lend a recording for one call of the user's code, and undo that call afterwards.

        Use it within ``interrupts_deferred``, so that Ctrl-C cannot land in the undoing.
        """
        recording = Recording(lambda tensor: self._names.get(id(tensor)), self._budget, snapshots)
        recording.must_be_undone = recording.builder.clears_new_memory = True
        recording.builder.on_leaf = self.set_gradient_aside
        recording.builder.originals = self.originals
        patches = {
            Patch.BEFORE_ANY_MODULE: lambda module, _: self._save_module(module),
            Patch.GLOBAL_HOOK_WARNING: None,
        }
        try:
            for parameter in self.parameters.values():
                parameter.grad = None
            torch.clear_autocast_cache()
            with applied(patches):
                yield recording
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

    def release(self) -> None:
        for original in self.originals.values():
            original.free()

    def set_gradient_aside(self, leaf: Tensor) -> None:
        """Keep a backward from adding to a ``.grad`` that is not ours."""
        if id(leaf) not in self._names:
            self._gradients.setdefault(id(leaf), (leaf, leaf.grad))
            leaf.grad = None

    def _save_module(self, module: nn.Module) -> None:
        if module not in self._modules:
            self._modules[module] = [(t, dict(t)) for t in private.attribute_tables(module)]
            self._buffers += [(b, b.data) for b in module.buffers(recurse=False)]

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
        self._random.restore()
        for generator, state in recording.builder.generators.items():
            generator.set_state(state)
        for tensor, original in recording.builder.aliasing.originals():
            _put_back(tensor, original)
        # Last, since a recording with moved weights takes those for the originals.
        for parameter, storage, _ in self._storages:
            _put_back(storage, self.originals[id(parameter)])


def _put_back(tensor: Tensor, original: StoredTensor) -> None:
    if tensor.is_meta or private.is_fake(tensor):
        return
    for old, new in original.parts_beside(tensor):
        if new.shape == old.shape and not same_bits(new, old):
            overwrite(new, old)


def _devices_in_use(tensors: Iterable[Tensor]) -> set[torch.device]:
    devices = {tensor.device for tensor in tensors}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return devices
