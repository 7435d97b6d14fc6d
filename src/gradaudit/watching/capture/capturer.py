"""Decides which steps are captured, and writes them together with the other ranks.

Whatever fails here costs a capture, and changes neither the verdict nor a guard's decision.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from torch import Tensor

from gradaudit.capturing import writing
from gradaudit.capturing.manifest import Manifest
from gradaudit.capturing.state import describe_model, describe_optimizer
from gradaudit.capturing.values import Encoder
from gradaudit.live.calls.noted_call import Forward, NotedCall
from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Tracked, gradient_prints
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import describe_failure, raise_if_from_signal_handler
from gradaudit.report.printable import printable
from gradaudit.report.report import Capture
from gradaudit.report.standard_error import tell
from gradaudit.torch_api import distributed, private
from gradaudit.watching.capture.batches import Batches, MicroBatch, describe_batch
from gradaudit.watching.capture.spikes import RecentRange, Spike
from gradaudit.watching.events import Backward
from gradaudit.watching.observers.observers import Observers
from gradaudit.watching.optimizers import Optimizers
from gradaudit.watching.peers import Peers
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.step_record import Outcome, StepRecord

_MOST_ERRORS = 3  # that get a capture; of spikes, the first and the largest since are kept
_MOST_SPIKES_NOTED = 10
_LEAST_RISE_OF_A_LOSS, _LEAST_RISE_OF_A_GRADIENT = 0.25, 2.0
_LARGER_SPIKE = 2.0  # times the kept one, so that a spiky run does not write for ever


@dataclass(frozen=True)
class _Request:
    """What one rank asks all to write."""

    reason: str
    spike: float | None  # its size; None for an error
    draft: str
    name: str


class Capturer:
    """The monitor calls these methods as its own work."""

    def __init__(
        self,
        folder: Path,
        inventory: Inventory,
        optimizers: Optimizers,
        observers: Observers,
        log: RunLog,
    ) -> None:
        self._folder, self._inventory, self._optimizers = folder, inventory, optimizers
        self._buffers, self._log = observers.buffers, log
        self._batches = Batches(observers.buffers, observers.is_weight)
        self._running: MicroBatch | None = None
        self._kept: WeakKeyDictionary[Backward, MicroBatch] = WeakKeyDictionary()
        self._gradients: WeakKeyDictionary[Backward, Fingerprints] = WeakKeyDictionary()
        self._ranges: dict[int, tuple[RecentRange, RecentRange]] = {}  # by optimizer
        self._errors_seen = self._errors_captured = self._spikes_noted = 0
        self._spikes: list[tuple[float, Capture | None]] = []
        self._last_step = -1  # that was captured

    def before_call(self, call: NotedCall, args: Any, kwargs: Any) -> None:
        with self._harmless("a model's arguments could not be kept for a capture"):
            self._batches.before_call(call, args, kwargs)

    def before_backward(self, forward: Forward, roots: Sequence[Tensor]) -> None:
        with self._harmless("a batch could not be kept for a capture"):
            self._running = self._batches.behind(forward, roots)

    def after_backward(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        """Measure the gradient now, since clipping would hide a spike."""
        batch, self._running = self._running, None
        if batch is not None:
            self._kept[backward] = batch
        with self._harmless("a gradient could not be measured for a capture"):
            self._gradients[backward] = gradient_prints(reached)

    def before_update(self, record: StepRecord, peers: Peers) -> None:
        """Capture a step that has been judged, if this rank or any other has a reason."""
        with self._harmless(f"step {record.step:,} was not captured"):
            own = self._request(record.step, self._new_error() or self._spike_in(record))
            is_error = own is not None and own.spike is None
            text = None if own is None else msgspec.json.encode(own).decode()
            if (text := peers.agree_on_capture(text, is_error)) is not None:
                self._capture(msgspec.json.decode(text, type=_Request), record, peers)
        self._batches.step_ended()

    def without_update(self) -> None:
        """Capture the batch of an error that ends the run before its step, on this rank alone."""
        optimizers = self._optimizers
        for each in (*optimizers.watched, optimizers.by_hand):
            record = each.new_record(optimizers.step_of(each))
            if record.applied and (request := self._request(record.step, self._new_error())):
                with self._harmless(f"step {record.step:,} was not captured"):
                    self._capture(request, record, Peers())

    # Whether to capture

    def _new_error(self) -> str | None:
        new, self._errors_seen = self._log.errors[self._errors_seen :], len(self._log.errors)
        return f"{new[0].rule} at step {new[0].step:,}: {new[0].message}" if new else None

    def _spike_in(self, record: StepRecord) -> Spike | None:
        if record.outcome is not Outcome.APPLIED or not record.applied:
            return None
        if record.number not in self._ranges:
            self._ranges[record.number] = (
                RecentRange("the loss", _LEAST_RISE_OF_A_LOSS),
                RecentRange("the gradient's norm", _LEAST_RISE_OF_A_GRADIENT),
            )
        losses, norms = self._ranges[record.number]
        spikes = losses.add(record.loss), norms.add(self._norm_after(record.applied[-1]))
        spike = next(filter(None, spikes), None)
        if spike is not None and self._spikes_noted < _MOST_SPIKES_NOTED:
            self._spikes_noted += 1
            rank = "" if self._log.rank is None else f" of rank {self._log.rank}"
            self._log.note(f"at step {record.step:,}{rank} {spike.description}")
        return spike

    def _norm_after(self, backward: Backward) -> float | None:
        if (prints := self._gradients.get(backward)) is None:
            return None
        return math.hypot(*map(prints.norm, prints.keys)) / backward.loss_scale

    def _request(self, step: int, cause: str | Spike | None) -> _Request | None:
        if cause is None or step == self._last_step:
            return None
        names = writing.new_draft_name(), writing.free_name(self._folder, step)
        if isinstance(cause, str):
            return _Request(cause, None, *names) if self._errors_captured < _MOST_ERRORS else None
        is_wanted = len(self._spikes) < 2 or cause.size > _LARGER_SPIKE * self._spikes[-1][0]
        return _Request(cause.description, cause.size, *names) if is_wanted else None

    # Writing

    def _capture(self, request: _Request, record: StepRecord, peers: Peers) -> None:
        self._last_step, capture = record.step, None
        try:
            capture = self._write_with_peers(request, record, peers)
            self._log.captures.append(capture)
            self._tell(f"captured step {record.step:,} in {capture.path}: {request.reason}")
        finally:  # a failure counts too, or a full disk would be tried for ever
            if request.spike is None:
                self._errors_captured += 1
            else:
                self._keep_spike(request.spike, capture)

    def _keep_spike(self, size: float, capture: Capture | None) -> None:
        replaced = self._spikes.pop()[1] if len(self._spikes) > 1 else None
        if replaced is not None and capture is not None:
            writing.remove(Path(replaced.path))
            self._log.captures.remove(replaced)
        self._spikes.append((size, capture or replaced))

    def _write_with_peers(self, request: _Request, record: StepRecord, peers: Peers) -> Capture:
        draft, target = self._folder / request.draft, self._folder / request.name
        try:
            own_failure = None
            try:
                writing.write_rank(draft, *self._describe(request, record))
            except Exception as error:
                own_failure = _cause_of(error)
            if (failure := peers.wait_for_capture(own_failure)) is not None:
                raise UsageError(failure)
            writing.publish(draft, target)
        finally:
            writing.remove(draft)
        return Capture(record.step, str(target), request.reason)

    def _describe(
        self, request: _Request, record: StepRecord
    ) -> tuple[Manifest, dict[str, Tensor]]:
        if record.is_partitioned or private.in_backward():
            raise UsageError("its optimizer moves weights before the step can be judged")
        if any(distributed.is_flattened(parameter.tensor) for parameter in record.parameters):
            raise UsageError("the first FSDP has flattened its weights")
        batches = [self._kept[backward] for backward in record.applied if backward in self._kept]
        calls = [call for batch in batches for call in batch.calls]
        models, encoder = self._inventory.models, Encoder()
        earlier = [self._buffers.by_name(m, calls[0].buffers if calls else {}) for m in models]
        optimizers = [own for each in self._optimizers.watched if (own := each.get()) is not None]
        manifest = Manifest(
            record.step,
            printable(request.reason),
            self._log.rank or 0,
            [describe_model(model, n, encoder, earlier[n]) for n, model in enumerate(models)],
            [describe_optimizer(each, n, encoder, models) for n, each in enumerate(optimizers)],
            [describe_batch(batch, n, encoder, models) for n, batch in enumerate(batches)],
        )
        return manifest, encoder.tensors

    @contextmanager
    def _harmless(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = f"{consequence}: {_cause_of(error)}"
            if self._log.note(text):
                self._tell(f"{text}; the training goes on")

    def _tell(self, text: str) -> None:
        if not self._log.rank:
            tell(f"gradaudit: {printable(text)}\n")


def _cause_of(error: Exception) -> str:
    raise_if_from_signal_handler(error)
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return str(error) if isinstance(error, UsageError) else describe_failure(error)
