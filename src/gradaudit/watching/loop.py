"""What happens at each event of a training loop."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.auditing.examination import Examination
from gradaudit.numerics import thresholds
from gradaudit.numerics.random_state import RandomState
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import interrupts_deferred
from gradaudit.watching.cheap_checks import CheapChecks
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.ledger import Ledger
from gradaudit.watching.live_recording import LiveRecording
from gradaudit.watching.memory_limit import default_limit
from gradaudit.watching.ranks import Ranks, is_distributed
from gradaudit.watching.rules.idle_rows import may_select_rows
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.schedule import Plan, Schedule
from gradaudit.watching.step_audit import audit_backward


class Loop:
    """Steps are counted for each optimizer. Between two steps one ``Plan`` is in force."""

    def __init__(
        self, inventory: Inventory, log: RunLog, every: int | None, max_memory: int | None
    ) -> None:
        self.inventory, self.log, self.ledger = inventory, log, Ledger()
        self.ranks: Ranks | None = None
        self.busy = False  # our own work must not be mistaken for the user's
        self.plan = Plan()
        self.steps = 0
        self.sizes: list[int] = []  # of the parameters
        self._schedule, self._max_memory = Schedule(every), max_memory
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._checks = CheapChecks(inventory, log)
        self._recording: LiveRecording | None = None
        self._graph_left = False  # the recording is kept for a later backward
        self._was_not_recording = self._joined_midway = False
        self._audits = self._nodes_so_far = 0

    @contextmanager
    def guarded(self, on_audit: bool = False) -> Iterator[None]:
        """A failure of ours becomes an unchecked item, and never stops the training."""
        what = "the audit of a step" if on_audit else "the checks of a step"
        # Only an audit changes modes, random state and modules, which Ctrl-C must not strand.
        with interrupts_deferred() if on_audit else nullcontext():
            was_busy, self.busy, start = self.busy, True, time.perf_counter()
            try:
                with self.log.unchecked.guard(what, self.steps):
                    yield
            finally:
                self.busy = was_busy
                self._schedule.spent(time.perf_counter() - start, on_audit)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        was_busy, self.busy, was_listening = self.busy, True, self._recording is not None
        self.discard_recording()
        try:
            yield
        finally:
            self.busy = was_busy
            if was_listening:
                self.listen()

    def begin_step(self) -> None:
        self._plan_step()
        self.listen()

    def _plan_step(self) -> None:
        with self.guarded():
            self._join_ranks()
            counts = {self._count(o) for o in self.inventory.optimizers} | {self.steps}
            plans = [
                self._schedule.plan(n, self.ranks is not None)
                for n in sorted(counts)
                if n >= self.steps - 1
            ]
            self._joined_midway = len(self.inventory.optimizers) > 1 and self._was_not_recording
            self.plan = Plan(any(p.check for p in plans), any(p.audit for p in plans))
            self._audits = 0
            if self.plan.check:
                self.inventory.refresh()
                self._checks.turn_on(self._limit(), self._saw_call, self.steps)
            else:
                self._checks.turn_off()

    def meet(self, optimizer: Optimizer) -> None:
        """With no model given, a new optimizer is the first sign that training is near."""
        with self.guarded():
            self.inventory.meet(optimizer)
        if self.inventory.open_ended and not self.steps:
            self.discard_recording()
            self.begin_step()

    def listen(self) -> None:
        within_quota = self._audits < thresholds.AUDITS_PER_STEP or self._schedule.every is not None
        if private.in_backward():
            return
        self._was_not_recording = not (self.plan.audit and (within_quota or self._graph_left))
        if self._was_not_recording:
            self.discard_recording()
            return
        with self.guarded(on_audit=True):
            if self._recording is None:
                sharded = self.ranks is not None or is_distributed()
                self._recording = LiveRecording(self.inventory.name_of, self._limit(), sharded)
            self._recording.start()

    def stop_listening(self) -> None:
        if self._recording is not None:
            with self.guarded(on_audit=True):
                self._recording.stop()

    def discard_recording(self) -> None:
        if self._recording is not None:
            with self.guarded(on_audit=True):
                recording, self._recording = self._recording, None
                recording.stop()
                recording.release()

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self.busy:
            return
        self._checks.met_compiled_code()
        if self._recording is not None:
            with self.guarded(on_audit=True):
                self._recording.enter_compiled(function, args, kwargs)

    def leave_compiled(self, result: Any) -> None:
        if self._recording is not None and not self.busy:
            with self.guarded(on_audit=True):
                self._recording.leave_compiled(result)

    def backward(
        self,
        roots: Sequence[Tensor],
        seeds: Sequence[Tensor | None],
        run: Callable[[], None],
        restricted: Any = None,
        retained: bool = False,
    ) -> None:
        """``restricted`` is backward's ``inputs=``, which leaves the rest of the graph unrun."""
        recording, checking = self._recording, self._checks.following
        self.stop_listening()
        nodes = private.next_sequence() - self._nodes_so_far
        self._schedule.saw_graph(nodes, self.steps, self.plan.audit)
        if recording is not None and recording.paused:
            self.log.unchecked.mark("a backward that is called from compiled code", self.steps)
            recording = None
        if recording is not None and restricted is not None:
            names = map(self.inventory.name_of, private.tree_leaves(restricted))
            recording.safely(recording.restrict_to, names)
        if checking:
            with self.guarded(), private.analysing():
                self._join_ranks()
                self._find_models(roots)
                self._checks.before_backward(roots, self.steps)
        self._graph_left = False
        try:
            with ExitStack() as stack:
                if recording is not None:
                    with self.guarded(on_audit=True):
                        recording.end_at(roots, seeds)
                        stack.enter_context(recording.backward())
                run()
            self._after_backward(recording, checking)
            if recording is not None and self.inventory.optimizers:
                self._graph_left = bool(recording.safely(recording.reopen_if_needed, retained))
        finally:
            if not self._graph_left:
                self.discard_recording()
            self._nodes_so_far = private.next_sequence()
        if self.inventory.optimizers:
            self.listen()
        else:  # hand-written updates: each backward is a step
            self.steps += 1
            self.begin_step()

    def before_update(self, optimizer: Optimizer) -> None:
        if not private.in_backward():
            self._pause_for(optimizer)
        if self.plan.check:
            with self.guarded(), private.analysing():
                self._checks.before_update(optimizer, self._count(optimizer), self.ranks)

    def _pause_for(self, optimizer: Optimizer) -> None:
        """Keep the tape only if another optimizer has yet to take its turn on it."""
        count = self._count(optimizer)
        others = (o for o in self.inventory.optimizers if o is not optimizer)
        waiting = any(self._count(other) <= count for other in others)
        if self._recording is not None and self._graph_left and waiting:
            self.stop_listening()
            self._recording.safely(self._recording.retire, self.inventory.named(optimizer))
        else:
            self.discard_recording()

    def stock_step(self, optimizer: Optimizer, entering: bool) -> None:
        if self._checks.following:
            with self.guarded(), private.analysing():
                self._checks.stock_step(optimizer, self._count(optimizer), entering)

    def after_update(self, optimizer: Optimizer) -> None:
        step = self._count(optimizer)
        self._counts[optimizer], self.steps = step + 1, max(self.steps, step + 1)
        if self._checks.following:
            with self.guarded(), private.analysing():
                self._checks.after_update(optimizer, step)
                if self.ranks is not None:
                    self.ranks.poll()
        self._schedule.audit_next = self._checks.idle.wants_audit and self.ranks is None
        self._plan_step()
        if self._checks.following:
            with self.guarded(), private.analysing():
                self._checks.remember(optimizer, step)

    def clipping(self, parameters: list[Tensor]) -> None:
        if self._checks.following and not self.busy:
            with self.guarded():
                self._checks.gradients.clipped([self.inventory.name_of(p) for p in parameters])

    def intent_border(self, entering: bool) -> None:
        if self.busy or not self._checks.following or private.in_backward():
            return
        if Origin.here().outside("torch.nn.modules.module") is None:  # not a mark inside a layer
            with self.guarded(), private.unobserved():
                for optimizer in self.inventory.optimizers:
                    self._checks.intent_border(optimizer, self._count(optimizer), entering)

    def detach(self) -> None:
        """Take the modes and the module hook off again."""
        self.discard_recording()
        self.plan = Plan()
        self._checks.turn_off()

    def finish(self) -> None:
        self.detach()
        with self.guarded():
            self._checks.at_end(self.steps)

    def _count(self, optimizer: Optimizer) -> int:
        return self._counts.get(optimizer, 0)

    def _after_backward(self, recording: LiveRecording | None, checking: bool) -> None:
        audit: Examination | None = None
        if self.plan.check:
            with self.guarded():  # only now has FSDP put its sharded parameters back
                self.inventory.refresh()
                self.sizes = [p.numel() for p in self.inventory.parameters.values()]
        step = self._step_of(recording)
        # Sampling may begin between two optimizers' turns, when a graph is already half built.
        if recording is not None and not (self._joined_midway and recording.tape.unrecorded):
            devices = (parameter.device for parameter in self.inventory.parameters.values())
            with (
                self.guarded(on_audit=True),
                private.analysing(),
                RandomState(devices).revisited(),
            ):
                start = time.perf_counter()
                audit = audit_backward(recording, self.inventory, self.log, self.ledger, step)
                self._audits += audit is not None or recording.failure is not None
                # Recording slowed the user's own pass too, by about half of this.
                self._schedule.spent((time.perf_counter() - start) / 2, on_audit=True)
        if checking:
            with self.guarded(), private.analysing():
                self._checks.after_backward(audit, step, alone=self.ranks is None)

    def _join_ranks(self) -> None:
        if self.ranks is None and is_distributed():
            self.ranks = Ranks(self.log.unchecked)
            self.log.rank = self.ranks.rank

    def _step_of(self, recording: LiveRecording | None) -> int:
        """The count of the optimizer that this backward is for: the one furthest behind."""
        optimizers = self.inventory.optimizers
        if recording is not None and len(optimizers) > 1:
            used = recording.tape.weights.keys()
            optimizers = [o for o in optimizers if not used.isdisjoint(self.inventory.named(o))]
        counts = [self._count(optimizer) for optimizer in optimizers]
        return min((n for n in counts if n >= self.steps - 1), default=self.steps)

    def _find_models(self, roots: Sequence[Tensor]) -> None:
        """With no model given, the first loss shows which ones are in training."""
        if self.inventory.open_ended and self.plan.audit:
            for leaf in private.leaves_behind([r.grad_fn for r in roots if r.grad_fn]):
                self.inventory.name_of(leaf)

    def _saw_call(self, module: torch.nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        training = torch.is_grad_enabled() and not private.in_backward()
        if training and not self.busy and may_select_rows(module):
            with self.guarded(), private.unobserved():
                self._checks.idle.saw_call(module, args, kwargs)

    def _limit(self) -> int:
        return self._max_memory or default_limit(
            p.device for p in self.inventory.parameters.values()
        )
