"""All phases of a run, and the count of steps that they share."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.watching.events import Event
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.phase import Phase
from gradaudit.watching.rules.protocol import Context
from gradaudit.watching.rules.table import RULES
from gradaudit.watching.schedule import Plan, Schedule


class Phases:
    """The run's next step begins when an optimizer steps again. So those of a GAN share their
    steps, and those of a sweep follow each other.
    """

    def __init__(
        self, context: Context, schedule: Schedule, on_death: Callable[[Phase], None]
    ) -> None:
        self.first_step = 0  # more after a resume
        self.latest_step = -1
        self._context, self._schedule, self._on_death = context, schedule, on_death
        self._inventory: Inventory = context.inventory
        self._by_optimizer: dict[int, tuple[Phase, Any]] = {}
        self._unwatched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._taken_over: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._made_at: Counter[object] = Counter()
        by_hand = [kind(context) for kind in RULES if kind.judges_updates_by_hand]
        self.by_hand = Phase(None, by_hand, self.latest_step)

    def __iter__(self) -> Iterator[Phase]:
        """The phases that have an optimizer."""
        return iter([phase for phase, _ in list(self._by_optimizer.values())])

    @property
    def steps(self) -> int:
        return self.latest_step + 1 - self.first_step

    @property
    def active(self) -> list[Phase]:
        """Those that are new, or have stepped lately."""
        recent = [phase for phase in self if phase.last_step >= self.latest_step - 1]
        by_hand = self.by_hand.parameters and self.by_hand.last_step >= self.latest_step - 1
        return [*recent, self.by_hand] if by_hand else recent

    @property
    def next_step(self) -> int:
        return self.earliest_step(self.active)

    def get(self, optimizer: object) -> Phase | None:
        phase, _ = self._by_optimizer.get(id(optimizer), (None, None))
        return phase if phase is not None and phase.optimizer is optimizer else None

    def behind(self, optimizer: Any) -> list[Phase]:
        """The phase of an optimizer, or those of the optimizers that a wrapper holds."""
        if (own := self.get(optimizer)) is not None:
            return [own]
        keys = set(map(id, parameters_of(optimizer)))
        inside = [phase for phase in self if phase.keys <= keys]
        groups = set(map(id, optimizer.param_groups))
        same_groups = [
            p for p in inside if p.optimizer and id(p.optimizer.param_groups[0]) in groups
        ]
        return same_groups or inside

    def meet(self, optimizer: Optimizer) -> Phase | None:
        """The optimizer's phase, which begins now if it has none; None if it is not watched."""
        phase = self.get(optimizer)
        if optimizer in self._taken_over:
            return None
        if phase is None and self._inventory.watches(optimizer, optimizer in self._unwatched):
            phase = self._begin(optimizer)
        elif phase is None:
            self._unwatched.add(optimizer)
        return phase

    def take_over(self, inner: Optimizer, stand_in: Optimizer) -> Phase:
        """From now on ``inner`` steps flat partitions, and another stands for all its steps."""
        if (earlier := self.get(inner)) is not None:
            self.remove(earlier)
        self._taken_over.add(inner)
        phase = self._begin(stand_in)
        phase.rules = [rule for rule in phase.rules if rule.judges_partitioned_steps]
        for parameter in phase.parameters:
            parameter.is_partitioned = True
            parameter.memory.clear()
        return phase

    def are_for_unwatched(self, tensors: Iterable[Tensor]) -> bool:
        """Whether an optimizer that is not watched holds any of these."""
        held = {id(tensor) for other in self._unwatched for tensor in parameters_of(other)}
        return not held.isdisjoint(map(id, tensors))

    def update_parameters(self, phase: Phase) -> bool:
        """Follow added groups, freezing and thawing. Return whether there was any."""
        tensors = list({id(tensor): tensor for tensor in parameters_of(phase.optimizer)}.values())
        trainable = [tensor.requires_grad for tensor in tensors]
        changed = bool(phase.updates) and trainable != phase.trainable
        phase.trainable = trainable
        if phase.keys != set(map(id, tensors)):
            number = list(self).index(phase)
            phase.hold(self._inventory.track(tensors, f"optimizer{number}"))
            changed = True
        return changed

    def others_wait(self, phase: Phase) -> bool:
        """Whether another optimizer may yet take its turn in this step of the run."""
        step, rare = self.step_of(phase), [p for p in self if self.wishes([p]).audit]
        return any(p is not phase and p.last_step < step for p in (*self.active, *rare))

    def reached_by(self, keys: Iterable[int]) -> list[Phase]:
        keys = frozenset(keys)
        return [phase for phase in self if not phase.keys.isdisjoint(keys)]

    def tell(self, event: Event) -> None:
        """Enter an event in the record of each optimizer that it concerns."""
        for phase in self.reached_by(event.reached):
            phase.record.events.append(event)

    def step_of(self, phase: Phase) -> int:
        """The step of the run that the phase's open record belongs to."""
        return self.latest_step + (phase.last_step >= self.latest_step)

    def earliest_step(self, phases: Iterable[Phase]) -> int:
        return min(map(self.step_of, phases), default=self.latest_step + 1)

    def count_step(self, phase: Phase) -> None:
        self.latest_step = phase.last_step = self.step_of(phase)
        phase.updates += 1
        phase.awake_until = self.latest_step + thresholds.STEPS_OF_PATIENCE
        for other in self:
            # An earlier stage's optimizer, a later one's, or a wrapper: the events were not its.
            if other is not phase and other.keys <= phase.keys and other.record.update is None:
                other.close_record()
                other.last_step = other.awake_until = self.latest_step
        if self.by_hand.last_step < self.latest_step - 1:
            self.by_hand.hold([])

    def resume_at(self, step: int) -> None:
        """Count on from a checkpoint's step. A run that has stepped keeps its own count."""
        if self.steps or step <= self.first_step:
            return
        shift, self.first_step, self.latest_step = step - self.first_step, step, step - 1
        for phase in (*self, self.by_hand):
            phase.shift_steps(shift)

    def catch_up(self, steps: int) -> None:
        """Other ranks have stepped on to this count. All must choose the same steps to check."""
        missed = steps - 1 - self.latest_step
        self.latest_step += missed
        for phase in (*self, self.by_hand):
            phase.shift_steps(missed)
            phase.steps_missed += missed

    def wishes(self, phases: Iterable[Phase] | None = None) -> Plan:
        """What these phases, or all, are still owed."""
        chosen = (*self, self.by_hand) if phases is None else phases
        awake = [phase for phase in chosen if self.latest_step < phase.awake_until]
        audit = any(phase.audits_owed for phase in awake)
        return Plan(audit or any(phase.checks_owed for phase in awake), audit)

    def owe_first_steps(self, phase: Phase) -> None:
        phase.lacks_audit = True
        until = self.latest_step + thresholds.FIRST_AUDITED_STEPS
        phase.owe(*self._schedule.first_audits_and_checks, until)

    def remove(self, phase: Phase) -> None:
        kept = {key: entry for key, entry in self._by_optimizer.items() if entry[0] is not phase}
        self._by_optimizer = kept

    def _begin(self, optimizer: Optimizer) -> Phase:
        phase = Phase(optimizer, [kind(self._context) for kind in RULES], self.latest_step)
        death = weakref.ref(optimizer, lambda _: self._on_death(phase))
        self._by_optimizer[id(optimizer)] = phase, death
        self.update_parameters(phase)
        # Meta-learning makes an optimizer for every task. Auditing each would take over the run.
        place = Origin.here().line(), self.steps > 0
        self._made_at[place] += 1
        if not self.steps or self._made_at[place] <= thresholds.MOST_PHASES_OF_ONE_LINE:
            self.owe_first_steps(phase)
        else:
            self._context.log.note(
                f"after {thresholds.MOST_PHASES_OF_ONE_LINE} optimizers from one line, later ones "
                "were checked on sampled steps alone"
            )
        return phase
