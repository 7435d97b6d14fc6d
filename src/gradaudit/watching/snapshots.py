"""Takes the digests of each trained model: before its first update, at checkpoints, at the end."""

import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradaudit.live.inventory import Inventory, plain_name, unwrapped
from gradaudit.live.own_work import OwnWork
from gradaudit.numerics.digests import name_of_dtype, sha256_of
from gradaudit.numerics.tensors import dense, held_tensors, is_freed
from gradaudit.report.failures import describe_failure, raise_if_from_signal_handler
from gradaudit.report.finding import Box, some_of
from gradaudit.report.provenance import Digest, Moment, Snapshot, WeightHistory
from gradaudit.report.unchecked import Unchecked, UncheckedError
from gradaudit.torch_api import deepspeed, distributed, private
from gradaudit.watching.observers.observers import Observers
from gradaudit.watching.optimizers import Optimizers, WatchedOptimizer

_BYTES_HASHED_AT_ONCE = 2**26
_MOST_SNAPSHOTS = 100  # of one model; the start and the latest ones are kept
_FREE_SECONDS, _TIME_SHARE = 1.0, 0.01  # for checkpoints that nobody has announced
_MOST_MODELS = 100  # a sweep may train any number


@dataclass
class _Trained:
    """It holds the model's tables of tensors, so that a model that is freed still gets its end."""

    history: WeightHistory
    model: Callable[[], nn.Module | None]
    entries: list[private.StateEntry] = field(default_factory=list)
    shards: dict[str, Tensor] = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)  # the parameters that steps may have moved
    gap: str = ""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """After an evaluation FSDP leaves gathered copies where the shards were."""
        if (model := self.model()) is not None:
            self.entries = list(private.state_entries(unwrapped(model)))
        for own_name, table, key in self.entries:
            name, tensor = plain_name(own_name), table[key]
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                if distributed.is_dtensor(tensor):
                    self.shards[name] = tensor
                yield name, self.shards.get(name, tensor)


