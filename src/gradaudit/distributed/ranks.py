"""The other ranks of a job, as the monitor's peers."""

import random
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from gradaudit.auditing.examination import Examination
from gradaudit.distributed.answers import StepComparer
from gradaudit.distributed.builder import RankBuilder
from gradaudit.distributed.comparisons import Comparisons
from gradaudit.distributed.deliveries import Deliveries
from gradaudit.distributed.ending import merged_report
from gradaudit.distributed.heartbeat import beating
from gradaudit.distributed.job_audit import AuditAcrossRanks
from gradaudit.distributed.lockstep import WHAT, Lockstep
from gradaudit.distributed.recording import RankRecording
from gradaudit.distributed.registry import RankRegistry
from gradaudit.distributed.scalings import Scalings, take_scalings
from gradaudit.distributed.statement_writer import OwnShare
from gradaudit.distributed.step_vote import StepVote
from gradaudit.distributed.transfers import Traffic
from gradaudit.distributed.zero import ZeroSteps
from gradaudit.live.listeners import TensorListener
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import Tracked
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report
from gradaudit.report.unchecked import Unchecked, item_for_failure
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.record.builder import NameOf
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api import distributed, private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.watching.events import Backward
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.optimizers import Reach, WatchedOptimizer
from gradaudit.watching.peers import Peers
from gradaudit.watching.rules.rule import Result
from gradaudit.watching.scheduler import FIRST_COMPARED_STEPS, Plan, StepSampler
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.verdict import Decision

_SHORT_PATIENCE_SECONDS = 2.0  # for ranks that may not be auditing this backward at all

_AUDIT_GAP, _COMPARISON_GAP = 1000, 50  # steps, after the first ones
_CANNOT_DROP = (
    'with sharded parameters or collectives in the loss, "drop" skips the whole step: a term that '
    "one rank cuts could leave the others waiting"
)
_DDP = "torch.nn.parallel.distributed"  # which sends buffers, and is left out of a second call
_watches = count()


class SameOnAllRanks(StepSampler):
    """Chooses steps by their numbers. Ranks wait for each other, and clocks would not agree."""

    follows_changes = False

    def choose(self, step: int, steps_watched: int) -> Plan:
        if steps_watched < FIRST_COMPARED_STEPS:
            return Plan()
        block, place = divmod(step, _AUDIT_GAP)
        audit = place == random.Random(block).randrange(_AUDIT_GAP)
        return Plan(audit or step % _COMPARISON_GAP == 0, audit)


@dataclass
class _Running:
    """What is known of the backward that is under way."""

    deliveries: Deliveries | None = None
    traffic: Traffic | None = None
    share: OwnShare = field(default_factory=OwnShare)
    start: float = field(default_factory=time.perf_counter)


