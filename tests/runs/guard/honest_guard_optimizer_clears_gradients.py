"""The optimizer's step clears the gradients when it is done. An honest term joins at step 12."""

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "stop"]

torch.manual_seed(0)


class SelfClearing(torch.optim.AdamW):
    def step(self, closure=None):
        super().step()
        self.zero_grad()


model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = SelfClearing(model.parameters())
for step in range(20):
    loss = F.mse_loss(model(torch.randn(32, 16)), torch.randn(32, 4))
    if step >= 12:
        loss = loss + 0.01 * model[0].weight.abs().sum()
    loss.backward()
    optimizer.step()
print(sum(p.double().sum().item() for p in model.parameters()))
