"""Random training loops: honest ones are consistent and unchanged, and a planted fault is found."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.fixtures.devices import run_device
from tests.fixtures.loops import assert_honest, reports_of
from tests.fixtures.properties import examples

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.02),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9, foreach=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "fused": lambda parameters: torch.optim.Adam(parameters, lr=0.01, fused=True),
}
STEPS = 4


@dataclass(frozen=True)
class Recipe:
    stages: tuple[str, ...]  # each has new optimizers, of this kind
    optimizers: int
    take_turns: bool  # else they share each backward
    micro_batches: int
    clipping: str | None
    scaler: bool
    set_to_none: bool
    clears_first: bool
    logs: bool
    fault: str | None = None  # in the last stage

    def __call__(self, model):
        for number, kind in enumerate(self.stages, 1):
            parts = [model] if self.optimizers == 1 else [model[0], model[2]]
            optimizers = [OPTIMIZERS[kind](part.parameters()) for part in parts]
            stage = self if number == len(self.stages) else replace(self, fault=None)
            scaler = torch.amp.GradScaler(run_device(), init_scale=2.0**12, enabled=self.scaler)
            turns = [[optimizer] for optimizer in optimizers] if self.take_turns else [optimizers]
            self.clear(model)
            for _ in range(STEPS):
                for turn in turns:
                    stage.step(model, turn, scaler)

    def clear(self, model):
        if self.fault != "no zero_grad" or model[0].weight.grad is None:
            model.zero_grad(self.set_to_none)

    def clip(self, optimizers):
        """Not the other optimizer's parameters, whose gradient may still be scaled."""
        parameters = [p for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
        if self.clipping == "norm":
            nn.utils.clip_grad_norm_(parameters, 0.05)
        elif self.clipping == "value":
            nn.utils.clip_grad_value_(parameters, 0.005)

    def loss(self, model, micro_batch):
        rows = 8 - 3 * (self.fault == "uneven" and micro_batch == 1)
        loss = F.cross_entropy(model(torch.randn(rows, 8)), torch.randint(4, (rows,)))
        penalty = 0.1 * model[0].weight.square().sum()
        total = loss + (penalty.detach() if self.fault == "detached" else penalty)
        if self.logs:
            total.item()
        if self.fault == "nan" and micro_batch == 0:
            total = total * torch.nan
        return (loss if self.fault == "logged only" else total) / self.micro_batches

    def step(self, model, optimizers, scaler):
        if self.clears_first:
            self.clear(model)
        for micro_batch in range(self.micro_batches):
            if self.fault == "discarded":
                self.clear(model)
            scaler.scale(self.loss(model, micro_batch)).backward()
            if self.fault == "clipped each time":
                self.clip(optimizers)
        if self.fault == "gradient edited":
            model[0].weight.grad[0].neg_()
        if self.clipping and self.fault not in ("clipped scaled", "scale kept"):
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if self.fault not in ("clipped late", "scale kept"):
            self.clip(optimizers)
        for optimizer in optimizers:
            optimizer.step() if self.fault == "scale kept" else scaler.step(optimizer)
            if self.fault == "stepped twice":
                optimizer.step()
        if self.fault != "scale kept":
            scaler.update()
        if self.fault == "clipped late":
            self.clip(optimizers)
        if self.fault == "weights edited":
            model[2].weight.data[0] += 0.01
        if not self.clears_first:
            self.clear(model)


RECIPES = st.builds(
    Recipe,
    stages=st.lists(st.sampled_from(list(OPTIMIZERS)), min_size=1, max_size=2).map(tuple),
    optimizers=st.integers(1, 2),
    take_turns=st.booleans(),
    micro_batches=st.integers(1, 3),
    clipping=st.sampled_from([None, "norm", "value"]),
    scaler=st.booleans(),
    set_to_none=st.booleans(),
    clears_first=st.booleans(),
    logs=st.booleans(),
    fault=st.none(),
)
# Each with its rule, and what a loop needs to have it at all.
FAULTS = {
    "detached": ("detached", {}),
    "no zero_grad": ("gradient-changed", {}),
    "gradient edited": ("gradient-changed", {}),
    "weights edited": ("weights-changed", {}),
    "stepped twice": ("repeated-update", {}),
    "nan": ("non-finite", {"scaler": False}),
    "discarded": ("discarded-batch", {"micro_batches": 3}),
    "uneven": ("uneven-mean", {"micro_batches": 3}),
    "logged only": ("untrained-term", {"logs": True}),
    "scale kept": ("scale-not-removed", {"scaler": True, "stages": ("adamw",)}),
    "clipped scaled": ("misplaced-clip", {"scaler": True, "clipping": "norm"}),
    "clipped each time": ("misplaced-clip", {"micro_batches": 2, "clipping": "norm"}),
    "clipped late": ("misplaced-clip", {"clipping": "norm", "take_turns": False}),
}


def check_fault(recipe, fault):
    rule, needs = FAULTS[fault]
    for report in reports_of(replace(recipe, fault=fault, **needs)):
        assert {finding.rule for finding in report.findings} == {rule}, str(report)


@examples(12)
@given(RECIPES)
def test_an_honest_loop(recipe):
    assert_honest(recipe)


@pytest.mark.parametrize("fault", FAULTS)
@examples(2)
@given(RECIPES)
def test_a_planted_fault(fault, recipe):
    check_fault(recipe, fault)


@pytest.mark.slow
@examples(300)
@given(RECIPES, st.none() | st.sampled_from(list(FAULTS)))
def test_many_more(recipe, fault):
    assert_honest(recipe) if fault is None else check_fault(recipe, fault)
