"""What happens around each call of ``backward``."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import norm, sample
from gradaudit.report.errors import UsageError
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.data_parallel import UNSEEN_REPLICAS, has_replicas_in_threads
from gradaudit.torch_api.distributed import is_dtensor
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.backward_audit import BackwardAudit, BackwardCall
from gradaudit.watching.between_steps import scale_of
from gradaudit.watching.events import Backward
from gradaudit.watching.finiteness import Finiteness
from gradaudit.watching.loop import Loop
from gradaudit.watching.partitioned_steps import PartitionedSteps
from gradaudit.watching.phase import Phase
from gradaudit.watching.tracked import Tracked, weights_sample
from gradaudit.watching.tripwires.graph import Graph
from gradaudit.watching.tripwires.inspection import Inspection
from gradaudit.watching.updates import Updates


class Backwards:
    def __init__(self, loop: Loop, updates: Updates, partitioned: PartitionedSteps) -> None:
        self._loop, self._updates, self._partitioned = loop, updates, partitioned
        self._inspection: Inspection | None = None  # of the backward that is running
        self._strays: dict[int, tuple[Callable[[], Tensor | None], float]] = {}

    def run(self, call: BackwardCall, run: Callable[[], None]) -> None:
        loop, recorder = self._loop, self._loop.recorder
        recording = recorder.recording
        if recording is not None and recording.passive:  # inside an optimizer's step
            recording = None
        recorder.stop()
        backward = Backward(Origin.here(), loop.phases.next_step, retained=call.retained)
        backward.seeded = any(seed is not None for seed in call.seeds)
        self._partitioned.before_backward(backward, call.leaves)
        audit = BackwardAudit(loop, backward, recording)
        if recorder.in_compiled_code and loop.plan.audit:
            loop.log.unchecked.mark("a backward that is called from compiled code", backward.step)
            backward.audit_failed, audit.recording = True, None
        watched: list[Tracked] = []
        nodes: list[Node] = []
        with loop.work.checks():
            graph = Graph(call.roots)
            nodes = graph.nodes
            watched = self._before(call, backward, graph)
            audit.inspection = loop.tripwires.inspect(graph, backward.scale)
        if loop.guard is not None and has_replicas_in_threads(nodes):
            self._refuse_replicas(call)
        backward.raised = True
        heartbeat = ExitStack()
        try:
            audit.beat_while_awaited(heartbeat)
            with ExitStack() as stack:
                audit.prepare(call, stack)
                self._listen_for_deliveries(backward, nodes, stack)
                self._updates.running_backward, self._inspection = backward, audit.inspection
                run()
            backward.raised = False
        finally:
            self._updates.running_backward = self._inspection = None
            with heartbeat:
                self._after(call, backward, watched, audit)

    def run_inner(self, roots: Sequence[object]) -> None:
        """A backward is about to run inside the user's, as that of a reentrant checkpoint."""
        if self._inspection is not None and not self._loop.work.busy:
            with self._loop.work.checks():
                tensors = [root for root in roots if isinstance(root, Tensor)]
                self._loop.tripwires.inspect_inner(self._inspection, tensors)
                starts = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
                self._loop.observers.deliveries.listen_to(private.nodes_behind(starts))

    def _refuse_replicas(self, call: BackwardCall) -> None:
        """Raise if the backward trains our weights: a guard could only skip every such step."""
        loop = self._loop
        if any(map(loop.inventory.get, call.leaves())):
            loop.log.unchecked.mark(UNSEEN_REPLICAS)
            loop.recorder.turn_off()
            raise UsageError(f"a guard cannot judge {UNSEEN_REPLICAS}")

    def _listen_for_deliveries(
        self, backward: Backward, nodes: list[Node], stack: ExitStack
    ) -> None:
        loop, deliveries = self._loop, self._loop.observers.deliveries
        if loop.context.ranks is not None and backward.followed:
            with loop.work.checks():
                deliveries.begin(backward, loop.context.ranks.rank, stack, loop.work.checks)
                deliveries.listen_to(nodes)

    def _before(self, call: BackwardCall, backward: Backward, graph: Graph) -> list[Tracked]:
        loop, inventory = self._loop, self._loop.inventory
        backward.loss = Finiteness(call.roots)
        if backward.scale is None:
            backward.scale = scale_of(call.roots)
        if loop.plan.check:
            leaves = graph.leaves
            backward.elements = sum(map(private.output_size, graph.nodes))
            if inventory.open_ended:  # a module that is in no optimizer shows itself only here
                parameters = (leaf for leaf in leaves if isinstance(leaf, nn.Parameter))
                inventory.track([p for p in parameters if inventory.name_of_gathered(p) is None])
            self._expect(backward, leaves)
            backward.feeds_inputs = any(inventory.name_of(leaf) is None for leaf in leaves)
        watched = [parameter for parameter in inventory.tracked if not parameter.is_partitioned]
        backward.followed = loop.observers.following
        loop.observers.gradients.before_backward(watched)
        loop.observers.logged_sums.before_backward(call.roots)
        return watched

    def _expect(self, backward: Backward, leaves: list[Tensor]) -> None:
        """A backward that runs out of memory cannot be repeated, so make room for all it may take.

        That is every activation again, if a checkpoint recomputes it, and every gradient.
        """
        recording = self._loop.recorder.recording
        recorded = 0 if recording is None else recording.tape.store.bytes
        elements = backward.elements + sum(leaf.numel() for leaf in leaves)
        for device in {leaf.device for leaf in leaves}:
            self._loop.budget.expect(device, max(recorded, elements * torch.float32.itemsize))

    def _after(
        self, call: BackwardCall, backward: Backward, watched: list[Tracked], audit: BackwardAudit
    ) -> None:
        loop, observers = self._loop, self._loop.observers
        recording = None if backward.raised else audit.recording
        reached: list[Tracked] = []
        phases: list[Phase] = []
        with loop.work.checks():
            if loop.plan.check:
                loop.inventory.refresh()  # only now has FSDP put its sharded parameters back
            reached = observers.gradients.reached(watched)
            phases = self._enter_in_records(call, backward, reached)
            if loop.context.ranks is None:
                observers.rows.after_backward(backward, reached, observers.gradients.added_to)
            else:  # .grad also holds the rows of the other ranks
                own = _delivered(recording)
                observers.rows.after_backward(backward, reached, lambda p: own.get(p.name))
        if not backward.raised:
            audit.run_if_due(phases)
        with loop.work.checks():
            self._follow_gradients(backward, reached, recording)
            if recording is not None:
                observers.gradient_reads.listen_for(backward, reached)
            loop.auditor.after_backward(backward)
            self._updates.after_backward(backward)
        if not backward.raised:
            audit.finish()
        self._go_on(backward, phases, was_recorded=recording is not None)

    def _go_on(self, backward: Backward, phases: list[Phase], was_recorded: bool) -> None:
        """Get ready for the next forward pass."""
        loop = self._loop
        loop.backwards += 1
        if not loop.updating or was_recorded:
            may_be_reused = was_recorded and loop.phases.by_hand not in phases
            loop.recorder.after_backward(backward.retained, may_be_reused)
        if loop.phases.by_hand in phases:
            self._updates.by_hand(backward)
        elif backward.served or loop.backwards == thresholds.MOST_BACKWARDS_FOLLOWED:
            loop.decide_plan()
        loop.listen()

    def _enter_in_records(
        self, call: BackwardCall, backward: Backward, reached: list[Tracked]
    ) -> list[Phase]:
        """Return the phases that it belongs to."""
        loop, by_hand = self._loop, self._loop.phases.by_hand
        if backward.served:  # optimizers have stepped inside it
            return self._updates.stepped_in_backward
        if shards := self._shards_that_wait(call, reached):
            backward.reached, reached[:] = frozenset(shard.key for shard in shards), []
            return self._enter(backward, loop.phases.reached_by(backward.reached))
        if not reached and not backward.raised and loop.inventory.open_ended:
            reached += self._stray_weights(call)
        elif not reached and not backward.raised:
            loop.search_optimizers()
            backward.for_unwatched = loop.phases.are_for_unwatched(call.leaves())
            if backward.for_unwatched:
                loop.log.note("backward calls that train other weights alone were not audited")
        backward.reached = frozenset(parameter.key for parameter in reached)
        if reached and not loop.phases.reached_by(backward.reached):
            loop.search_optimizers()
        phases = loop.phases.reached_by(backward.reached)
        if reached and not phases and not backward.raised:
            if not all(parameter.ever_reached for parameter in reached):
                loop.phases.owe_first_steps(by_hand)
            by_hand.hold(list(reached))
            phases = [by_hand]
        for parameter in reached:
            parameter.ever_reached = True
        return self._enter(backward, phases)

    def _enter(self, backward: Backward, phases: list[Phase]) -> list[Phase]:
        loop = self._loop
        for phase in loop.phases.active if backward.raised else phases:
            phase.record.events.append(backward)
        backward.phases = frozenset(map(id, phases))
        backward.step = loop.phases.earliest_step(phases or loop.phases.active)
        return phases

    def _shards_that_wait(self, call: BackwardCall, reached: list[Tracked]) -> list[Tracked]:
        """DeepSpeed keeps gradients from ``.grad``. So does FSDP, while it does not synchronise."""
        loop = self._loop
        if loop.context.ranks is None or loop.phases.reached_by(p.key for p in reached):
            return []
        leaves = call.leaves()
        names, keys = set(map(loop.inventory.name_of_gathered, leaves)), set(map(id, leaves))
        held = (parameter for phase in loop.phases for parameter in phase.parameters)
        return [
            p
            for p in held
            if (p.name in names and is_dtensor(p.tensor)) or (p.is_partitioned and p.key in keys)
        ]

    def _stray_weights(self, call: BackwardCall) -> list[Tracked]:
        """Tensors that no optimizer holds. One that moves between two calls is a weight."""
        inventory = self._loop.inventory
        leaves = [t for t in call.leaves() if t.grad is not None and inventory.get(t) is None]
        is_training = any(phase.updates for phase in self._loop.phases.active)
        sizes = {id(leaf): norm(sample(leaf)) for leaf in leaves}
        earlier, self._strays = (
            self._strays,
            {id(t): (weakref.ref(t), sizes[id(t)]) for t in leaves},
        )

        def has_moved(leaf: Tensor) -> bool:
            known, size = earlier.get(id(leaf), (lambda: None, 0.0))
            return known() is leaf and size != sizes[id(leaf)]

        # Beside an optimizer's steps, a plain tensor that moves is an attack on the input.
        return inventory.track(
            [t for t in leaves if isinstance(t, nn.Parameter) or (has_moved(t) and not is_training)]
        )

    def _follow_gradients(
        self, backward: Backward, reached: list[Tracked], recording: LiveRecording | None
    ) -> None:
        loop = self._loop
        ranks = loop.context.ranks  # with which .grad also holds the others' share
        delivered = _delivered(recording) if backward.audited and ranks is None else {}
        if loop.observers.following:
            backward.weights_sample = weights_sample(reached)
            if ranks is not None:
                loop.observers.deliveries.after_backward(backward, reached, ranks.rank)
        loop.observers.gradients.after_backward(backward, reached, delivered)


def _delivered(recording: LiveRecording | None) -> Mapping[str, Tensor]:
    """The gradients that a tape saw arrive at the weights."""
    weights = {} if recording is None or recording.failure else recording.tape.weights
    return LoadedOnUse(
        {
            name: weight.stored_grad
            for name, weight in weights.items()
            if weight.stored_grad is not None and weight.grad_observed
        }
    )
