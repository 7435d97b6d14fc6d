"""Follows the weights themselves: they should move at steps, and only there."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.reductions import norm, sample
from gradaudit.numerics.tensors import same_bits
from gradaudit.report.finding import Severity
from gradaudit.watching.inventory import local
from gradaudit.watching.run_log import RunLog


class WeightCheck:
    covers = "weights between steps"

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._copies: dict[str, Tensor] = {}
        self._stalls: Counter[str] = Counter()
        self._rates: dict[str, float] = {}

    def forget(self) -> None:
        self._copies = {}

    def remember(self, parameters: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            self._copies[name] = local(parameter).clone()

    def compare(self, parameters: Mapping[str, Tensor], step: int, exempt: set[int]) -> None:
        """Report what moved since it was remembered, and remember it as it is now."""
        affected = AffectedWeights()
        for name, parameter in parameters.items():
            old, new = self._copies.get(name), local(parameter)
            if old is not None:
                self._log.covered("weights-changed", step)
                if same_bits(old, new):
                    continue
                alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
                if alike and id(parameter) not in exempt and (old != new).any():
                    affected.add(name, old != new, new - old, norm(new - old))
            self._copies[name] = new.clone()
        if affected.regions:
            summary = "something other than the optimizer moved {weights}"
            finding = affected.finding("weights-changed", Severity.ERROR, summary)
            finding.evidence = f"they moved by {affected.error:.1e} since the last update"
            self._log.observe(finding, step)

    def after_update(
        self, optimizer: Optimizer, parameters: Mapping[str, Tensor], step: int
    ) -> None:
        rates = {
            id(p): float(g.get("lr") or 0) for g in optimizer.param_groups for p in g["params"]
        }
        self._log.covered("lost-update", step)
        for name, parameter in parameters.items():
            rate, earlier = rates[id(parameter)], self._rates.get(name, 0.0)
            self._rates[name] = rate
            warming_up = rate > earlier > 0 and not is_low_precision(eps(parameter.dtype))
            if self._stalls[name] < 0:
                self._stalls[name] += 1  # it moved lately, so it is left alone for a while
            elif rate and not warming_up and name in self._copies and parameter.grad is not None:
                stalled = _stalled(self._copies[name], parameter)
                self._stalls[name] = (
                    self._stalls[name] + 1 if stalled else -thresholds.STEPS_LEFT_ALONE
                )
        lost = {
            n: p
            for n, p in parameters.items()
            if self._stalls[n] >= thresholds.STEPS_WITHOUT_MOVING
        }
        if lost:
            self._report_lost(lost, parameters, step)

    def _report_lost(
        self, lost: Mapping[str, Tensor], parameters: Mapping[str, Tensor], step: int
    ) -> None:
        sizes = {n: norm(local(p.grad)) for n, p in parameters.items() if p.grad is not None}
        affected = AffectedWeights()
        for name, parameter in lost.items():
            # A gradient that is itself rounding noise, as of a bias before a norm, is no loss.
            if sizes.get(name, 0.0) > thresholds.NEGLIGIBLE_GRADIENT * max(
                sizes.values(), default=0.0
            ):
                affected.add(name, local(parameter) == self._copies[name])
        if affected.regions:
            dtype = str(lost[next(iter(affected.regions))].dtype).removeprefix("torch.")
            summary = f"{{weights}} get gradient, but every update rounds away in {dtype}"
            finding = affected.finding("lost-update", Severity.WARNING, summary)
            self._log.observe(finding, step)


def _stalled(old: Tensor, parameter: Tensor) -> bool:
    assert parameter.grad is not None
    old, new, gradient = (sample(t) for t in (old, local(parameter), local(parameter.grad)))
    pushed = int(gradient.count_nonzero())
    return pushed > 0 and int((old != new).sum()) < thresholds.LEAST_SHARE_MOVING * pushed
