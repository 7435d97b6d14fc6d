"""The optimizers of a run: their parameters, their events, and their shared count of steps."""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Tracked
from gradaudit.numerics import readings
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.reductions import norm, sample
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.watching.events import Backward, Deferred, Event, ParameterEvent, resolved
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.scheduler import BUDGETS, Reason, Scheduler
from gradaudit.watching.step_record import StepRecord

_MOST_EVENTS = 1024  # between two steps, for an optimizer that never steps
_MOST_EVENTS_DEFERRED = 256
_BLANK_RECORD = StepRecord()
_numbers = count()
# The id of each optimizer's state, as a watch has left it. Loading replaces that object.
_states_left: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


class WatchedOptimizer:
    """It does not keep its optimizer alive. Without one, it stands for updates by hand."""

    def __init__(self, optimizer: Optimizer | None, last_step: int) -> None:
        self.get: Callable[[], Optimizer | None] = lambda: None
        self.number, self.is_by_hand = next(_numbers), optimizer is None
        self.title = "the updates by hand" if optimizer is None else type(optimizer).__name__
        self.parameters: list[Tracked] = []
        self.keys: frozenset[int] = frozenset()
        self.trainable: list[bool] = []  # as of its last step
        self.events: deque[Event] = deque(maxlen=_MOST_EVENTS)  # since its last step
        self.record: StepRecord | None = None  # while it steps
        self.steps = 0
        self.steps_missed = 0  # that the run took without this process
        self.refused_in_a_row = 0
        self.last_step = last_step  # of the run; before its own first, the one that it was made in
        self.made_at: Origin | None = None  # if that happened during the watch
        self.first_origin: Origin | None = None  # of a step
        self.lacks_audit = False  # its first steps were to be audited, and none has been
        self.was_interrupted = False  # by an error of ours, which a scaler has yet to get over
        self.calls_other_steps = False  # an inherited one, or those of optimizers inside it
        self.is_judged_late = False  # its open step, since a watch never waits for a device
        self.weight_prints: Fingerprints | None = None  # as they were last looked at
        self.is_on_a_device = False  # then reading a fingerprint means a wait
        self.masters: dict[Tracked, Tracked] = {}  # its parameters, by the model's that they copy
        self.is_partitioned = False  # its parameters' gradients are not in their ``.grad``

    def new_record(self, step: int, **fields: Any) -> StepRecord:
        return _BLANK_RECORD.with_fields(
            parameters=self.parameters,
            events=tuple(self.events),
            step=step,
            number=self.number,
            is_by_hand=self.is_by_hand,
            is_partitioned=self.is_partitioned,
            earlier_steps=self.steps,
            made_at=self.made_at,
            **fields,
        )

    def update_record(self, **changes: Any) -> StepRecord:
        """Replace the open step's record with one that has all events so far, and return it."""
        assert self.record is not None
        if changes or self.record.events != tuple(self.events):
            self.record = self.record.with_fields(events=tuple(self.events), **changes)
        return self.record

    def add_later(self, find: Callable[[], Sequence[Event]]) -> None:
        """Add the events that ``find`` returns: now, or a placeholder if that takes a wait."""
        self.add_deferred(Deferred(find))

    def add_deferred(self, deferred: Deferred) -> None:
        if not self.is_on_a_device:
            self.events.extend(deferred.events)
            return
        self.events.append(deferred)
        if len(self.events) % _MOST_EVENTS_DEFERRED == 0:  # or they would keep their fingerprints
            self.events = deque(resolved(self.events), _MOST_EVENTS)

    def hold(self, parameters: list[Tracked]) -> None:
        self.parameters = parameters
        self.keys = frozenset(parameter.key for parameter in parameters)
        self.is_on_a_device = not all(readings.reads_are_free(p.tensor) for p in parameters)


class Reach(NamedTuple):
    """What a backward has sent gradient to."""

    parameters: Sequence[Tracked] = ()  # whose ``.grad`` it has added to
    keys: frozenset[int] = frozenset()  # also of those whose gradient waits elsewhere
    optimizers: Sequence[WatchedOptimizer] = ()
    is_unwatched: bool = False  # it reaches only what other optimizers than ours train


