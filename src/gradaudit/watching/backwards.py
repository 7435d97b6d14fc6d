"""What happens around each call of ``backward``."""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor, nn

from gradaudit.numerics import thresholds
from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.reductions import norm, sample
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.between_steps import scale_of
from gradaudit.watching.events import Backward
from gradaudit.watching.finiteness import Finiteness
from gradaudit.watching.loop import Loop
from gradaudit.watching.phase import Phase
from gradaudit.watching.ranks import sketch
from gradaudit.watching.tracked import Tracked, weights_sample
from gradaudit.watching.updates import Updates


@dataclass
class BackwardCall:
    roots: Sequence[Tensor]
    seeds: Sequence[Tensor | None]
    inputs: Sequence[object] | None  # it leaves the rest of the graph unrun
    retained: bool

    def leaves(self) -> list[Tensor]:
        return private.leaves_behind([root.grad_fn for root in self.roots if root.grad_fn])


class Backwards:
    def __init__(self, loop: Loop, updates: Updates) -> None:
        self._loop, self._updates = loop, updates
        self._nodes_so_far = private.next_sequence()
        self._strays: dict[int, tuple[Callable[[], Tensor | None], float]] = {}

    def run(self, call: BackwardCall, run: Callable[[], None]) -> None:
        loop, recorder = self._loop, self._loop.recorder
        recording = recorder.recording
        if recording is not None and recording.passive:  # inside an optimizer's step
            recording = None
        recorder.stop()
        nodes = private.next_sequence() - self._nodes_so_far
        backward = Backward(Origin.here(), loop.phases.next_step, retained=call.retained)
        backward.seeded = any(seed is not None for seed in call.seeds)
        if recorder.in_compiled_code and loop.plan.audit:
            loop.log.unchecked.mark("a backward that is called from compiled code", backward.step)
            backward.audit_failed, recording = True, None
        watched: list[Tracked] = []
        with loop.work.checks():
            watched = self._before(call, backward)
        self._updates.running_backward = backward
        backward.raised = True
        try:
            with ExitStack() as stack:
                if recording is not None:
                    self._observe(recording, call, stack)
                run()
            backward.raised = False
        finally:
            self._updates.running_backward = None
            self._after(call, backward, watched, None if backward.raised else recording, nodes)

    def _before(self, call: BackwardCall, backward: Backward) -> list[Tracked]:
        loop, inventory = self._loop, self._loop.inventory
        backward.loss, backward.scale = Finiteness(call.roots), scale_of(call.roots)
        if loop.plan.check:
            nodes = list(private.nodes_behind([r.grad_fn for r in call.roots if r.grad_fn]))
            leaves = [node.variable for node in nodes if hasattr(node, "variable")]
            backward.elements = sum(map(private.output_size, nodes))
            if inventory.open_ended:  # a module that is in no optimizer shows itself only here
                inventory.track([leaf for leaf in leaves if isinstance(leaf, nn.Parameter)])
            backward.feeds_inputs = any(inventory.name_of(leaf) is None for leaf in leaves)
        watched = inventory.tracked
        backward.followed = loop.observers.following
        loop.observers.gradients.before_backward(watched)
        loop.observers.logged_sums.before_backward(call.roots)
        return watched

    def _observe(self, recording: LiveRecording, call: BackwardCall, stack: ExitStack) -> None:
        with self._loop.work.audit():
            if call.inputs is not None:
                tensors = [item for item in call.inputs if isinstance(item, Tensor)]
                if len(tensors) == len(call.inputs):  # else they are edges, from anywhere
                    recording.restrict_to(map(self._loop.inventory.name_of, tensors))
            recording.end_at(call.roots, call.seeds)
            stack.enter_context(recording.backward())
            for compiled in recording.compiled_calls:
                recording.safely(compiled.observe_backward, stack, recording.safely_unobserved)

    def _after(
        self,
        call: BackwardCall,
        backward: Backward,
        watched: list[Tracked],
        recording: LiveRecording | None,
        nodes: int,
    ) -> None:
        loop, observers = self._loop, self._loop.observers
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
        is_audited_step = recording is not None and self._is_audited(backward, phases, nodes)
        if loop.phases.steps or loop.backwards:  # the first count includes the setting up
            loop.schedule.saw_graph(nodes, backward.step, is_audited_step)
        if recording is not None and is_audited_step and not backward.for_unwatched:
            self._audit(recording, backward, phases)
        with loop.work.checks():
            self._follow_gradients(backward, reached, recording)
            if recording is not None:
                observers.gradient_reads.listen_for(backward, reached)
            loop.auditor.after_backward(backward)
            self._updates.after_backward(backward)
        loop.backwards += 1
        if not loop.updating or recording is not None:
            may_be_reused = recording is not None and loop.phases.by_hand not in phases
            loop.recorder.after_backward(call.retained, may_be_reused)
        if loop.phases.by_hand in phases:
            self._updates.by_hand(backward)
        elif backward.served or loop.backwards == thresholds.MOST_BACKWARDS_FOLLOWED:
            loop.decide_plan()
        loop.listen()
        self._nodes_so_far = private.next_sequence()

    def _enter_in_records(
        self, call: BackwardCall, backward: Backward, reached: list[Tracked]
    ) -> list[Phase]:
        """Return the phases that it belongs to."""
        loop, by_hand = self._loop, self._loop.phases.by_hand
        if backward.served:  # optimizers have stepped inside it
            return self._updates.stepped_in_backward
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
        for phase in loop.phases.active if backward.raised else phases:
            phase.record.events.append(backward)
        backward.phases = frozenset(map(id, phases))
        backward.step = loop.phases.earliest_step(phases or loop.phases.active)
        return phases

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

    def _is_audited(self, backward: Backward, phases: list[Phase], nodes: int) -> bool:
        loop = self._loop
        wished = loop.phases.wishes(phases or None).audit
        awaited = loop.schedule.is_awaited(nodes, backward.step)
        return wished or awaited or loop.sampled(backward.step).audit

    def _audit(self, recording: LiveRecording, backward: Backward, phases: list[Phase]) -> None:
        loop = self._loop
        # The audit of a gradient that has been cleared again says nothing about the step.
        sites = [earlier.site for earlier in loop.audits if not earlier.discarded]
        has_room = (
            sites.count(backward.site) < thresholds.AUDITS_PER_STEP
            and len(loop.audits) < thresholds.MOST_AUDITS_PER_STEP
        )
        devices = (parameter.tensor.device for parameter in loop.inventory.tracked)
        with loop.work.audit(), private.analysing(), RandomState(devices).revisited():
            if not has_room and loop.schedule.every is None:
                loop.auditor.read_terms(recording, backward)
                return
            start = time.perf_counter()
            try:
                loop.auditor.audit(recording, backward, phases, loop.recorder.joined_midway)
            finally:
                if backward.audited or backward.audit_failed:
                    loop.audits.append(backward)
                # Recording slowed the user's own pass too, by about half of this.
                loop.schedule.spent((time.perf_counter() - start) / 2, on_audit=True)

    def _follow_gradients(
        self, backward: Backward, reached: list[Tracked], recording: LiveRecording | None
    ) -> None:
        loop = self._loop
        alone = loop.context.ranks is None  # else .grad also holds the others' share
        delivered = _delivered(recording) if backward.audited and alone else {}
        if loop.observers.following:
            backward.weights_sample = weights_sample(reached)
            whole = [p for p in reached if not alone and not hasattr(p.tensor, "to_local")]
            backward.sketches = {p.key: sketch(g) for p in whole if (g := p.gradient) is not None}
        loop.observers.gradients.after_backward(backward, reached, delivered)


def _delivered(recording: LiveRecording | None) -> dict[str, Tensor]:
    """The gradients that a tape saw arrive at the weights."""
    weights = {} if recording is None or recording.failure else recording.tape.weights
    return {
        name: weight.observed_grad
        for name, weight in weights.items()
        if weight.observed_grad is not None and weight.grad_observed
    }
