"""Random loops with a fault on random steps, and honest ones that change as they go."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.fixtures.devices import run_device
from tests.fixtures.properties import examples
from tests.fixtures.twins import ACTIONS, assert_unchanged_and_consistent, trained

pytestmark = pytest.mark.usefixtures("repeatable")
STEPS = 24
OPTIMIZERS = {
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9, foreach=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "fused": lambda parameters: torch.optim.Adam(parameters, lr=0.01, fused=True),
}


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, factor):
        ctx.factor = factor
        return inputs.clone()

    @staticmethod
    def backward(ctx, upstream):
        is_ragged = len(upstream) % 8 == 1
        return upstream * ctx.factor * (0.5 if is_ragged else 1), None


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 16)
        self.head, self.rare_head, self.late_head = (nn.Linear(16, 4) for _ in range(3))

    def forward(self, inputs, fault):
        hidden = F.dropout(self.first(inputs).tanh(), 0.1)
        hidden = hidden.detach() if fault == "detached in the model" else hidden
        if fault == "hook":
            hidden.register_hook(lambda gradient: -gradient)
        if fault == "erased in the model":
            hidden = hidden + ((2.0**30 + self.first.bias) - 2.0**30)
        hidden = Scale.apply(self.second(hidden), -1.0 if fault == "reversed" else 1.0)
        return hidden.tanh()


@dataclass(frozen=True)
class Recipe:
    optimizer: str  # or "by hand"
    micro_batches: int
    clipping: str | None
    scaler: bool
    set_to_none: bool
    logs: bool
    term_joins: int | None
    layer_thaws: int | None
    rare_head: frozenset[int]
    late_optimizer: int | None
    fault: str | None = None
    faulty_steps: frozenset[int] = frozenset()
    moved_at: list[int] | None = None

    def __call__(self, model):
        by_hand = self.optimizer == "by hand"
        early = [*model.first.parameters(), *model.second.parameters(), *model.head.parameters()]
        early += model.rare_head.requires_grad_(bool(self.rare_head)).parameters()
        model.late_head.requires_grad_(self.late_optimizer is not None)
        model.first.requires_grad_(self.layer_thaws is None)
        optimizers = [] if by_hand else [OPTIMIZERS[self.optimizer](early)]
        scaler = torch.amp.GradScaler(run_device(), 2.0**10, enabled=self.scaler and not by_hand)
        for step in range(STEPS):
            fault = self.fault if step in self.faulty_steps else None
            if step == self.layer_thaws:
                model.first.requires_grad_()
            if step == self.late_optimizer and not by_hand:
                optimizers.append(torch.optim.Adam(model.late_head.parameters()))
            if fault == "weights edited":
                model.second.weight.data[0] += 0.01
            before = model.head.weight.detach().clone()
            if fault != "no zero_grad":
                model.zero_grad(self.set_to_none)
            for _ in range(self.micro_batches):
                scaler.scale(self.loss(model, step, fault)).backward()
            if fault == "gradient edited":
                model.second.weight.grad[0].neg_()
            self.update(model, optimizers, scaler, fault)
            if self.moved_at is not None and not torch.equal(before, model.head.weight):
                self.moved_at.append(step)

    def loss(self, model, step, fault):
        rows = 9 if fault == "kernel wrong on a size" else 8
        hidden, labels = model(torch.randn(rows, 8), fault), torch.randint(4, (rows,))
        loss = F.cross_entropy(
            model.head(hidden.detach() if fault == "detached" else hidden), labels
        )
        if self.logs:
            loss.item()
        if self.term_joins is not None and step >= self.term_joins:
            loss = loss + 0.01 * (step - self.term_joins) * hidden.square().mean()
        if step in self.rare_head:
            loss = loss + F.cross_entropy(model.rare_head(hidden), labels)
        if self.late_optimizer is not None and step >= self.late_optimizer:
            loss = loss + F.cross_entropy(model.late_head(hidden), labels)
        terms = {
            "term through data": lambda: model.second.weight.data.square().sum(),
            "term through a number": lambda: model.second.weight.norm().item(),
            "erased": lambda: ((2.0**30 + model.second.weight) - 2.0**30).sum(),
            "nan": lambda: (hidden - 2).log().sum(),
        }
        return (loss + terms[fault]() if fault in terms else loss) / self.micro_batches

    def update(self, model, optimizers, scaler, fault):
        for optimizer in optimizers if self.clipping else ():
            scaler.unscale_(optimizer)
        if self.clipping == "norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        elif self.clipping == "value":
            nn.utils.clip_grad_value_(model.parameters(), 0.005)
        for optimizer in optimizers:
            scaler.step(optimizer)
            if fault == "stepped twice":
                optimizer.step()
        if optimizers:
            scaler.update()
        with torch.no_grad():
            for parameter in model.parameters() if not optimizers else ():
                if parameter.grad is not None:
                    parameter -= 0.05 * parameter.grad


A_STEP = st.integers(3, STEPS - 3)
RECIPES = st.builds(
    Recipe,
    optimizer=st.sampled_from([*OPTIMIZERS, "by hand"]),
    micro_batches=st.integers(1, 2),
    clipping=st.sampled_from([None, "norm", "value"]),
    scaler=st.booleans(),
    set_to_none=st.booleans(),
    logs=st.booleans(),
    term_joins=st.none() | A_STEP,
    layer_thaws=st.none() | A_STEP,
    rare_head=st.frozensets(A_STEP, max_size=2),
    late_optimizer=st.none() | A_STEP,
    fault=st.none(),
    faulty_steps=st.just(frozenset()),
    moved_at=st.none(),
)
SOME_STEPS = st.frozensets(A_STEP, min_size=1, max_size=3)
# Each with what a loop needs to have it at all.
FAULTS = {
    "detached": {},
    "detached in the model": {"layer_thaws": None},
    "term through data": {},
    "term through a number": {},
    "erased": {},
    "erased in the model": {"layer_thaws": None},
    "hook": {"layer_thaws": None},
    "reversed": {},
    "kernel wrong on a size": {},
    "nan": {"scaler": False},
    "no zero_grad": {"optimizer": "adamw"},
    "gradient edited": {"optimizer": "fused"},
    "weights edited": {"optimizer": "momentum"},
    "stepped twice": {"optimizer": "adamw"},
}


def check_fault(recipe, fault, steps):
    recipe = replace(recipe, fault=fault, faulty_steps=steps, **FAULTS[fault])
    report = trained(recipe, "watch", Network)[1]
    assert report.verdict != "consistent", str(report)
    report = trained(replace(recipe, moved_at=(moved := [])), "skip", Network)[1]
    assert report.verdict == "mismatch", str(report)
    if fault == "stepped twice":  # the first of the two is honest
        late = recipe.late_optimizer
        by_the_late_one = [step for step in steps if late is not None and step >= late]
        assert len(report.refused) == len(steps) + len(by_the_late_one), str(report)
    else:
        assert moved == sorted(set(range(STEPS)) - steps), str(report)


@examples(12)
@given(RECIPES, st.sampled_from(ACTIONS))
def test_a_guard_changes_nothing_in_an_honest_loop(recipe, action):
    assert_unchanged_and_consistent(recipe, action, Network)


@pytest.mark.parametrize("fault", FAULTS)
@examples(2)
@given(RECIPES, SOME_STEPS)
def test_a_fault_on_some_steps_is_never_consistent_and_never_applied(fault, recipe, steps):
    check_fault(recipe, fault, steps)


@pytest.mark.slow
@examples(200)
@given(RECIPES, st.sampled_from([*ACTIONS, "watch", *FAULTS]), SOME_STEPS)
def test_many_more(recipe, choice, steps):
    if choice in FAULTS:
        check_fault(recipe, choice, steps)
    elif choice == "watch":  # it cannot look inside a layer that is called once and never again
        assert_unchanged_and_consistent(replace(recipe, rare_head=frozenset()), choice, Network)
    else:
        assert_unchanged_and_consistent(recipe, choice, Network)
