"""One of torch's own optimizers moves weights other than its rule says.

The step is repeated on samples, on the CPU and by the implementation that the run does not use.
So a fault of one device, layout or kernel shows.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, optim

from gradaudit.live.fault import Fault
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import finite
from gradaudit.report.finding import Severity, percent
from gradaudit.torch_api.optimizers import run_stock_step
from gradaudit.watching.rules.rule import Covered, Note, Result, Rule, Steps
from gradaudit.watching.step_record import StepRecord, UpdateSample

# Only where each element's update depends on that element alone can a sample stand for all.
_ELEMENTWISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)


class WrongUpdate(Rule):
    covers = "the optimizer's own rule"
    reads = Steps.APPLIED

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        shares = {}
        for parameter, taken in record.samples.items():
            if not taken.stock_class or taken.state is None or taken.settings.get("differentiable"):
                continue
            if taken.stock_class not in _ELEMENTWISE:
                yield Note(f"the update rule of {taken.stock_class.__name__} was trusted")
                continue
            yield Covered("wrong-update")
            wrong = _departures(taken, _expected(taken, parameter.tensor.is_cpu))
            if wrong.any():
                shares[parameter] = float(wrong.float().mean())
        if shares:
            yield Fault(
                "wrong-update",
                Severity.ERROR,
                "the step moves {weights} other than the optimizer's own rule does",
                dict.fromkeys(shares),
                record.origin,
                "this step gives another result on plain copies",
                evidence=f"up to {percent(max(shares.values()))} of a tensor's weights differ",
            )


def _expected(taken: UpdateSample, on_cpu: bool) -> Tensor:
    settings = taken.settings
    used_foreach = not on_cpu if settings.get("foreach") is None else settings["foreach"]
    # A fused kernel reads 16 bits and computes in 32.
    precision = Precision.SINGLE if settings.get("fused") else Precision.RECORDED
    weight = precision.cast(taken.weight).clone()
    weight.grad = precision.cast(taken.gradient).to(weight.dtype, copy=True)
    state = {
        key: precision.cast(item).clone() if isinstance(item, Tensor) else item
        for key, item in (taken.state or {}).items()
    }
    other = {"foreach": not (used_foreach or settings.get("fused")), "fused": False}
    group = settings | other | {"capturable": False, "params": [weight]}
    assert taken.stock_class is not None
    run_stock_step(taken.stock_class, group, {weight: state})
    return weight


def _departures(taken: UpdateSample, expected: Tensor) -> Tensor:
    assert taken.new_weight is not None
    old, new, due = (Precision.DOUBLE.cast(t) for t in (taken.weight, taken.new_weight, expected))
    rounding = eps(taken.weight.dtype)
    # Moments cancel, so an element's error goes by the largest update and not by its own.
    largest = max(float(finite(due - old).abs().max()), rounding * float(taken.settings["lr"]))
    share = max(thresholds.ROUNDINGS_OF_A_KERNEL * rounding, thresholds.SAME_GRADIENT_WITHIN)
    allowed = thresholds.ROUNDINGS_OF_A_SUM * rounding * due.abs() + share * largest
    return (new - due).abs() > allowed + torch.finfo(taken.weight.dtype).tiny
