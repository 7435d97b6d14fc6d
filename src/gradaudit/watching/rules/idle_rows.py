"""Gradient in embedding rows that no token selected, and in experts that got no token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.auditing.examination import Examination
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.report.finding import Severity
from gradaudit.tape.graph import Kind, Value, is_compiled
from gradaudit.tape.operators import GATHERS, PRODUCTS, traits_of
from gradaudit.watching.inventory import Inventory, local
from gradaudit.watching.run_log import RunLog


class IdleRowCheck:
    covers = "idle rows"

    def __init__(self, inventory: Inventory, log: RunLog) -> None:
        self._inventory, self._log = inventory, log
        self._selections: dict[str, list[Tensor]] = {}
        self._tables: set[str] = set()  # embeddings, as against stacks of experts
        self._shared: set[str] = set()  # read whole elsewhere, as by a tied output head
        self._suspects: dict[str, tuple[int, Tensor, Tensor]] = {}
        self._explained: dict[str, Severity] = {}
        self.self_normalising: set[int] = set()

    @property
    def wants_audit(self) -> bool:
        return bool(self._suspects)

    def forget(self) -> None:
        self._selections = {}

    def saw_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """A module that owns a table or a stack of matrices, called with indices, selects rows."""
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_table and module.max_norm is not None:
            self.self_normalising.add(id(module.weight))
        # A subclass may shift or compute its own indices, as position embeddings do.
        if is_table and type(module).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
            return
        given = (*args, *kwargs.values())
        indices = [t for t in given if isinstance(t, Tensor) and t.dtype in (torch.long, torch.int)]
        if not indices:
            return
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and parameter.dim() == (2 if is_table else 3):
                name = self._inventory.name_of(parameter)
                if name is not None:
                    self._selections.setdefault(name, []).append(indices[0].flatten().clone())
                    self._tables.update([name] if is_table else [])

    def after_backward(
        self, added: Mapping[str, Tensor], audit: Examination | None, step: int
    ) -> None:
        for name, selections in self._selections.items():
            if name not in added or name in self._shared:
                continue
            gradient, chosen = local(added[name]), torch.cat(selections).to(added[name].device)
            idle = gradient.flatten(1).any(1)
            idle[chosen[(chosen >= 0) & (chosen < len(idle))]] = False
            self._log.covered("idle-rows", step)
            if idle.any():
                mask = (gradient != 0) & idle.view(-1, *[1] * (gradient.dim() - 1))
                self._suspects.setdefault(name, (step, mask, gradient.abs()))
        for name in list(self._suspects):
            if audit is not None and name in audit.analysis.tape.weights:
                self._explain(name, audit)
            if name in self._shared:
                del self._suspects[name]
            elif name in self._explained or step > self._suspects[name][0] + 1:
                self._report(name)

    def at_end(self) -> None:
        for name in list(self._suspects):
            self._report(name)

    def _explain(self, name: str, audit: Examination) -> None:
        if name in self._tables and _is_read_whole(audit.analysis.tape.weights[name]):
            self._shared.add(name)
            self._log.note(f"idle-rows does not apply to {name}: another layer reads its rows")
        elif any(f.severity is Severity.ERROR and name in f.parameters for f in audit.findings):
            self._explained[name] = Severity.ERROR
        else:
            self._explained[name] = Severity.WARNING

    def _report(self, name: str) -> None:
        step, mask, magnitude = self._suspects.pop(name)
        severity = self._explained.setdefault(name, Severity.WARNING)
        affected = AffectedWeights()
        affected.add(name, mask, magnitude, float((magnitude * mask).max()))
        what = (
            "rows of tokens that are not in the batch"
            if name in self._tables
            else "experts that got no token"
        )
        finding = affected.finding("idle-rows", severity, f"{{weights}} get gradient in {what}")
        finding.evidence = f"their largest gradient is {affected.error:.1e}; the data gives them 0"
        self._log.observe(finding, step, what)


def may_select_rows(module: nn.Module) -> bool:
    own = module.parameters(recurse=False)
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or any(p.dim() == 3 for p in own)


def _is_read_whole(weight: Value) -> bool:
    """Whether something besides the module's own lookup applies the table to the data."""
    pending, lookups = [weight], 0
    while pending:
        for op in pending.pop().consumers:
            traits = traits_of(op.func)
            if traits.name in PRODUCTS or (is_compiled(op)):
                return True
            lookups += traits.name in GATHERS and not op.origin.outside("torch.nn.modules.sparse")
            if op.kind in (Kind.VIEW, Kind.ENTER) or traits.name in ("_to_copy", "div"):
                pending += op.outputs
    return lookups > 0
