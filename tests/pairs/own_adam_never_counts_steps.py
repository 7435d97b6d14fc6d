"""A hand-written Adam never advances its counter, so its bias correction stays that of the first
step and its steps settle at a multiple of the intended size. Only a reference shows it."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class Adam(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(
                        step=0, first=torch.zeros_like(weight), second=torch.zeros_like(weight)
                    )
                count = state["step"] + 1  # cause
                if FIXED:
                    state["step"] = count
                first = state["first"].lerp_(weight.grad, 0.1) / (1 - 0.9**count)
                second = state["second"].lerp_(weight.grad.square(), 0.05) / (1 - 0.95**count)
                weight -= group["lr"] * first / (second.sqrt() + 1e-8)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
xs = torch.randn(40, 16, 8)
optimizer = Adam(model.parameters(), {"lr": 1e-3})
for x in xs:
    F.mse_loss(model(x), x[:, :4]).backward()
    optimizer.step()
    optimizer.zero_grad()