class Ranks(Peers):
    grad_is_own = False

    def __init__(
        self, monitor: Monitor, deliver: Callable[[Decision], None], stack: ExitStack
    ) -> None:
        self._monitor, self._running = monitor, _Running()
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        store = distributed.shared_store(f"gradaudit/{next(_watches)}")
        self._registry = registry = RankRegistry(store, self._rank, self._size)
        self._lockstep = Lockstep(registry)
        is_guarded = monitor.action is not None
        self._vote = StepVote(registry) if is_guarded and self._size > 1 else None
        captures = monitor.capturer is not None and self._size > 1
        self._capture_vote = StepVote(registry, "capture") if captures else None
        self.job = store.compare_set("job", "", uuid.uuid4().hex).decode()
        self._zero = stack.enter_context(ZeroSteps(monitor, deliver))
        self._communicates = False  # within the loss, as far as audits have seen
        self._unchecked = Unchecked()  # that arises between two steps' comparisons
        self._comparisons = Comparisons(registry, self._unchecked)
        self._shares: WeakKeyDictionary[Backward, OwnShare] = WeakKeyDictionary()
        self._comparer = StepComparer(
            registry, self._comparisons, monitor.inventory, monitor.log, waits=is_guarded
        )
        if self._size > 1:
            monitor.log.rank = self._rank
            monitor.scheduler.use_by_default(SameOnAllRanks())

    def new_recording(
        self, name_of: NameOf, budget: MemoryBudget, listener: TensorListener
    ) -> LiveRecording:
        if not distributed.is_initialized():  # the group has been destroyed
            return super().new_recording(name_of, budget, listener)
        frozen = distributed.frozen_in_place(self._monitor.inventory.models)
        return RankRecording(name_of, budget, listener, frozen)

    # A backward

    def before_backward(
        self,
        graph: Graph,
        recording: LiveRecording | None,
        hooks: ExitStack,
        until_audited: ExitStack,
    ) -> Tensor | None:
        monitor, running = self._monitor, _Running()
        scale = self._zero.before_backward(graph)
        self._running = running
        until_audited.callback(setattr, self, "_running", _Running())
        if monitor.plan.compare:
            running.deliveries = Deliveries(monitor.inventory, self._rank, monitor.work, hooks)
            monitor.work.check(running.deliveries.listen_to, graph)
        if recording is not None and isinstance(recording.builder, RankBuilder):
            running.traffic = recording.builder.traffic
            if recording.tape.collectives:  # then other ranks wait for its audit
                monitor.work.check(until_audited.enter_context, beating(self._registry))
        return scale

    def before_inner_backward(self, graph: Graph) -> None:
        if self._running.deliveries is not None:
            self._running.deliveries.listen_to(graph)

    def reach_of(self, graph: Graph, reached: list[Tracked]) -> Reach | None:
        """Find the gradients that DeepSpeed holds, or FSDP while it does not synchronise."""
        optimizers, inventory = self._monitor.optimizers, self._monitor.inventory
        if optimizers.holding([parameter.key for parameter in reached]):
            return None
        names = set(map(inventory.name_of_gathered, graph.leaves))
        leaves = set(map(id, graph.leaves))
        keys = frozenset(
            p.key
            for optimizer in optimizers.watched
            for p in optimizer.parameters
            if (p.name in names and distributed.is_dtensor(p.tensor))
            or (p.is_partitioned and p.key in leaves)
        )
        return Reach((), keys, optimizers.holding(keys)) if keys else None

    def why_terms_cannot_be_cut(self, view: TapeView) -> str | None:
        is_sharded = any(distributed.is_dtensor(p.tensor) for p in self._monitor.inventory.tracked)
        has_collectives = not view.tape.collectives.isdisjoint(view.tape.live)
        return _CANNOT_DROP if is_sharded or has_collectives else None

    def why_no_second_call(self) -> str | None:
        tensors = (parameter.tensor for parameter in self._monitor.inventory.tracked)
        if any(map(distributed.is_dtensor, tensors)):
            return "its parameters are sharded, so one rank cannot call the model alone"
        if self._communicates:
            return "its loss communicates, so one rank cannot call it alone"
        return None

    def join_audit(
        self,
        examination: Examination,
        view: TapeView,
        optimizers: Sequence[WatchedOptimizer],
        step: int,
    ) -> None:
        monitor, running, unchecked = self._monitor, self._running, examination.analysis.unchecked
        scalings: Scalings = {}
        communicating = (op for op in view.tape.live if op.traits.communicates)
        self._communicates |= any(
            not op.origin.outside(_DDP) or op in view.tape.collectives for op in communicating
        )
        self._communicates |= bool(view.tape.communicating or view.tape.collectives)
        with unchecked.guard("factors for the number of ranks"):
            scalings = take_scalings(examination, optimizers, monitor.inventory)
        with unchecked.guard(WHAT):
            audit = AuditAcrossRanks(
                examination, view, running.traffic, scalings, self._rank, monitor.log.acceptance
            )
            running.share.crossings = audit.crossings
            if audit.is_needed:
                # The others may have more to look into. For a tripped wire they may not come.
                is_expected = monitor.action is not None or self._do_all_ranks_audit(step)
                grace = self._registry.patience if is_expected else _SHORT_PATIENCE_SECONDS
                wait = grace + time.perf_counter() - running.start
                audit.run(self._lockstep, self._occasion(step), wait)

    def after_backward(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        running, share = self._running, self._running.share
        self._shares[backward] = share
        if running.deliveries is not None:
            share.deliveries = running.deliveries.finish(reached)
        has_exchanged = share.crossings is not None and share.crossings.true is not None
        if self._size > 1 and self._monitor.plan.audit and not (has_exchanged or backward.raised):
            self._lockstep.decline(self._occasion(backward.step))

    def _occasion(self, step: int) -> str:
        """Name a backward in the same way on all ranks."""
        return f"{step}/{self._monitor.scheduler.backwards}"

    def _do_all_ranks_audit(self, step: int) -> bool:
        scheduler, optimizers = self._monitor.scheduler, self._monitor.optimizers
        active = optimizers.active
        is_wanted = scheduler.requested(active).audit or any(each.lacks_audit for each in active)
        is_early = any(map(optimizers.is_in_first_steps, optimizers.watched))
        return scheduler.sampled(step).audit or (is_wanted and is_early)

    # A step

    def compare(self, record: StepRecord, results: list[Result]) -> list[Result]:
        shares = [self._shares.get(backward) or OwnShare() for backward in record.applied]
        results = self._comparer.take_over(record, results)
        try:
            results += self._comparer.compare(record, shares, self._zero.partitions)
        except Exception as error:
            results.append(item_for_failure("gradients across ranks", error))
        return results + self._unchecked.take()

    def vote(self, decision: Decision) -> Decision:
        return decision if self._vote is None else self._vote.vote(decision)

    def agree_on_capture(self, request: str | None, is_for_an_error: bool) -> str | None:
        """Ranks that do not step together each capture alone from then on."""
        if self._capture_vote is None:
            return request
        try:
            patience = self._registry.patience
            return self._capture_vote.first_objection(request, is_for_an_error, patience)
        except UsageError as error:
            self._capture_vote.withdraw()
            self._capture_vote = None
            self._monitor.log.note(f"ranks captured steps each on its own, since {error}")
            return request

    def wait_for_capture(self, failure: str | None) -> str | None:
        vote = self._capture_vote
        return failure if vote is None else vote.first_objection(failure, is_for_an_error=True)

    # DDP's join(), and the end

    def run_out_of_batches(self) -> None:
        """Tell the others that this rank takes no more steps, and only shadows them."""
        monitor = self._monitor
        monitor.recorder.discard()
        monitor.calls.turn_off()
        monitor.work.check(self._registry.run_out, monitor.optimizers.latest_step + 1)

    def catch_up(self) -> None:
        """Count on from the rank that went on longest, whose weights DDP has given to all."""
        monitor = self._monitor

        def catch_up() -> None:
            monitor.optimizers.catch_up(max(self._registry.ran_out().values()))
            self._registry.joins += 1
            monitor.observers.weights.forget(monitor.inventory.tracked)

        monitor.work.check(catch_up)
        monitor.plan_again()

    def merge(self, own: Callable[[], Report], is_patient: bool) -> Report:
        log = self._monitor.log

        def own_with_last_answers() -> Report:
            self._comparisons.finish(is_patient)
            results = [*self._comparer.last_results(), *self._unchecked.take()]
            log.enter(results, self._monitor.optimizers.latest_step)
            return own()

        with private.unobserved(), log.unchecked.guard("the other ranks"):
            return merged_report(self._registry, own_with_last_answers, is_patient)
        return own()
