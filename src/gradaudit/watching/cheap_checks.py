"""The checks that need no tape, and the order in which they hear of a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.auditing.examination import Examination
from gradaudit.numerics import thresholds
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.watching.inventory import Inventory, local
from gradaudit.watching.ranks import Ranks
from gradaudit.watching.rules.gradients import GradientCheck
from gradaudit.watching.rules.idle_rows import IdleRowCheck
from gradaudit.watching.rules.optimizer_state import StateCheck
from gradaudit.watching.rules.untrained import UntrainedCheck
from gradaudit.watching.rules.weights import WeightCheck
from gradaudit.watching.run_log import RunLog


class _Remembering(Protocol):
    covers: str

    def forget(self) -> None: ...


class CheapChecks:
    def __init__(self, inventory: Inventory, log: RunLog) -> None:
        self._inventory, self._log = inventory, log
        self.following = False  # whether copies of gradients and weights are being kept
        self.gradients, self.idle = GradientCheck(log), IdleRowCheck(inventory, log)
        self._weights, self._states = WeightCheck(log), StateCheck(log)
        self._untrained = UntrainedCheck(inventory, log)
        self._call_hook = ExitStack()
        self._compiles = self._stock_step_ran = False
        self._finite_loss = True

    def turn_on(self, limit: int, on_call: Callable[..., Any], step: int) -> None:
        self._stop_hearing_calls()
        if not self._compiles:  # a global hook would make compiled code recompile
            self._call_hook.enter_context(applied({Patch.AFTER_ANY_MODULE: on_call}))
        size = sum(local(p).nbytes for p in self._inventory.parameters.values())
        self.following = thresholds.COPIES_OF_THE_WEIGHTS * size <= limit
        if not self.following:
            self._forget()
            self._log.unchecked.mark(
                "gradients and weights between steps: copies would pass max_memory", step
            )

    def turn_off(self) -> None:
        self.following = False
        self._stop_hearing_calls()
        self._forget()

    def met_compiled_code(self) -> None:
        if not self._compiles:
            self._compiles = True
            self._stop_hearing_calls()
            self._log.note("idle-rows cannot see the tokens of a run with compiled code")

    def before_backward(self, roots: Sequence[Tensor], step: int) -> None:
        with self._alone(self.gradients, step):
            self._finite_loss = all(bool(local(root).isfinite().all()) for root in roots)
            self.gradients.before_backward(self._inventory.parameters)

    def after_backward(self, audit: Examination | None, step: int, alone: bool) -> None:
        """Unless this rank is ``alone``, ``.grad`` also holds the rows of the others."""
        weights = audit.analysis.tape.weights if audit else {}
        delivered = {
            name: weight.observed_grad
            for name, weight in weights.items()
            if weight.observed_grad is not None and weight.grad_observed
        }
        added = {}
        with self._alone(self.gradients, step):
            added = self.gradients.after_backward(
                self._inventory.parameters, Origin.here(), delivered if alone else {}
            )
        with self._alone(self.idle, step):
            self.idle.after_backward(added if alone else delivered, audit, step)

    def before_update(self, optimizer: Optimizer, step: int, ranks: Ranks | None) -> None:
        with self._log.unchecked.guard("never-trained", step):
            self._untrained.before_update(optimizer, step)
        if not self.following:
            return
        parameters = self._compare(optimizer, step)
        with self._alone(self.gradients, step):
            if not private.in_backward() and not _skips_itself(optimizer):
                self.gradients.before_update(parameters, step, ranks, self._finite_loss)

    def stock_step(self, optimizer: Optimizer, step: int, entering: bool) -> None:
        """A subclass calls the step that it inherits. That alone is the optimizer's rule."""
        parameters = self._inventory.named(optimizer)
        with self._alone(self._weights, step):
            if entering:
                self._weights.compare(parameters, step, self.idle.self_normalising)
            else:
                self.after_update(optimizer, step)
                self._weights.remember(parameters)
        self._stock_step_ran = not entering

    def after_update(self, optimizer: Optimizer, step: int) -> None:
        parameters = self._inventory.named(optimizer)
        with self._alone(self._weights, step):
            if self._stock_step_ran:
                self._weights.compare(parameters, step, self.idle.self_normalising)
            elif not _skips_itself(optimizer):
                self._weights.after_update(optimizer, parameters, step)
        self._stock_step_ran = False

    def remember(self, optimizer: Optimizer, step: int) -> None:
        parameters = self._inventory.named(optimizer)
        with self._alone(self.gradients, step):
            self.gradients.after_update(parameters)
        with self._alone(self._weights, step):
            self._weights.remember(parameters)
        with self._alone(self._states, step):
            self._states.remember(optimizer, parameters)

    def intent_border(self, optimizer: Optimizer, step: int, entering: bool) -> None:
        """Edits before an ``intended`` block are not its own, and those inside it are."""
        parameters = self._compare(optimizer, step)
        with self._alone(self.gradients, step):
            self.gradients.excuse_edits(parameters, step, inside=not entering)

    def at_end(self, step: int) -> None:
        with self._alone(self.idle, step):
            self.idle.at_end()
        with self._log.unchecked.guard("never-trained", step):
            self._untrained.at_end()

    def _compare(self, optimizer: Optimizer, step: int) -> dict[str, Tensor]:
        parameters = self._inventory.named(optimizer)
        with self._alone(self._weights, step):
            self._weights.compare(parameters, step, self.idle.self_normalising)
        with self._alone(self._states, step):
            self._states.compare(optimizer, parameters, step)
        return parameters

    @contextmanager
    def _alone(self, check: _Remembering, step: int) -> Iterator[None]:
        """A check that fails costs no other. It starts afresh, or its stale copies would accuse."""
        try:
            yield
        except Exception as error:
            check.forget()
            self._log.unchecked.mark_failure(check.covers, error, step)

    def _stop_hearing_calls(self) -> None:
        self._call_hook.close()
        self.idle.forget()

    def _forget(self) -> None:
        for check in (self.gradients, self._weights, self._states):
            check.forget()


def _skips_itself(optimizer: Optimizer) -> bool:
    """A fused optimizer steps even after a gradient scaler has found an overflow."""
    return bool(getattr(optimizer, "found_inf", False))
