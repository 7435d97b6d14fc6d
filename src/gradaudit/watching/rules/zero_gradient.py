"""Weights whose gradient is exactly zero on every step, as when both factors of a LoRA are zero."""

from collections import Counter
from collections.abc import Iterable, Iterator

from gradaudit.live.fault import Fault
from gradaudit.report.finding import Severity
from gradaudit.watching.rules.rule import Context, Result, Rule, Steps
from gradaudit.watching.step_record import StepRecord

_FEWEST_STEPS = 20  # a gate or a warm-up may keep a gradient at zero for all of a shorter run


class ZeroGradient(Rule):
    """It speaks only at the end, since a term that is warmed up may wake on any step."""

    covers = "gradients that are always zero"
    reads = Steps.APPLIED

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._had_gradient: set[int] = set()
        self._zero_steps: Counter[int] = Counter()

    def after_step(self, record: StepRecord) -> Iterable[Result]:
        prints = record.gradients
        if prints is not None and not self._had_gradient.issuperset(prints.keys):
            for key in set(prints.keys) - self._had_gradient:
                if prints.of(key).any() or not len(prints.of(key)):  # another rank may hold it all
                    self._had_gradient.add(key)
                else:
                    self._zero_steps[key] += 1
        return ()

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        never = (p for p in record.parameters if p.key not in self._had_gradient)
        idle = [p for p in never if self._zero_steps[p.key] >= _FEWEST_STEPS and p.ever_reached]
        if idle := [p for p in idle if p.tensor.requires_grad and p.weight.shape == p.tensor.shape]:
            steps = max(self._zero_steps[parameter.key] for parameter in idle)
            yield Fault(
                "never-trained",
                Severity.WARNING,
                "the gradient of {weights} was exactly zero on every step",
                dict.fromkeys(idle),
                advice="look for a factor that starts at zero on both sides, or a dead activation",
                evidence=f"backward reached them on {steps:,} steps",
                step=record.step - record.earlier_steps,
            )
