"""``load_step``: a captured step, opened so that it can be run again."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.capturing.manifest import CallEntry, MicroBatchEntry
from gradaudit.capturing.reading import StepFiles, ranks_in
from gradaudit.capturing.state import restore_state
from gradaudit.live.inventory import each_of
from gradaudit.numerics.digests import dtype_named
from gradaudit.numerics.random_state import GlobalRandomState
from gradaudit.report.errors import UsageError
from gradaudit.torch_api import distributed
from gradaudit.torch_api.call_settings import CallSettings


def load_step(
    path: str | os.PathLike[str],
    *,
    rank: int | None = None,
    device: torch.device | str | None = None,
) -> "CapturedStep":
    """Open a step that ``capture=`` has written. No code from the folder is run.

    ``rank`` chooses whose batch it gives: by default this process's, or else the lowest. The batch
    is put on ``device``, or else where it was; on a machine without that device, on the host.
    """
    folder = Path(path)
    ranks = ranks_in(folder)
    if rank is None:
        rank = distributed.rank() if distributed.rank() in ranks else ranks[0]
    if rank not in ranks:
        raise UsageError(f"{folder} has no rank {rank!r}; it has {', '.join(map(str, ranks))}")
    return CapturedStep(StepFiles(folder, rank), ranks, device)


class Call(tuple[tuple[Any, ...], dict[str, Any]]):
    """The ``(args, kwargs)`` of one model call. ``module`` is its path in the model, or ""."""

    module: str
    _random_state: GlobalRandomState
    _settings: CallSettings
    _grad_enabled: bool

    @contextmanager
    def context(self) -> Iterator[None]:
        """Set the random state, autocast and gradient mode with which this call began."""
        self._random_state.restore()
        with self._settings.entered(), torch.set_grad_enabled(self._grad_enabled):
            yield


@dataclass(frozen=True)
class MicroBatch:
    """What led to one backward. ``tensors`` entered its loss outside the models, in that order."""

    calls: list[Call]
    tensors: list[Tensor]
    loss: Tensor


class CapturedStep:
    """One rank's part of a step, as it was before the update."""

    def __init__(
        self, files: StepFiles, ranks: list[int], device: torch.device | str | None
    ) -> None:
        manifest = files.manifest
        self.step, self.reason = manifest.step, manifest.reason
        self.rank, self.ranks = manifest.rank, ranks
        self._files = files
        self._devices = _devices({entry.device for entry in manifest.tensors.values()}, device)
        with files.as_damage():
            self.micro_batches = list(map(self._micro_batch, manifest.micro_batches))

    @property
    def calls(self) -> list[Call]:
        return [call for batch in self.micro_batches for call in batch.calls]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for batch in self.micro_batches for tensor in batch.tensors]

    def restore(
        self,
        model: nn.Module | Iterable[nn.Module],
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
    ) -> None:
        """Put back weights, buffers, modes, optimizer state and random state, and clear gradients.

        Nothing is changed unless everything fits.
        """
        models = each_of(model, nn.Module, "model")
        restore_state(self._files, models, each_of(optimizer, Optimizer, "optimizer"))
        for call in self.calls[:1]:
            call._random_state.restore()

    def __repr__(self) -> str:
        return f"<CapturedStep {self.step} of rank {self.rank}: {self.reason!r}>"

    def _micro_batch(self, entry: MicroBatchEntry) -> MicroBatch:
        values = [entry.tensors, entry.loss, *(call.arguments for call in entry.calls)]
        tensors, loss, *arguments = self._files.as_they_were(values, self._devices)
        return MicroBatch(list(map(self._call, entry.calls, arguments)), tensors, loss)

    def _call(self, entry: CallEntry, arguments: Any) -> Call:
        args, kwargs = arguments
        call = Call((args, kwargs))
        call.module, call._grad_enabled = entry.module, entry.grad_enabled
        states = self._files.on_host(entry.random_state)
        call._random_state = GlobalRandomState.from_table(states, self._devices.values())
        autocast = [
            (self._devices[kind].type, dtype)
            for kind, name in entry.autocast.items()
            if kind in self._devices and (dtype := dtype_named(name))
        ]
        call._settings = CallSettings(tuple(autocast))
        return call


def _devices(kinds: set[str], wanted: torch.device | str | None) -> dict[str, torch.device]:
    """Choose a device for each kind. What lay on the host beside an accelerator stays there."""
    host, main = torch.device("cpu"), min(kinds - {"cpu"}, default="cpu")
    if wanted is None:
        present = torch.accelerator.current_accelerator(check_available=True)
        wanted = main if present is not None and present.type == main else host
    return dict.fromkeys(kinds, host) | {main: torch.device(wanted)}
