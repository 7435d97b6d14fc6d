"""Trainable parameters that no update reaches."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics.affected_weights import whole_tensors
from gradaudit.report.finding import Finding, Severity
from gradaudit.watching.inventory import Inventory, parameters_of
from gradaudit.watching.run_log import RunLog


class UntrainedCheck:
    def __init__(self, inventory: Inventory, log: RunLog) -> None:
        self._inventory, self._log = inventory, log
        self._with_gradient: set[str] = set()
        self._searched = False
        self._first_step: int | None = None

    def before_update(self, optimizer: Optimizer, step: int) -> None:
        inventory = self._inventory
        self._log.covered("never-trained", step)
        self._first_step = step if self._first_step is None else self._first_step
        self._with_gradient.update(n for n, p in inventory.parameters.items() if p.grad is not None)
        orphans = self._orphans()
        if orphans and not self._searched:  # they may belong to an optimizer that steps later
            self._searched = True
            inventory.search_optimizers()
            orphans = self._orphans()
        idle = [
            p for p in parameters_of(optimizer) if p.grad is None and not inventory.in_a_model(p)
        ]
        stale = {n: p for n, p in orphans.items() if any(p.shape == copy.shape for copy in idle)}
        if stale:
            summary = "the optimizer holds stale copies of {weights}, so the model's own never move"
            self._report(stale, Severity.ERROR, summary, step, "stale")
            self._with_gradient.update(inventory.named(optimizer))
        missing = {name: p for name, p in orphans.items() if name not in stale}
        if missing:
            self._report(
                missing,
                Severity.WARNING,
                "{weights} get gradient, but are in no optimizer",
                step,
                "missing",
            )

    def at_end(self) -> None:
        """Only now is it known that no step reached them."""
        unused = {
            n: p
            for n, p in self._inventory.parameters.items()
            if n not in self._with_gradient and p.grad is None
        }
        if unused and self._first_step is not None:
            summary = "{weights} are trainable, but got no gradient on any checked step"
            self._report(unused, Severity.WARNING, summary, self._first_step, "unused")

    def _orphans(self) -> dict[str, Tensor]:
        owned = {
            id(p)
            for optimizer in self._inventory.known_optimizers
            for p in parameters_of(optimizer)
        }
        return {
            n: p
            for n, p in self._inventory.parameters.items()
            if id(p) not in owned and p.grad is not None
        }

    def _report(
        self,
        parameters: Mapping[str, Tensor],
        severity: Severity,
        summary: str,
        step: int,
        kind: str,
    ) -> None:
        finding: Finding = whole_tensors(parameters).finding("never-trained", severity, summary)
        self._log.observe(finding, step, kind)
