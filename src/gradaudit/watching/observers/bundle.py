"""All observers of one watch."""

from torch import Tensor

from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.observers.checkpoints import CheckpointObserver
from gradaudit.watching.observers.deliveries import Deliveries
from gradaudit.watching.observers.gradient_reads import GradientReads
from gradaudit.watching.observers.gradients import GradientObserver
from gradaudit.watching.observers.logged_sums import LoggedSums
from gradaudit.watching.observers.optimizer_state import StateObserver
from gradaudit.watching.observers.rows import RowObserver
from gradaudit.watching.observers.weights import WeightObserver
from gradaudit.watching.observers.writes import Writes
from gradaudit.watching.phase import Phase
from gradaudit.watching.phases import Phases
from gradaudit.watching.run_log import RunLog


class Observers:
    """It also passes on what a recording overhears."""

    def __init__(
        self, inventory: Inventory, phases: Phases, log: RunLog, budget: MemoryBudget
    ) -> None:
        self.writes = Writes()
        self.gradient_reads = GradientReads()
        self.gradients = GradientObserver(phases, self.writes, budget)
        self.weights = WeightObserver(phases, self.writes, log, budget)
        self.state = StateObserver()
        self.checkpoints = CheckpointObserver()
        self.deliveries = Deliveries(inventory)
        self.rows = RowObserver(inventory)
        self.logged_sums = LoggedSums(inventory)
        self._inventory, self._phases = inventory, phases

    @property
    def following(self) -> bool:
        """Whether copies of gradients and weights are being kept."""
        return self.gradients.following

    def follow(self, wanted: bool) -> None:
        if self.following and not wanted:
            parameters = self._inventory.tracked
            self.gradients.drop_copies(parameters)
            self.weights.drop_copies(parameters)
            self.state.drop_all()
        self.gradients.following = wanted

    def settle_weights_and_state(self, phase: Phase) -> None:
        """Enter their edits so far in the record, and accept them as they are."""
        self.weights.settle(phase)
        if (edit := self.state.edits(phase)) is not None:
            phase.record.events.append(edit)
        self.state.remember(phase)

    def start_afresh(self) -> None:
        """Forget all, after something has happened that was not followed to its end."""
        for parameter in self._inventory.tracked:
            parameter.memory.clear()
        self.state.drop_all()
        self.rows.forget()
        self.logged_sums.begin_step(recorded=False)
        for phase in self._phases:
            phase.record.events.clear()

    @property
    def wants_operands(self) -> bool:
        return self.gradient_reads.is_listening

    def operands(self, tensors: list[Tensor]) -> None:
        self.gradient_reads.read(tensors)

    def written(self, tensors: list[Tensor]) -> None:
        origin = Origin.here()
        self.writes.written(tensors, origin)
        self.gradients.before_write(tensors, origin)

    def reduced(self, tensors: list[Tensor]) -> None:
        self.gradients.before_write(tensors, Origin.here())

    def assigned(self, parameter: Tensor, is_gradient: bool) -> None:
        origin = Origin.here()
        self.writes.assigned(parameter, is_gradient, origin)
        if not is_gradient:  # as in p.grad.data = ...
            self.gradients.before_write([parameter], origin)
        elif (tracked := self._inventory.get(parameter)) is not None:
            self.gradients.before_replacing(tracked, origin)

    def combined(self, result: Tensor, parts: list[Tensor], adds: bool) -> None:
        self.logged_sums.combined(result, parts, adds)

    def read(self, tensor: Tensor) -> None:
        self.logged_sums.read(tensor)

    def let_go_of_nodes(self) -> None:
        self.logged_sums.let_go_of_nodes()
