"""All observers of one watch, and which of them looks at what moment."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradaudit.live.calls.call_log import AfterWrite, CallLog
from gradaudit.live.inventory import Inventory
from gradaudit.live.listeners import TensorListener
from gradaudit.live.own_work import OwnWork
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import Tracked, gradient_prints, weight_prints
from gradaudit.numerics import thresholds
from gradaudit.numerics.readings import Reading
from gradaudit.numerics.tensors import flat_tensors, is_plain
from gradaudit.report.intent import Mark
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.optimizers import learning_rates
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.torch_api.training_hooks import ClipCall
from gradaudit.watching.events import Backward, BackwardDetails, GradientFates, Unscaled
from gradaudit.watching.observers.buffers import Buffers
from gradaudit.watching.observers.checkpoints import CheckpointObserver
from gradaudit.watching.observers.gradient_reads import GradientReads
from gradaudit.watching.observers.gradients import GradientObserver
from gradaudit.watching.observers.logged_sums import LoggedSums
from gradaudit.watching.observers.master_weights import MasterWeights
from gradaudit.watching.observers.optimizer_state import StateObserver
from gradaudit.watching.observers.rows import RowObserver, may_select_rows
from gradaudit.watching.observers.samples import sample_before, with_new_weights
from gradaudit.watching.observers.updates_by_hand import UpdatesByHand
from gradaudit.watching.observers.weights import WeightObserver
from gradaudit.watching.observers.writes import WeightWrites
from gradaudit.watching.optimizers import Optimizers, Reach, WatchedOptimizer
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.step_record import Outcome, StepRecord

_COPIES_IN_A_STEP = 4  # of the weights, that a step may allocate: gradients, two moments, an update

# An optimizer's first step makes its state, and the next ones use it. A kernel's fault is there on
# every step, so a few repeats are enough to find it.
_FIRST_REPEATED_UPDATES = 3


class Update(NamedTuple):
    """An optimizer that is about to read ``.grad``: the one that steps, or one inside it."""

    optimizer: WatchedOptimizer
    is_stock: bool  # whether the code that runs next is torch's own


class Observers(TensorListener):
    """The monitor calls these methods as its own work. They add events to the optimizers."""

    calls: CallLog  # it is made afterwards, since it reports to these

    def __init__(
        self,
        inventory: Inventory,
        optimizers: Optimizers,
        fates: GradientFates,
        log: RunLog,
        budget: MemoryBudget,
        work: OwnWork,
    ) -> None:
        self.is_audited = False  # the present step
        self._writes = WeightWrites(inventory)
        self.gradients = GradientObserver(optimizers, fates)
        self.weights = WeightObserver(self._writes, self._activity)
        self.masters = MasterWeights(optimizers, self.gradients)
        self.buffers = Buffers(inventory)
        self.state = StateObserver()
        self.logged_sums = LoggedSums(inventory)
        self._reads = GradientReads(fates)
        self._checkpoints = CheckpointObserver()
        self._rows = RowObserver(inventory)
        self._by_hand = UpdatesByHand(log)
        self._inventory, self._optimizers, self._log = inventory, optimizers, log
        self._budget, self._work = budget, work
        self._module_hook: ExitStack | None = None
        self._has_compiled_code = False
        self._memory_shared = 0  # the log's count, at our last look

    # Before a step's forward

    def plan(self, is_audited: bool) -> None:
        """Turn on what only an audited step has, or turn it off."""
        self._rows.forget()
        if is_audited:
            self.buffers.search()
        else:
            self._remove_module_hook()
            self.logged_sums.begin_step(recorded=False)
        if is_audited and self._module_hook is None and not self._has_compiled_code:
            self._module_hook = ExitStack()
            self._module_hook.enter_context(applied({Patch.AFTER_ANY_MODULE: self._after_module}))
        self.is_audited = is_audited

    def forget_all(self) -> None:
        for parameter in self._inventory.tracked:
            parameter.observed.clear()
        self.gradients.forget_memory()
        self.state.drop_all()
        self._rows.forget()
        self.logged_sums.begin_step(recorded=False)

    def forget_weights_and_state(self, optimizer: WatchedOptimizer) -> None:
        self.weights.forget(optimizer.parameters)
        self.state.drop(optimizer)

    def recording_begins(self) -> None:
        self._writes.weights_may_have_moved_in_memory()
        self._reserve_for_first_steps()

    def compiled_code_begins(self) -> None:
        self._remove_module_hook()  # a global hook would make compiled code recompile
        if not self._has_compiled_code and torch.is_grad_enabled():
            self._log.note("idle-rows cannot see the tokens of a run with compiled code")
        self._has_compiled_code = True

    # Around a backward

    def before_backward(
        self, graph: Graph, recording: LiveRecording | None
    ) -> tuple[list[Tracked], BackwardDetails | None]:
        """Return the parameters whose gradients are observed, and an audited step's details."""
        details = self._details_before(graph, recording) if self.is_audited else None
        parameters = [p for p in self._inventory.tracked if not p.is_partitioned]
        self.gradients.before_backward(parameters)
        return parameters, details

    def reached(
        self, parameters: Sequence[Tracked], graph: Graph, inputs: Sequence[object] | None
    ) -> list[Tracked]:
        """Return those to whose gradient the backward that has just run has added."""
        return self.gradients.reached(parameters, lambda: set(map(id, inputs or graph.leaves)))

    def completed(self, backward: Backward, reach: Reach, view: TapeView | None) -> Backward:
        """Add what only some backward calls need. ``view`` has what arrived at the weights."""
        details = backward.details
        if details is not None:
            delivered = _delivered(view)
            selects_rows, idle_rows = self._rows.idle_rows(
                reach.parameters, lambda parameter: delivered.get(parameter.name)
            )
            details = replace(details, selects_rows=selects_rows, idle_rows=idle_rows)
        elif not backward.is_by_hand:
            return backward
        return replace(backward, details=details, weights=weight_prints(reach.parameters))

    def after_backward(
        self, backward: Backward, reach: Reach, view: TapeView | None, grad_is_own: bool
    ) -> None:
        is_delivered = backward.audit.is_complete and grad_is_own and not backward.is_by_hand
        delivered = _delivered(view) if is_delivered else {}
        self.gradients.after_backward(backward, reach.parameters, delivered)
        self.masters.after_backward(backward, reach.parameters)
        if view is not None:
            self._reads.listen_for(backward, reach.parameters)

    # Around a step

    def before_step(self, optimizer: WatchedOptimizer, update: Update | None) -> StepRecord:
        """Add what the tensors show just before the update, and return the record."""
        record, changes = optimizer.record, dict[str, Any]()
        assert record is not None
        if update is not None:
            changes = self._before_update(optimizer, record, update)
        elif optimizer.is_by_hand:
            changes["gradients"] = self.gradients.fingerprints_of(optimizer.parameters)
        elif record.outcome is Outcome.OVERFLOWED:
            self._report_weight_and_state_edits(optimizer)
        if record.is_audited and not optimizer.is_by_hand:
            optimizer.events.extend(self.logged_sums.left_out(optimizer))
        if (record.is_audited or record.is_routine) and not optimizer.is_by_hand:
            changes["in_no_optimizer"] = self._optimizers.in_no_optimizer()
        if self.buffers.names:
            changes |= {"buffers": self.buffers.fingerprints(), "buffer_names": self.buffers.names}
        return optimizer.update_record(**changes)

    def after_part(self, optimizer: WatchedOptimizer, part: WatchedOptimizer) -> None:
        """Accept what a stock step inside another has done to weights and gradients."""
        assert optimizer.record is not None
        if optimizer.record.samples:
            optimizer.update_record(samples=with_new_weights(optimizer.record.samples))
        self.gradients.mark_used(optimizer, part.parameters)
        self.weights.remember(part.parameters)

    def after_update(self, optimizer: WatchedOptimizer, outcome: Outcome) -> StepRecord:
        """Add what the tensors show just after the update, and return the record."""
        record, changes = optimizer.record, dict[str, Any]()
        assert record is not None
        if optimizer.is_by_hand:
            backwards = record.all(Backward)
            self._by_hand.after_backward(optimizer.parameters, backwards)
            changes["weights_after"] = backwards[-1].weights if backwards else None
        else:
            if not record.earlier_steps:
                self.state.note_own_entries(optimizer)
            self.gradients.mark_used(optimizer, optimizer.parameters)
            changes["weights_after"] = self.weights.remember(optimizer.parameters)
        if outcome is Outcome.REFUSED:
            changes["buffers"] = self.buffers.fingerprints()
        if self.wants_operands:
            self._reads.forget()
        if record.samples:
            changes["samples"] = with_new_weights(record.samples)
        return optimizer.update_record(outcome=outcome, **changes)

    def after_step(self, optimizer: WatchedOptimizer) -> None:
        """Prepare for an audited step that comes next."""
        if not (optimizer.is_by_hand or optimizer.is_partitioned):
            self.state.remember(optimizer)
        if not private.in_backward():
            self.logged_sums.begin_step(recorded=True)

    def optimizer_ended(self, optimizer: WatchedOptimizer) -> list[UncheckedItem]:
        self._rows.forget()
        self.gradients.forget_memory()
        optimizer.events.extend(self.logged_sums.left_out(optimizer))
        return self._by_hand.never_moved() if optimizer.is_by_hand else []

    # Between backward and step, and between steps

    def before_unscaling(self, optimizer: Any) -> None:
        for watched in self._optimizers.behind(optimizer):
            self.masters.receive_gradients(watched)
            self.gradients.report_changes(watched.parameters)

    def after_unscaling(self, optimizer: Any) -> None:
        for watched in self._optimizers.behind(optimizer):
            self.gradients.accept(watched.parameters)
            self._optimizers.tell(Unscaled(dict.fromkeys(watched.parameters)))

    def before_clipping(self, call: ClipCall) -> None:
        clipped = set(map(id, call.gradients))
        if parameters := [p for p in self._inventory.tracked if id(p.tensor.grad) in clipped]:
            for optimizer in self._optimizers.holding([parameter.key for parameter in parameters]):
                self.masters.receive_gradients(optimizer)
            self.gradients.note_clipping(call, parameters)

    def state_saved(self, optimizer: Any) -> None:
        if (watched := self._optimizers.find(optimizer)) is not None:
            self._checkpoints.saved(watched)

    def state_loaded(self, optimizer: WatchedOptimizer) -> None:
        self._checkpoints.loaded(optimizer)
        # A distributed checkpoint has by now written the weights too, in place.
        self.forget_weights_and_state(optimizer)

    def weights_loaded(self, module: nn.Module) -> None:
        loaded = [p for p in map(self._inventory.get, module.parameters()) if p is not None]
        self.weights.forget(loaded)
        self.masters.last_load = Origin.here()
        if any(parameter.ever_stepped for parameter in loaded):
            where = Origin.here().at_line()
            self._log.note(f"the weights that load_state_dict() brings{where} were trusted")

    def at_intent_border(self, _: Mark) -> None:
        """Report the edits so far, since only those inside an ``intended`` block are its own."""
        has_shared = self.calls.memory_shared != self._memory_shared or self.is_audited
        self._memory_shared = self.calls.memory_shared
        if self.calls.is_in_a_model or Origin.here().outside("torch.nn.modules.module"):
            return  # a mark inside a layer
        for optimizer in self._optimizers.active:
            if not optimizer.is_by_hand:
                self.gradients.report_changes(optimizer.parameters, is_thorough=has_shared)
                if has_shared or self._writes.has_any or self.state.is_remembered(optimizer):
                    self._report_weight_and_state_edits(optimizer)

    # What the log of calls reports

    def before_write(self, tensors: list[Tensor], operation: str) -> AfterWrite:
        self._writes.written(tensors, in_a_model=False)
        with private.unobserved():
            for optimizer in self._optimizers.watched:
                self.state.before_write(optimizer, tensors)
            return self.gradients.before_write(tensors, operation)

    def before_new_gradient(self, tensor: Tensor) -> AfterWrite:
        if (parameter := self._inventory.get(tensor)) is None:
            return None
        with private.unobserved():
            return self.gradients.before_replacing(parameter)

    def before_clearing(self, tensor: Tensor) -> None:
        if (parameter := self._inventory.get(tensor)) is not None:
            self.gradients.before_clearing(parameter)

    def before_new_data(self, tensor: Tensor) -> AfterWrite:
        if self._inventory.get(tensor) is not None:
            self._writes.assigned(tensor, in_a_model=False)
            return None
        with private.unobserved():
            return self.gradients.before_new_data(tensor)

    def is_weight(self, tensor: Tensor) -> bool:
        return self._writes.is_weight(tensor)

    # What a recording reports

    @property
    def wants_operands(self) -> bool:
        return bool(self._reads.unread)

    def on_operands(self, tensors: list[Tensor]) -> None:
        self._reads.read(tensors)

    def on_write(self, tensors: list[Tensor]) -> None:
        if self.calls.is_in_a_model:
            self._writes.written(tensors, in_a_model=True)

    def on_new_data(self, tensor: Tensor) -> None:
        if self.calls.is_in_a_model and self._inventory.get(tensor) is not None:
            self._writes.assigned(tensor, in_a_model=True)

    def on_scalar_read(self, tensor: Tensor) -> None:
        self.logged_sums.read(tensor)

    def on_scalar_result(self, result: Tensor, parts: list[Tensor], adds: bool) -> None:
        self.logged_sums.combined(result, parts, adds)

    def _details_before(self, graph: Graph, recording: LiveRecording | None) -> BackwardDetails:
        inventory, leaves = self._inventory, graph.leaves
        self.logged_sums.before_backward(graph)
        elements = sum(map(private.output_size, graph.nodes))
        # A backward that runs out of memory cannot be repeated. So make room for every gradient,
        # and for every activation again, since a checkpoint may recompute it.
        needed = (elements + sum(leaf.numel() for leaf in leaves)) * torch.float32.itemsize
        recorded = 0 if recording is None else recording.tape.store.bytes
        for device in {leaf.device for leaf in leaves}:
            self._budget.expect(device, max(recorded, needed))
        feeds_inputs = any(inventory.name_of(leaf) is None for leaf in leaves)
        return BackwardDetails(elements=elements, feeds_inputs=feeds_inputs)

    def _before_update(
        self, optimizer: WatchedOptimizer, record: StepRecord, update: Update
    ) -> dict[str, Any]:
        """Add the events that precede an update. Return the changes to the record's fields."""
        part, stepping = update.optimizer, update.optimizer.get()
        assert stepping is not None
        changes: dict[str, Any] = {
            "has_stock_rule": update.is_stock,
            "rates": learning_rates(stepping),
        }
        if record.weights_before is None:
            changes["weights_before"] = optimizer.weight_prints
        if (found_inf := getattr(stepping, "found_inf", None)) is not None:
            changes["found_inf"] = Reading(torch.as_tensor(found_inf))
        if getattr(stepping, "grad_scale", None) is not None:
            changes["unscales_itself"] = True
        if private.in_backward():
            changes["gradients"] = gradient_prints(part.parameters)
        else:
            self.masters.before_update(optimizer)
            changes["gradients"] = self.gradients.before_update(optimizer, part.parameters)
        if self._checkpoints.has_loaded:
            optimizer.events.extend(self._checkpoints.missing_state(part))
        optimizer.events.extend(self.state.edits(part))
        is_repeated = self.is_audited or record.earlier_steps < _FIRST_REPEATED_UPDATES
        if is_repeated and update.is_stock and record.outcome is Outcome.APPLIED:
            changes["samples"] = {**record.samples, **sample_before(stepping, part.parameters)}
        return changes

    def _activity(self) -> int | None:
        return self.calls.calls_seen if self.calls.is_on else None

    def _report_weight_and_state_edits(self, optimizer: WatchedOptimizer) -> None:
        if not optimizer.is_partitioned:
            self.weights.report_edits(optimizer)
            was_remembered = self.state.is_remembered(optimizer)
            optimizer.events.extend(self.state.edits(optimizer))
            if was_remembered:
                self.state.remember(optimizer)

    def _after_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._budget.is_on_a_card and self._work.is_users_turn():
            self._work.check(self._expect_work_on, flat_tensors(output))
        if not may_select_rows(module) or not self._work.is_users_turn() or private.in_backward():
            return
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            self.weights.self_normalising.add(id(module.weight))
        if torch.is_grad_enabled():
            self._work.check(self._rows.note_call, module, args, kwargs)

    def _expect_work_on(self, activations: list[Tensor]) -> None:
        """Make room, since a longer batch or an evaluation first shows in a module's output."""
        for tensor in filter(is_plain, activations):
            self._budget.expect(tensor.device, thresholds.TENSORS_AT_WORK * tensor.nbytes)

    def _remove_module_hook(self) -> None:
        if self._module_hook is not None:
            self._module_hook.close()
            self._module_hook = None
            self._rows.forget()

    def _reserve_for_first_steps(self) -> None:
        """Leave room for gradients and moments that the run's peak does not show yet."""
        reserved = self._budget.reserved = Counter()
        for parameter in self._inventory.tracked:
            tensor = parameter.tensor
            if parameter.ever_stepped or not tensor.requires_grad or nn.parameter.is_lazy(tensor):
                continue
            reserved[tensor.device] += _COPIES_IN_A_STEP * parameter.weight.nbytes


def _delivered(view: TapeView | None) -> Mapping[str, Tensor]:
    """Return the gradients that a tape saw arrive at the weights."""
    weights = {} if view is None else view.tape.weights
    return LoadedOnUse(
        {
            name: weight.stored_grad
            for name, weight in weights.items()
            if weight.stored_grad is not None and weight.grad_observed
        }
    )
