"""What the parts of a watch share, and the plan that is in force between two steps.

Hooks turn the user's loop into events. Each optimizer's events gather in a record, and rules judge
the record at its step. CONTRIBUTING.md says which file does what.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import flat_tensors, is_plain
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import distributed, private
from gradaudit.torch_api.optimizers import fires_hooks, steps_taken, was_loaded
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.watching.audits.live_recording import REPLAYED_STEPS, LiveRecording
from gradaudit.watching.audits.recorder import Recorder
from gradaudit.watching.audits.step_audit import StepAuditor
from gradaudit.watching.events import Backward
from gradaudit.watching.fault import Fault
from gradaudit.watching.guarding.guard import Guard
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.observers.bundle import Observers
from gradaudit.watching.observers.rows import may_select_rows
from gradaudit.watching.options import Action
from gradaudit.watching.own_work import OwnWork
from gradaudit.watching.phase import Phase
from gradaudit.watching.phases import Phases
from gradaudit.watching.ranks.job import Ranks
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.schedule import Plan, Schedule
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Tracked
from gradaudit.watching.tripwires.compiled_inputs import CompiledInputs
from gradaudit.watching.tripwires.tripwires import Tripwires


class Loop:
    def __init__(
        self,
        inventory: Inventory,
        log: RunLog,
        every: int | None,
        max_memory: int | None,
        action: Action | None,
    ) -> None:
        self.inventory, self.log = inventory, log
        self.context = Context(inventory, log, self._orphans)
        self.schedule, self.plan = Schedule(every), Plan()
        self.phases = Phases(self.context, self.schedule, self._optimizer_died)
        self.budget = MemoryBudget(max_memory, self._hears_operators)
        self.observers = Observers(inventory, self.phases, log, self.budget)
        self.work = OwnWork(
            log.unchecked,
            self.schedule,
            lambda: self.phases.next_step,
            self.observers.start_afresh,
            self._workspace,
        )
        self.recorder = Recorder(self.work, self._new_recording)
        self.auditor = StepAuditor(inventory, log)
        self.tripwires = Tripwires(log, action)
        self.guard = None if action is None else Guard(action, self.context)
        self.is_heard: Callable[[], bool] = lambda: False  # whether now is a time for our work
        self.earlier_steps = 0  # where a resume counts on from, if its optimizer does not count
        self.compares_late = True  # until a recording has missed a write that way
        self.updating = 0  # how many steps of optimizers are under way
        # Since the last step of any optimizer:
        self.backwards = 0
        self.audits: list[Backward] = []
        self._module_hook: ExitStack | None = None
        self._compiles = self._searched = self._replays = False
        self._compiled_inputs = CompiledInputs()
        self._dead: list[Phase] = []

    def begin(self, first_step: int, first_optimizer: Optimizer | None) -> None:
        inventory = self.inventory
        with self.work.checks():
            if first_optimizer is not None and fires_hooks(first_optimizer):
                self._meet_new(first_optimizer)
            for optimizer in filter(fires_hooks, inventory.given_optimizers):
                self.phases.meet(optimizer)
            if not list(self.phases) and not inventory.open_ended:
                self.search_optimizers()
            if not list(self.phases) and not inventory.open_ended:
                self.phases.owe_first_steps(self.phases.by_hand)
            loaded = [o for p in self.phases if (o := p.optimizer) is not None and was_loaded(o)]
            counts = [steps_taken(o) or self.earlier_steps for o in loaded if any(o.state.values())]
            self.phases.resume_at(first_step or max(counts, default=0))
        self.plan_again()

    def meet(self, optimizer: Optimizer) -> None:
        """A new optimizer's first forward is about to come."""
        with self.work.checks():
            self._meet_new(optimizer)
        if self.inventory.open_ended and not self.recorder.graph_left and not self.updating:
            self.recorder.turn_off()  # its tape does not know the new parameters for weights
        self.plan_again()

    def meet_process_group(self) -> None:
        """It may be made after the optimizer, as by ``deepspeed.initialize``."""
        if self.context.ranks is None:
            self.recorder.turn_off()  # its tape would not follow collectives
            self.plan_again()

    def _meet_new(self, optimizer: Optimizer) -> None:
        if (phase := self.phases.meet(optimizer)) is not None:
            phase.made_at = Origin.here()

    def search_optimizers(self) -> None:
        """Once: those that are made later are heard."""
        if not self._searched:
            self._searched = True
            for optimizer in self.inventory.find_optimizers():
                self.phases.meet(optimizer)

    def plan_again(self) -> None:
        self.decide_plan()
        self.listen()

    def decide_plan(self) -> None:
        with self.work.checks():
            self._end_dead_phases()
            self._join_ranks()
            steps = {self.phases.step_of(phase) for phase in self.phases.active}
            sampled = Plan()
            for step in sorted(steps):
                sampled |= self.sampled(step)
            awaited = any(map(self.tripwires.waiting.awaits, steps))
            plan = sampled | self.phases.wishes() | Plan(awaited, awaited)
            self.work.sampled = sampled.check
            self.plan = plan if self.backwards < thresholds.MOST_BACKWARDS_FOLLOWED else Plan()
            self._turn_checks_on_or_off()
            if self.guard is not None and not self.backwards:
                self.guard.statistics.remember(looks_for_modules=self.plan.check)

    def sampled(self, step: int) -> Plan:
        return self.schedule.sampled(step, step - self.phases.first_step)

    def is_early(self, phase: Phase) -> bool:
        """Whether it is in the first steps, which every rank checks."""
        return phase.updates + phase.steps_missed < self.schedule.first_audits_and_checks[1]

    def listen(self) -> None:
        if private.in_backward() or self.updating:
            return
        if self.plan.audit and not self.inventory.has_lazy_parameters:
            self.observers.logged_sums.start()
            self.recorder.listen()
        else:
            self.recorder.turn_off()
        self.give_way()

    def give_way(self) -> None:
        """The run's own code is next. Spill the copies whose room it may need."""
        if self.budget.is_on_a_card:
            with self.work.checks():
                self.budget.give_way()

    def insist(self) -> None:
        """An error has been raised. If the caller goes on, its next step must not pass unseen."""
        self.backwards, self.audits = 0, []
        for phase in self.phases.active:
            # One for the step that raised, which may be closed after this, and one for the next.
            phase.owe(2, 2, self.phases.latest_step + thresholds.STEPS_OF_PATIENCE)
        self.plan_again()

    def judge(
        self, rules: Iterable[Rule], record: StepRecord, ask: Callable[[Rule], Iterable[Fault]]
    ) -> None:
        """A rule that fails costs no other."""
        for rule in rules:
            try:
                for fault in ask(rule):
                    record.findings.append(self.log.observe(fault, record.step))
            except Exception as error:
                self.log.unchecked.mark_failure(rule.covers, error, record.step)

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._stop_hearing_modules()  # a global hook would make compiled code recompile
        if not self._compiles and torch.is_grad_enabled():
            self.log.note("idle-rows cannot see the tokens of a run with compiled code")
        self._compiles = True
        if torch.is_grad_enabled() and not self.updating:
            is_new = False
            with self.work.checks():
                is_new = self._compiled_inputs.add(function, args, kwargs)
            if (
                is_new
                and self.recorder.recording is None
                and not self.inventory.has_lazy_parameters
            ):
                self.recorder.listen()
        self.recorder.enter_compiled(function, args, kwargs)
        self.give_way()

    def met_cuda_graph(self) -> None:
        """Its replays will move weights without calling any hook, so copies could only accuse."""
        self.log.unchecked.mark(REPLAYED_STEPS)
        self._replays = True
        self.observers.follow(False)
        self.observers.start_afresh()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For an audit inside the run."""
        if not self.is_heard():
            yield
            return
        self.recorder.turn_off()
        self.work.busy = True
        try:
            yield
        finally:
            self.work.busy = False
            self.listen()

    def detach(self) -> None:
        """Take the modes and the module hook off again, and free the copies."""
        self.recorder.discard()
        self.plan = Plan()
        self._stop_hearing_modules()
        self.observers.follow(False)

    def finish(self) -> None:
        self.recorder.discard()
        with self.work.checks():
            self.auditor.finish()
            self.context.has_ended = True
            self._dead = [*self.phases, self.phases.by_hand]
            self._end_dead_phases()
            self.observers.start_afresh()
        self.detach()

    def _optimizer_died(self, phase: Phase) -> None:
        """Let go of its parameters at once if we can: the user may need the memory."""
        self._dead.append(phase)
        if self.is_heard() and not self.recorder.in_compiled_code:
            with self.work.checks():
                self._end_dead_phases()

    def _end_dead_phases(self) -> None:
        if self._dead:
            self.inventory.refresh()
        while self._dead:
            phase = self._dead.pop(0)
            record = phase.close_record()
            record.step = self.phases.step_of(phase)
            record.events.extend(self.observers.logged_sums.left_out(phase))
            self.judge(phase.rules, record, lambda rule: rule.at_end(record))  # noqa: B023
            if phase.lacks_audit and phase.first_origin is not None and self.log.audited_steps:
                where = phase.first_origin.at_line()
                self.log.unchecked.mark(f"the steps of {phase.title}{where}: none was audited")
            self.phases.remove(phase)
            self.observers.rows.forget()
            phase.hold([])

    def _orphans(self) -> list[Tracked]:
        def without_optimizer() -> list[Tracked]:
            held = {key for phase in self.phases for key in phase.keys}
            with_gradient = (p for p in self.inventory.tracked if p.tensor.grad is not None)
            return [p for p in with_gradient if p.in_model and p.key not in held]

        if without_optimizer():
            self.search_optimizers()  # they may belong to one that steps later
        return without_optimizer()

    def _turn_checks_on_or_off(self) -> None:
        self.observers.rows.forget()
        if not self.plan.check or self._replays:
            self._stop_hearing_modules()
            self.observers.follow(False)
            return
        if self._module_hook is None and not self._compiles:
            self._module_hook = ExitStack()
            self._module_hook.enter_context(applied({Patch.AFTER_ANY_MODULE: self._saw_module}))
        if not self.observers.following:
            self._reserve_for_first_steps()
        self.observers.follow(True)

    def _stop_hearing_modules(self) -> None:
        if self._module_hook is not None:
            self._module_hook.close()
            self._module_hook = None
            self.observers.rows.forget()

    def _saw_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.budget.is_on_a_card and self.is_heard():
            with self.work.checks():
                self._expect_work_on(flat_tensors(output))
        if not may_select_rows(module) or not self.is_heard() or private.in_backward():
            return
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            self.observers.weights.self_normalising.add(id(module.weight))
        if torch.is_grad_enabled():
            with self.work.checks():
                self.observers.rows.saw_call(module, args, kwargs)

    def _expect_work_on(self, activations: list[torch.Tensor]) -> None:
        """A longer batch, an evaluation or a recomputation first shows in a module's output."""
        for tensor in filter(is_plain, activations):
            self.budget.expect(tensor.device, thresholds.TENSORS_AT_WORK * tensor.nbytes)

    def _hears_operators(self) -> bool:
        recorder = self.recorder
        return recorder.recording is not None and not (recorder.in_compiled_code or self.updating)

    def _workspace(self) -> AbstractContextManager[None]:
        """An ordinary step keeps no copies, and should not pay for a mode."""
        return self.budget.workspace() if self.plan.check else nullcontext()

    def _join_ranks(self) -> None:
        if self.context.ranks is None and distributed.is_initialized():
            self.context.ranks = Ranks(self.log.unchecked, votes=self.guard is not None)
            if self.context.ranks.size > 1:
                self.log.rank, self.schedule.distributed = self.context.ranks.rank, True

    def _new_recording(self) -> LiveRecording:
        self.observers.writes.watch(self.inventory.tracked)
        self._reserve_for_first_steps()
        on_ranks = distributed.is_initialized()
        frozen = distributed.frozen_in_place(self.inventory.models) if on_ranks else None
        name_of = self.inventory.name_of
        return LiveRecording(name_of, self.budget, frozen, self.observers, self.compares_late)

    def _reserve_for_first_steps(self) -> None:
        """Until a parameter has stepped, the run's peak does not show what that takes."""
        reserved = self.budget.reserved = Counter()
        for parameter in self.inventory.tracked:
            tensor = parameter.tensor
            if parameter.ever_stepped or not tensor.requires_grad or nn.parameter.is_lazy(tensor):
                continue
            reserved[tensor.device] += thresholds.COPIES_IN_A_STEP * parameter.weight.nbytes
