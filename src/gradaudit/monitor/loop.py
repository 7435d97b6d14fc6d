"""What happens at each event of a training loop."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer

from gradaudit.checks.examination import Examination
from gradaudit.monitor.gradients import GradientCheck
from gradaudit.monitor.idle_rows import IdleRowCheck, may_select_rows
from gradaudit.monitor.inventory import Inventory, local
from gradaudit.monitor.journal import Journal
from gradaudit.monitor.ledger import Ledger
from gradaudit.monitor.live_recording import LiveRecording
from gradaudit.monitor.memory_limit import default_limit
from gradaudit.monitor.ranks import Ranks, is_distributed
from gradaudit.monitor.schedule import Plan, Schedule
from gradaudit.monitor.step_audit import audit_backward
from gradaudit.monitor.untrained import UntrainedCheck
from gradaudit.monitor.weights import WeightCheck
from gradaudit.tape import internals
from gradaudit.tape.origin import Origin
from gradaudit.tape.randomness import RandomState

# By default, how many backward calls of one step are audited when gradients accumulate.
_AUDITS_PER_STEP = 2


class Loop:
    """Steps are counted for each optimizer. Between two steps one ``Plan`` is in force."""

    def __init__(
        self, inventory: Inventory, journal: Journal, every: int | None, max_memory: int | None
    ) -> None:
        self.inventory, self.journal, self.ledger = inventory, journal, Ledger()
        self.ranks: Ranks | None = None
        self.busy = False  # our own work must not be mistaken for the user's
        self.plan = Plan()
        self.steps = 0
        self.sizes: list[int] = []  # of the parameters
        self._schedule, self._max_memory = Schedule(every), max_memory
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._gradients, self._weights = GradientCheck(journal), WeightCheck(journal)
        self._idle, self._untrained = (
            IdleRowCheck(inventory, journal),
            UntrainedCheck(inventory, journal),
        )
        self._recording: LiveRecording | None = None
        self._call_hook = ExitStack()
        self._compiles = False
        self._audits = self._nodes_so_far = 0
        self._finite_loss = True
        self._affordable = True

    @contextmanager
    def guarded(self, on_audit: bool = False) -> Iterator[None]:
        """A failure of ours becomes an unchecked item, and never stops the training."""
        was_busy, self.busy, start = self.busy, True, time.perf_counter()
        try:
            yield
        except Exception as error:
            self.journal.leave(
                f"gradaudit failed: {type(error).__name__}: {error}"[:300], self.steps
            )
        finally:
            self.busy = was_busy
            self._schedule.spent(time.perf_counter() - start, on_audit)

    @contextmanager
    def looking_away(self) -> Iterator[None]:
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
            counts = {self._counts.get(o, 0) for o in self.inventory.optimizers} | {self.steps}
            plans = [
                self._schedule.plan(n, self.ranks is not None)
                for n in sorted(counts)
                if n >= self.steps - 1
            ]
            self.plan = Plan(any(p.check for p in plans), any(p.audit for p in plans))
            self._audits = 0
            self._call_hook.close()
            self._idle.forget()
            if self.plan.check:
                self.inventory.refresh()
                self._affordable = self._copies_fit()
                if not self._compiles:  # a global hook would make compiled code recompile
                    self._call_hook.enter_context(
                        register_module_forward_hook(self._saw_call, with_kwargs=True)
                    )
            if not (self.plan.check and self._affordable):
                self._gradients.forget()
                self._weights.forget()

    def meet(self, optimizer: Optimizer) -> None:
        """With no model given, a new optimizer is the first sign that training is near."""
        with self.guarded():
            self.inventory.meet(optimizer)
        if self.inventory.open_ended and not self.steps:
            self.discard_recording()
            self.begin_step()

    def listen(self) -> None:
        within_quota = self._audits < _AUDITS_PER_STEP or self._schedule.every is not None
        if (
            self.plan.audit
            and within_quota
            and self._recording is None
            and not internals.in_backward()
        ):
            with self.guarded(on_audit=True):
                sharded = self.ranks is not None or is_distributed()
                self._recording = LiveRecording(self.inventory.name_of, self._limit(), sharded)
                self._recording.start()

    def stop_listening(self) -> None:
        if self._recording is not None:
            self._recording.stop()

    def discard_recording(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()
            recording.release()

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self.busy:
            return
        if not self._compiles:
            self._compiles = True
            self._call_hook.close()
            self._idle.forget()
            self.journal.note("idle-rows cannot see the tokens of a run with compiled code")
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
    ) -> None:
        """``restricted`` is backward's ``inputs=``, which leaves the rest of the graph unrun."""
        recording, checking = self._recording, self.plan.check and self._affordable
        self.stop_listening()
        nodes = internals.next_sequence() - self._nodes_so_far
        self._schedule.saw_graph(nodes, self.steps, self.plan.audit)
        if recording is not None and recording.paused:
            self.journal.leave("a backward that is called from compiled code", self.steps)
            recording = None
        if recording is not None and restricted is not None:
            recording.restrict_to(restricted)
        if checking:
            with self.guarded(), internals.analysing():
                self._finite_loss = all(bool(local(root).isfinite().all()) for root in roots)
                self._join_ranks()
                self._find_models(roots)
                self._gradients.before_backward(self.inventory.parameters)
        try:
            with ExitStack() as stack:
                if recording is not None:
                    with self.guarded(on_audit=True):
                        recording.end_at(roots, seeds)
                        stack.enter_context(recording.backward())
                run()
            self._after_backward(recording, checking)
        finally:
            self.discard_recording()
            self._nodes_so_far = internals.next_sequence()
        if self.inventory.optimizers:
            self.listen()
        else:  # hand-written updates: each backward is a step
            self.steps += 1
            self.begin_step()

    def before_update(self, optimizer: Optimizer) -> None:
        if not internals.in_backward():
            self.discard_recording()
        if not self.plan.check:
            return
        with self.guarded(), internals.analysing():
            step, parameters = self._counts.get(optimizer, 0), self.inventory.named(optimizer)
            self._untrained.before_update(optimizer, step)
            if not self._affordable:
                return
            self._weights.compare(parameters, step, self._idle.self_normalising)
            found_inf = getattr(optimizer, "found_inf", None)  # a scaler's fused step skips itself
            if not internals.in_backward() and (found_inf is None or not found_inf):
                self._gradients.before_update(parameters, step, self.ranks, self._finite_loss)

    def after_update(self, optimizer: Optimizer) -> None:
        step = self._counts.get(optimizer, 0)
        self._counts[optimizer], self.steps = step + 1, max(self.steps, step + 1)
        if self.plan.check and self._affordable:
            with self.guarded(), internals.analysing():
                parameters = self.inventory.named(optimizer)
                if not getattr(optimizer, "found_inf", False):
                    self._weights.after_update(optimizer, parameters, step)
                if self.ranks is not None:
                    self.ranks.poll()
        self._schedule.audit_next = self._idle.wants_audit and self.ranks is None
        self._plan_step()
        if self.plan.check and self._affordable:
            with self.guarded(), internals.analysing():
                parameters = self.inventory.named(optimizer)
                self._gradients.after_update(parameters)
                self._weights.remember(parameters)

    def clipping(self, parameters: list[Tensor]) -> None:
        if self.plan.check and not self.busy:
            with self.guarded():
                self._gradients.clipped([self.inventory.name_of(p) for p in parameters])

    def intent_border(self, entering: bool) -> None:
        """Edits before an ``intended`` block are not its own, and those inside it are."""
        if self.busy or not (self.plan.check and self._affordable) or internals.in_backward():
            return
        if Origin.here().outside("torch.nn.modules.module") is None:  # not a mark inside a layer
            with self.guarded(), internals.unobserved():
                for optimizer in self.inventory.optimizers:
                    step, parameters = (
                        self._counts.get(optimizer, 0),
                        self.inventory.named(optimizer),
                    )
                    self._weights.compare(parameters, step, self._idle.self_normalising)
                    self._gradients.excuse_edits(parameters, step, inside=not entering)

    def finish(self) -> None:
        self.discard_recording()
        self._call_hook.close()
        self.plan = Plan()
        with self.guarded():
            self._idle.at_end()
            self._untrained.at_end()
        self._gradients.forget()
        self._weights.forget()

    def _after_backward(self, recording: LiveRecording | None, checking: bool) -> None:
        audit: Examination | None = None
        if self.plan.audit:
            with self.guarded():  # only now has FSDP put its sharded parameters back
                self.inventory.refresh()
                self.sizes = [p.numel() for p in self.inventory.parameters.values()]
        step = self._step_of(recording)
        if recording is not None:
            devices = (parameter.device for parameter in self.inventory.parameters.values())
            with (
                self.guarded(on_audit=True),
                internals.analysing(),
                RandomState(devices).revisited(),
            ):
                start = time.perf_counter()
                audit = audit_backward(recording, self.inventory, self.journal, self.ledger, step)
                self._audits += audit is not None or recording.failure is not None
                # Recording slowed the user's own pass too, by about half of this.
                self._schedule.spent((time.perf_counter() - start) / 2, on_audit=True)
        if checking:
            with self.guarded(), internals.analysing():
                weights = audit.tape.weights.items() if audit else ()
                delivered = {n: w.applied for n, w in weights if w.applied is not None and w.tapped}
                alone = self.ranks is None  # else .grad also holds the other ranks' rows
                added = self._gradients.after_backward(
                    self.inventory.parameters, Origin.here(), delivered if alone else {}
                )
                self._idle.after_backward(added if alone else delivered, audit, step)

    def _join_ranks(self) -> None:
        if self.ranks is None and is_distributed():
            self.ranks = Ranks()
            self.journal.rank = self.ranks.rank

    def _step_of(self, recording: LiveRecording | None) -> int:
        """The count of the optimizer that this backward is for: the one furthest behind."""
        optimizers = self.inventory.optimizers
        if recording is not None and len(optimizers) > 1:
            used = recording.tape.weights.keys()
            optimizers = [o for o in optimizers if not used.isdisjoint(self.inventory.named(o))]
        counts = [self._counts.get(optimizer, 0) for optimizer in optimizers]
        return min((n for n in counts if n >= self.steps - 1), default=self.steps)

    def _find_models(self, roots: Sequence[Tensor]) -> None:
        """With no model given, the first loss shows which ones are in training."""
        if self.inventory.open_ended and self.plan.audit:
            for leaf in internals.leaves_behind([r.grad_fn for r in roots if r.grad_fn]):
                self.inventory.name_of(leaf)

    def _saw_call(self, module: torch.nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        training = torch.is_grad_enabled() and not internals.in_backward()
        if training and not self.busy and may_select_rows(module):
            with self.guarded(), internals.unobserved():
                self._idle.saw_call(module, args, kwargs)

    def _copies_fit(self) -> bool:
        size = sum(local(p).nbytes for p in self.inventory.parameters.values())
        if 3 * size <= self._limit():
            return True
        self.journal.leave(
            "gradients and weights between steps: copies would pass max_memory", self.steps
        )
        return False

    def _limit(self) -> int:
        return self._max_memory or default_limit(
            p.device for p in self.inventory.parameters.values()
        )