class Snapshots:
    """A failure is written into the snapshot, and changes neither the verdict nor a guard."""

    def __init__(
        self, inventory: Inventory, optimizers: Optimizers, observers: Observers, work: OwnWork
    ) -> None:
        self._inventory, self._optimizers = inventory, optimizers
        self._weights, self._work = observers.weights, work
        self._models: list[_Trained] = []
        self._began, self._seconds = time.perf_counter(), 0.0
        self._own_name = uuid.uuid4().hex
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._first_buffers = WeakIdKeyDictionary()  # their digests, before any forward

    def histories(self, job: str | None) -> list[WeightHistory]:
        name = job or self._own_name
        return [
            replace(each.history, key=f"{name}/{number}", snapshots=[*each.history.snapshots])
            for number, each in enumerate(self._models)
        ]

    def before_call(self, module: nn.Module) -> None:
        """Hash its buffers once, since a forward moves them before the first update."""
        if module not in self._called:
            self._called.add(module)
            for buffer in module.buffers():
                if buffer not in self._first_buffers and not _obstacle(buffer):
                    with Unchecked().guard("a buffer"):  # it fails again at the start, and is told
                        self._first_buffers[buffer] = _digest("", buffer)

    def before_update(self, optimizer: WatchedOptimizer) -> None:
        """Begin the history of each model that this optimizer is the first to move."""
        known = [each.model() for each in self._models]
        moved = {*optimizer.parameters, *optimizer.masters}
        for model in self._inventory.models:
            is_trained = not moved.isdisjoint(self._inventory.parameters_in(model))
            if is_trained and model not in known and len(self._models) < _MOST_MODELS:
                history = WeightHistory("", type(unwrapped(model)).__name__)
                self._models.append(_Trained(history, weakref.ref(model, self._model_died)))
                self._take(self._models[-1], "start")

    def weights_loaded(self, module: nn.Module, place: str) -> None:
        self._called.clear()
        for buffer in module.buffers():
            self._first_buffers.pop(buffer, None)
        loaded = {id(tensor) for tensor in module.parameters() if self._is_trained(tensor)}
        for each in self._models:
            if not each.gap and any(id(tensor) in loaded for _, tensor in each.tensors()):
                each.gap = f"load_state_dict(){place} replaced them at step {self._step:,}"

    def take(self, moment: Moment) -> None:
        for each in self._due(moment):
            self._take(each, moment)

    def state_saved(self) -> None:
        """Count the saving of an optimizer's state as a checkpoint, within a share of the time."""
        start = time.perf_counter()
        if self._seconds <= _FREE_SECONDS + _TIME_SHARE * (start - self._began):
            self.take("checkpoint")
            self._seconds += time.perf_counter() - start
        for each in self._due("checkpoint"):
            each.history.dropped += 1

    def _due(self, moment: Moment) -> list[_Trained]:
        """Return the models to hash now. A trainer may announce one checkpoint several times."""
        live = [each for each in self._models if each.entries]
        return [m for m in live if moment == "end" or m.history.snapshots[-1].step != self._step]

    @property
    def _step(self) -> int:
        return self._optimizers.latest_step + 1

    def _model_died(self, model: object) -> None:
        for each in self._models:
            if each.model is model and each.entries and self._work.is_users_turn():
                self._work.check(self._take, each, "end")

    def _take(self, trained: _Trained, moment: Moment) -> None:
        snapshots = trained.history.snapshots
        try:
            tensors = dict(trained.tensors())
            snapshot = Snapshot(moment, self._step, self._digests(tensors, moment), trained.gap)
            if snapshots and not snapshot.gap:
                snapshot = replace(snapshot, gap=self._gap(trained, tensors, snapshot))
        except Exception as error:
            raise_if_from_signal_handler(error)
            why = error if isinstance(error, UncheckedError) else describe_failure(error)
            snapshot = Snapshot(moment, self._step, (), f"they could not be hashed: {why}")
        snapshots.append(snapshot)
        if len(snapshots) > _MOST_SNAPSHOTS:
            del snapshots[1]
            trained.history.dropped += 1
        if moment == "end":
            trained.entries, trained.shards = [], {}

    def _digests(self, tensors: dict[str, Tensor], moment: Moment) -> tuple[Digest, ...]:
        known: dict[int, Digest] = {}  # tied weights are hashed once
        for name, tensor in tensors.items():
            if obstacle := _obstacle(tensor):
                raise UncheckedError(f"{name} is {obstacle}")
            if id(tensor) not in known:
                earlier = self._first_buffers.get(tensor) if moment == "start" else None
                known[id(tensor)] = earlier or _digest(name, tensor)
        return tuple(replace(known[id(tensor)], name=name) for name, tensor in tensors.items())

    def _gap(self, trained: _Trained, tensors: dict[str, Tensor], snapshot: Snapshot) -> str:
        """Say what has changed that no step has judged: after the last one, or while frozen."""
        parameters = {
            n: tensor for n, tensor in tensors.items() if isinstance(tensor, nn.Parameter)
        }
        trained.trained |= {name for name, tensor in parameters.items() if self._is_trained(tensor)}
        first = set(trained.history.snapshots[0].digests)
        unexplained = parameters.keys() - trained.trained
        if names := [d.name for d in snapshot.digests if d.name in unexplained and d not in first]:
            return f"no step accounts for the change of {some_of(names)}"
        tracked = filter(None, map(self._inventory.get, parameters.values()))
        if self._weights.have_moved(list(tracked)):
            return f"they were changed after step {self._step - 1:,}, outside any step"
        return ""

    def _is_trained(self, tensor: Tensor) -> bool:
        tracked = self._inventory.get(tensor)
        return tracked is not None and (tracked.ever_stepped or tracked.ever_reached)


def _obstacle(tensor: Tensor) -> str:
    """Say why a tensor's elements cannot be read as a checkpoint would hold them."""
    if deepspeed.is_partitioned(tensor) or distributed.is_flattened(tensor):
        return "flattened, as by DeepSpeed or the first FSDP"
    local = distributed.inner(tensor)
    if nn.parameter.is_lazy(tensor) or local.is_meta or is_freed(local):
        return "not in memory"
    return ""


def _digest(name: str, tensor: Tensor) -> Digest:
    local = distributed.finished_inner(tensor).detach()
    part: Box = ()
    if local.shape != tensor.shape:
        offsets = distributed.part_of(tensor, distributed.rank()).offsets
        part = tuple((at, at + size) for at, size in zip(offsets, local.shape, strict=True))
    held = held_tensors(local).values()  # of a quantised weight, which matches no file
    dtype = type(local).__name__ if held else name_of_dtype(local.dtype)
    slices = (rows for whole in held or [local] for rows in _slices(dense(whole)))
    return Digest(name, tuple(tensor.shape), dtype, sha256_of(slices), part)


def _slices(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.nbytes <= _BYTES_HASHED_AT_ONCE:
        return (tensor,)
    return tuple(tensor.split(max(len(tensor) * _BYTES_HASHED_AT_ONCE // tensor.nbytes, 1)))