class Optimizers:
    """The run's next step begins when an optimizer steps again.

    So the optimizers of a GAN share their steps, and those of a sweep follow each other.
    """

    def __init__(
        self,
        inventory: Inventory,
        scheduler: Scheduler,
        log: RunLog,
        on_death: Callable[[WatchedOptimizer], None],
    ) -> None:
        self.latest_step = -1
        self.watched: list[WatchedOptimizer] = []
        self.by_hand = WatchedOptimizer(None, self.latest_step)
        self._inventory, self._scheduler = inventory, scheduler
        self._log, self._on_death = log, on_death
        self._unwatched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_searched = False
        self._found_in_graph: list[Tracked] = []  # held until their backward has run
        # Tensors in no optimizer that the last backward reached, each with a norm of its numbers.
        self._loose: dict[int, tuple[Callable[[], Tensor | None], float]] = {}

    @property
    def steps(self) -> int:
        """How many steps of the run have been watched."""
        return self.latest_step + 1 - self._scheduler.first_step

    @property
    def active(self) -> list[WatchedOptimizer]:
        """Those that are new, or have stepped lately."""
        known = [*self.watched, self.by_hand] if self.by_hand.parameters else self.watched
        return [each for each in known if each.last_step >= self.latest_step - 1]

    def step_of(self, optimizer: WatchedOptimizer) -> int:
        """Return the step of the run that the optimizer's next step belongs to."""
        return self.latest_step + (optimizer.last_step >= self.latest_step)

    def earliest_step(self, optimizers: Iterable[WatchedOptimizer]) -> int:
        return min(map(self.step_of, optimizers), default=self.latest_step + 1)

    def is_in_first_steps(self, optimizer: WatchedOptimizer) -> bool:
        steps = optimizer.steps + optimizer.steps_missed
        return steps < self._scheduler.sampler.first_steps.comparisons

    def others_may_step(self, optimizer: WatchedOptimizer) -> bool:
        """Return whether another optimizer may yet take its turn in this step of the run."""
        step = self.step_of(optimizer)
        rare = [each for each in self.watched if self._scheduler.requested([each]).audit]
        return any(o is not optimizer and o.last_step < step for o in (*self.active, *rare))

    def find(self, optimizer: object) -> WatchedOptimizer | None:
        for each in self.watched:
            if each.get() is optimizer:
                return each
        return None

    def behind(self, optimizer: Any) -> list[WatchedOptimizer]:
        """Return an optimizer as it is watched, or those that a wrapper holds."""
        if (own := self.find(optimizer)) is not None:
            return [own]
        keys, groups = set(map(id, parameters_of(optimizer))), set(map(id, optimizer.param_groups))
        inside = [each for each in self.watched if each.keys <= keys]
        sharing = [each for each in inside if (o := each.get()) and id(o.param_groups[0]) in groups]
        return sharing or inside

    def holding(self, keys: Collection[int]) -> list[WatchedOptimizer]:
        """Return those that hold any of these parameters, or master weights for them."""
        return [
            each
            for each in self.watched
            if not each.keys.isdisjoint(keys)
            or (each.masters and any(p.key in keys for p in each.masters))
        ]

    def all_parameters(self) -> list[Tracked]:
        """Return those that are being trained, also by hand or through master weights."""
        known = (*self.watched, self.by_hand)
        return list(dict.fromkeys(p for each in known for p in (*each.parameters, *each.masters)))

    def follow_masters(
        self,
        optimizer: WatchedOptimizer,
        masters: dict[Tracked, Tracked],
        backwards: list[Backward],
    ) -> None:
        """From now on, and for these backward calls, let the model's gradient count as its own."""
        optimizer.masters = masters
        for parameter in (*masters, *masters.values()):
            parameter.ever_reached = parameter.ever_stepped = True
        optimizer.events.extend(replace(b, reached=b.reached | optimizer.keys) for b in backwards)
        self.by_hand.hold([p for p in self.by_hand.parameters if p not in masters])

    def tell_later(
        self, parameters: Collection[Tracked], find: Callable[[], Sequence[Event]]
    ) -> None:
        """Add the events that ``find`` returns to each optimizer that holds any of these."""
        deferred = Deferred(find)
        for optimizer in self.holding({parameter.key for parameter in parameters}):
            optimizer.add_deferred(deferred)

    def tell(self, event: ParameterEvent) -> None:
        """Add an event to those of each optimizer that it concerns."""
        for optimizer in self.holding(event.reached):
            optimizer.events.append(event)

    def add(self, optimizer: Optimizer) -> WatchedOptimizer | None:
        """Watch an optimizer from now on, if it holds any of our parameters, and return it."""
        if (known := self.find(optimizer)) is not None or optimizer in self._replaced:
            return known
        if self._inventory.watches(optimizer, optimizer in self._unwatched):
            return self._start_watching(optimizer)
        self._unwatched.add(optimizer)
        return None

    def search(self) -> None:
        """Find the existing optimizers. Later ones are caught by the constructor's patch."""
        if not self._has_searched:
            self._has_searched = True
            for optimizer in self._inventory.find_optimizers():
                self.add(optimizer)

    def replace(self, inner: Optimizer, stand_in: Optimizer) -> WatchedOptimizer:
        """Ignore an optimizer that steps flat partitions, and watch another in its place."""
        if (earlier := self.find(inner)) is not None:
            self.remove(earlier)
        self._replaced.add(inner)
        watched = self._start_watching(stand_in)
        watched.is_partitioned = True
        for parameter in watched.parameters:
            parameter.is_partitioned = True
            parameter.observed.clear()
        return watched

    def remove(self, optimizer: WatchedOptimizer) -> None:
        self.watched = [each for each in self.watched if each is not optimizer]
        self._scheduler.forget(optimizer)
        if optimizer.steps and (own := optimizer.get()) is not None:
            _states_left[own] = id(own.state)

    def with_state_from_elsewhere(self) -> list[Optimizer]:
        """Return those whose state no earlier watch has left, so that this one continues a run."""
        used = [o for each in self.watched if (o := each.get()) and any(o.state.values())]
        return [o for o in used if _states_left.get(o) != id(o.state)]

    def request_first_steps(self, optimizer: WatchedOptimizer) -> None:
        # Before the first step all are granted, since each parameter may have its own optimizer.
        is_free = optimizer.is_by_hand or not self.steps
        if self._scheduler.request(Reason.NEW_OPTIMIZER, optimizer, Origin.here().line(), is_free):
            optimizer.lacks_audit = True
        else:
            self._log.note(
                f"after {BUDGETS[Reason.NEW_OPTIMIZER].requests} optimizers from one line, later "
                "ones were audited on sampled steps alone"
            )

    def update_parameters(self, optimizer: WatchedOptimizer) -> bool:
        """Follow added groups, freezing and thawing. Return whether there was any."""
        tensors = {id(tensor): tensor for tensor in parameters_of(optimizer.get())}
        trainable = [tensor.requires_grad for tensor in tensors.values()]
        if tensors and optimizer.is_on_a_device == readings.reads_are_free(
            next(iter(tensors.values()))
        ):
            optimizer.hold(optimizer.parameters)  # the model may have moved since
        has_changed = bool(optimizer.steps) and trainable != optimizer.trainable
        optimizer.trainable = trainable
        if optimizer.keys == tensors.keys():
            return has_changed
        numbered = f"optimizer{self.watched.index(optimizer)}"
        optimizer.hold(self._inventory.track(list(tensors.values()), numbered))
        return True

    def in_no_optimizer(self) -> list[Tracked]:
        """Return the models' parameters that have a gradient, and that no optimizer holds."""
        graded = [p for p in self._inventory.tracked if p.in_model and p.tensor.grad is not None]
        if any(not self.holding([parameter.key]) for parameter in graded):
            self.search()  # they may belong to one that steps later
        return [parameter for parameter in graded if not self.holding([parameter.key])]

    def reach_of(self, graph: Graph, reached: list[Tracked], raised: bool) -> Reach:
        """Work out for which optimizers a backward has added to these gradients, or by hand."""
        is_unwatched, self._found_in_graph = False, []
        if not reached and not raised and self._inventory.open_ended:
            reached = self._loose_weights(graph)
        elif not reached and not raised:
            self.search()
            theirs = {id(tensor) for other in self._unwatched for tensor in parameters_of(other)}
            is_unwatched = not theirs.isdisjoint(map(id, graph.leaves))
            if is_unwatched:
                self._log.note("backward calls that train other weights alone were not audited")
        keys = frozenset([parameter.key for parameter in reached])
        optimizers = self.holding(keys)
        if reached and not optimizers:
            self.search()
            optimizers = self.holding(keys)
        if reached and not optimizers and not raised:
            if not all(parameter.ever_reached for parameter in reached):
                self.request_first_steps(self.by_hand)
                self._watch_wider_copies_of(reached)
            self.by_hand.hold(reached)
            optimizers = [self.by_hand]
        for parameter in reached:
            parameter.ever_reached = True
        for optimizer in optimizers:
            if optimizer.masters:
                keys |= {master.key for own, master in optimizer.masters.items() if own.key in keys}
        return Reach(reached, keys, optimizers, is_unwatched)

    def reach_expected(self, graph: Graph) -> Reach:
        """Return what a backward through this graph is likely to reach, before it has run."""
        inventory = self._inventory
        leaves = ((inventory.get(leaf), inventory.name_of_gathered(leaf)) for leaf in graph.leaves)
        found = (own or (name and inventory.by_name.get(name)) for own, name in leaves)
        parameters = [parameter for parameter in found if isinstance(parameter, Tracked)]
        keys = frozenset(parameter.key for parameter in parameters)
        return Reach(parameters, keys, self.holding(keys))

    def track_parameters_of(self, graph: Graph) -> None:
        """Find new and thawed layers. One that is in no optimizer shows only in a graph."""
        inventory = self._inventory
        parameters = [leaf for leaf in graph.leaves if isinstance(leaf, nn.Parameter)]
        unknown = [
            p for p in parameters if not inventory.get(p) and not inventory.name_of_gathered(p)
        ]
        if unknown and inventory.open_ended:
            self._found_in_graph = inventory.track(unknown)
        elif unknown:
            inventory.refresh()

    def count_step(self, optimizer: WatchedOptimizer) -> None:
        self.latest_step = optimizer.last_step = self.step_of(optimizer)
        optimizer.steps += 1
        self._scheduler.step_ended(optimizer, self.latest_step)
        for other in self.watched:
            # An earlier stage's optimizer, a later one's, or a wrapper: the events were not its.
            if other is not optimizer and other.record is None and other.keys <= optimizer.keys:
                other.events.clear()
                other.last_step = self.latest_step
                self._scheduler.postpone(other)
        if self.by_hand.parameters and self.by_hand.last_step < self.latest_step - 1:
            self.by_hand.hold([])

    def resume_at(self, step: int) -> None:
        """Count on from a checkpoint's step. A run that has stepped keeps its own count."""
        if not self.steps and step > self._scheduler.first_step:
            self._scheduler.first_step = step
            self._jump_to(step)

    def catch_up(self, steps: int) -> None:
        """Jump to this count of steps, which the run has reached without this process."""
        for optimizer in (*self.watched, self.by_hand):
            optimizer.steps_missed += steps - 1 - self.latest_step
        self._jump_to(steps)

    def _jump_to(self, next_step: int) -> None:
        shift, self.latest_step = next_step - 1 - self.latest_step, next_step - 1
        for optimizer in (*self.watched, self.by_hand):
            optimizer.last_step += shift

    def _watch_wider_copies_of(self, parameters: Sequence[Tracked]) -> None:
        """Watch the optimizers that may hold master weights, though they are in no given model."""
        widths = {p.tensor.shape: p.tensor.element_size() for p in parameters}
        for optimizer in list(self._unwatched):
            alike = [tensor for tensor in parameters_of(optimizer) if tensor.shape in widths]
            if any(t.grad is None and t.element_size() > widths[t.shape] for t in alike):
                self._unwatched.remove(optimizer)
                self._start_watching(optimizer)

    def _start_watching(self, optimizer: Optimizer) -> WatchedOptimizer:
        watched = WatchedOptimizer(optimizer, self.latest_step)
        own = weakref.ref(watched)
        watched.get = weakref.ref(optimizer, lambda _: (dead := own()) and self._on_death(dead))
        self.watched = [*self.watched, watched]
        self.update_parameters(watched)
        self.request_first_steps(watched)
        return watched

    def _loose_weights(self, graph: Graph) -> list[Tracked]:
        """Track the tensors that no optimizer holds. One that moves between calls is a weight."""
        inventory = self._inventory
        leaves = [t for t in graph.leaves if t.grad is not None and inventory.get(t) is None]
        earlier = self._loose
        self._loose = {id(leaf): (weakref.ref(leaf), norm(sample(leaf))) for leaf in leaves}

        def has_moved(leaf: Tensor) -> bool:
            known, size = earlier.get(id(leaf), (lambda: None, 0.0))
            return known() is leaf and size != self._loose[id(leaf)][1]

        # Beside an optimizer's steps, a plain tensor that moves is an attack on the input.
        is_training = any(optimizer.steps for optimizer in self.active)
        return inventory.track(
            [t for t in leaves if isinstance(t, nn.Parameter) or (has_moved(t) and not is_training)]
        )
