"""All observers of one watch, and which of them looks at what moment."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradaudit.live.inventory import Inventory
from gradaudit.live.listeners import TensorListener
from gradaudit.live.own_work import OwnWork
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import Tracked, weights_sample
from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import flat_tensors, is_plain
from gradaudit.report.intent import Mark
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.torch_api.training_hooks import ClipCall
from gradaudit.watching.events import Backward, BackwardDetails, GradientFates, Unscaled
from gradaudit.watching.observers.checkpoints import CheckpointObserver
from gradaudit.watching.observers.gradient_reads import GradientReads
from gradaudit.watching.observers.gradients import GradientObserver
from gradaudit.watching.observers.logged_sums import LoggedSums
from gradaudit.watching.observers.optimizer_state import StateObserver
from gradaudit.watching.observers.rows import RowObserver, may_select_rows
from gradaudit.watching.observers.samples import sample_before, with_new_weights
from gradaudit.watching.observers.updates_by_hand import UpdatesByHand
from gradaudit.watching.observers.weights import WeightObserver
from gradaudit.watching.observers.writes import Writes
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

    def __init__(
        self,
        inventory: Inventory,
        optimizers: Optimizers,
        fates: GradientFates,
        log: RunLog,
        budget: MemoryBudget,
        work: OwnWork,
    ) -> None:
        self.keeps_copies = False  # of gradients and weights, as on a checked step
        self._writes = Writes()
        self.gradients = GradientObserver(optimizers, fates, self._writes, budget)
        self.weights = WeightObserver(optimizers, self._writes, log, budget)
        self.state = StateObserver()
        self.logged_sums = LoggedSums(inventory)
        self._reads = GradientReads(fates)
        self._checkpoints = CheckpointObserver()
        self._rows = RowObserver(inventory)
        self._by_hand = UpdatesByHand(log)
        self._inventory, self._optimizers, self._log = inventory, optimizers, log
        self._budget, self._work = budget, work
        self._module_hook: ExitStack | None = None
        self._has_compiled_code = self._has_given_up = False

    # Turning the copies on and off

    def keep_copies(self, wanted: bool) -> None:
        wanted = wanted and not self._has_given_up
        self._rows.forget()
        if not wanted:
            self._remove_module_hook()
            self.gradients.drop_copies(self._inventory.tracked)
            self.weights.drop_copies(self._inventory.tracked)
            self.state.drop_all()
            self.logged_sums.begin_step(recorded=False)
        elif not self.keeps_copies:
            self._reserve_for_first_steps()
        if wanted and self._module_hook is None and not self._has_compiled_code:
            self._module_hook = ExitStack()
            self._module_hook.enter_context(applied({Patch.AFTER_ANY_MODULE: self._after_module}))
        self.keeps_copies = self.gradients.keeps_copies = wanted

    def give_up(self) -> None:
        """Keep no copies for the rest of the run."""
        self._has_given_up = True
        self.keep_copies(False)

    def forget_all(self) -> None:
        for parameter in self._inventory.tracked:
            parameter.observed.clear()
        self.state.drop_all()
        self._rows.forget()
        self.logged_sums.begin_step(recorded=False)

    def drop_weights_and_state(self, optimizer: WatchedOptimizer) -> None:
        self.weights.drop_copies(optimizer.parameters)
        self.state.drop(optimizer)

    def recording_begins(self) -> None:
        self._writes.watch(self._inventory.tracked)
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
        """Return the parameters whose gradients are observed, and a checked step's details."""
        details = self._details_before(graph, recording) if self.keeps_copies else None
        parameters = [p for p in self._inventory.tracked if not p.is_partitioned]
        self.gradients.before_backward(parameters)
        return parameters, details

    def reached(self, parameters: Sequence[Tracked]) -> list[Tracked]:
        """Return those to whose gradient the backward that has just run has added."""
        if self.keeps_copies:
            self._inventory.refresh()  # only now has FSDP put its sharded parameters back
        return self.gradients.reached(parameters)

    def details_of(
        self, backward: Backward, reach: Reach, view: TapeView | None, grad_is_own: bool
    ) -> BackwardDetails | None:
        """Complete a checked step's details. ``view`` has what a tape saw arrive at the weights."""
        if backward.details is None:
            return None
        delivered = _delivered(view)
        selects_rows, idle_rows = self._rows.idle_rows(
            reach.parameters,
            self.gradients.added_to if grad_is_own else lambda each: delivered.get(each.name),
        )
        sample = weights_sample(reach.parameters)
        return replace(
            backward.details, weights_sample=sample, selects_rows=selects_rows, idle_rows=idle_rows
        )

    def after_backward(
        self, backward: Backward, reach: Reach, view: TapeView | None, grad_is_own: bool
    ) -> None:
        is_delivered = backward.audit.is_complete and grad_is_own
        delivered = _delivered(view) if is_delivered else {}
        self.gradients.after_backward(backward, reach.parameters, delivered)
        if view is not None:
            self._reads.listen_for(backward, reach.parameters)

    # Around a step

    def before_step(
        self, optimizer: WatchedOptimizer, update: Update | None, is_audited: bool
    ) -> StepRecord:
        """Add what the tensors show just before the update, and return the record."""
        record, changes = optimizer.record, dict[str, Any]()
        assert record is not None
        if update is not None:
            changes = self._before_update(optimizer, record, update, is_audited)
        elif record.outcome is Outcome.OVERFLOWED and self.keeps_copies:
            self._report_weight_and_state_edits(optimizer)
        if record.is_checked and not optimizer.is_by_hand:
            optimizer.events.extend(self.logged_sums.left_out(optimizer))
            changes["in_no_optimizer"] = self._optimizers.in_no_optimizer()
        return optimizer.update_record(**changes)

    def after_part(self, optimizer: WatchedOptimizer, part: WatchedOptimizer) -> None:
        """Accept what a stock step inside another has done to weights and gradients."""
        assert optimizer.record is not None
        optimizer.update_record(samples=with_new_weights(optimizer.record.samples))
        self.gradients.mark_used(optimizer, part.parameters)
        if self.keeps_copies:
            self.weights.remember(part.parameters)

    def after_update(self, optimizer: WatchedOptimizer) -> StepRecord:
        """Add what the tensors show just after the update, and return the record."""
        record = optimizer.update_record()
        if optimizer.is_by_hand:
            self._by_hand.after_backward(optimizer.parameters, record.all(Backward))
        else:
            self.gradients.mark_used(optimizer, optimizer.parameters)
        if self.wants_operands:
            self._reads.forget()
        if record.samples:
            return optimizer.update_record(samples=with_new_weights(record.samples))
        return record

    def after_step(self, optimizer: WatchedOptimizer, outcome: Outcome, is_audited: bool) -> None:
        """Take the copies against which the next step is checked."""
        if outcome is Outcome.RAISED:
            self.drop_weights_and_state(optimizer)
        elif self.keeps_copies and not (optimizer.is_by_hand or optimizer.is_partitioned):
            self.weights.remember(optimizer.parameters)
            self.gradients.remember_used(optimizer.parameters)
            self.state.remember(optimizer)
        if not private.in_backward():
            self.logged_sums.begin_step(recorded=is_audited)

    def optimizer_ended(self, optimizer: WatchedOptimizer) -> list[UncheckedItem]:
        self._rows.forget()
        optimizer.events.extend(self.logged_sums.left_out(optimizer))
        return self._by_hand.never_moved() if optimizer.is_by_hand else []

    # Between backward and step, and between steps

    def before_unscaling(self, optimizer: Any) -> None:
        for watched in self._optimizers.behind(optimizer):
            self.gradients.report_changes(watched.parameters)

    def after_unscaling(self, optimizer: Any) -> None:
        for watched in self._optimizers.behind(optimizer):
            self.gradients.accept(watched.parameters)
            self._optimizers.tell(Unscaled(dict.fromkeys(watched.parameters)))

    def before_clipping(self, call: ClipCall) -> None:
        clipped = set(map(id, call.gradients))
        if parameters := [p for p in self._inventory.tracked if id(p.tensor.grad) in clipped]:
            self.gradients.clip_copies(call, parameters)

    def state_saved(self, optimizer: Any) -> None:
        if (watched := self._optimizers.find(optimizer)) is not None:
            self._checkpoints.saved(watched)

    def state_loaded(self, optimizer: WatchedOptimizer) -> None:
        self._checkpoints.loaded(optimizer)
        # A distributed checkpoint has by now written the weights too, in place.
        self.drop_weights_and_state(optimizer)

    def weights_loaded(self, module: nn.Module) -> None:
        loaded = [p for p in map(self._inventory.get, module.parameters()) if p is not None]
        self.weights.drop_copies(loaded)
        if any(parameter.ever_stepped for parameter in loaded):
            where = Origin.here().at_line()
            self._log.note(f"the weights that load_state_dict() brings{where} were trusted")

    def at_intent_border(self, _: Mark) -> None:
        """Report the edits so far, since only those inside an ``intended`` block are its own."""
        if Origin.here().outside("torch.nn.modules.module") is not None:
            return  # a mark inside a layer
        for optimizer in self._optimizers.active:
            if not optimizer.is_by_hand:
                self.gradients.report_changes(optimizer.parameters)
                self._report_weight_and_state_edits(optimizer)

    # What a recording reports

    @property
    def wants_operands(self) -> bool:
        return bool(self._reads.unread)

    def on_operands(self, tensors: list[Tensor]) -> None:
        self._reads.read(tensors)

    def on_write(self, tensors: list[Tensor]) -> None:
        origin = Origin.here()
        self._writes.written(tensors, origin)
        self.gradients.before_write(tensors, origin)

    def on_all_reduce(self, tensors: list[Tensor]) -> None:
        self.gradients.before_write(tensors, Origin.here())

    def on_assignment(self, parameter: Tensor, is_gradient: bool) -> None:
        origin = Origin.here()
        self._writes.assigned(parameter, is_gradient, origin)
        if not is_gradient:  # as in p.grad.data = ...
            self.gradients.before_write([parameter], origin)
        elif (tracked := self._inventory.get(parameter)) is not None:
            self.gradients.before_replacing(tracked, origin)

    def on_scalar_read(self, tensor: Tensor) -> None:
        self.logged_sums.read(tensor)

    def on_scalar_result(self, result: Tensor, parts: list[Tensor], adds: bool) -> None:
        self.logged_sums.combined(result, parts, adds)

    def _details_before(self, graph: Graph, recording: LiveRecording | None) -> BackwardDetails:
        inventory, leaves = self._inventory, graph.leaves
        if inventory.open_ended:  # a module that is in no optimizer shows itself only here
            parameters = (leaf for leaf in leaves if isinstance(leaf, nn.Parameter))
            inventory.track([p for p in parameters if inventory.name_of_gathered(p) is None])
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
        self, optimizer: WatchedOptimizer, record: StepRecord, update: Update, is_audited: bool
    ) -> dict[str, Any]:
        """Add the events that precede an update. Return the changes to the record's fields."""
        part, changes = update.optimizer, dict[str, Any]()
        stepping, outcome = part.get(), record.outcome
        assert stepping is not None
        if (found_inf := getattr(stepping, "found_inf", None)) is not None:
            if record.is_checked and outcome is Outcome.APPLIED and found_inf:
                outcome = Outcome.OVERFLOWED
            changes = {"found_inf": found_inf, "outcome": outcome}
        if getattr(stepping, "grad_scale", None) is not None:
            changes["unscales_itself"] = True
        if not private.in_backward():
            self.gradients.before_update(optimizer, part.parameters)
        if self._checkpoints.has_loaded:
            optimizer.events.extend(self._checkpoints.missing_state(part))
        if self.keeps_copies:
            optimizer.events.extend(self.state.edits(part))
        if record.is_checked and outcome is Outcome.APPLIED:
            is_repeated = is_audited or record.earlier_steps < _FIRST_REPEATED_UPDATES
            samples = sample_before(stepping, part.parameters, update.is_stock, is_repeated)
            changes["samples"] = {**record.samples, **samples}
        return changes

    def _report_weight_and_state_edits(self, optimizer: WatchedOptimizer) -> None:
        if not optimizer.is_partitioned:
            self.weights.report_edits(optimizer)
            optimizer.events.extend(self.state.edits(optimizer))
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
