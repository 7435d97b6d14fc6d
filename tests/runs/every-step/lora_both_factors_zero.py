"""The adapter is attached before the model's own initialiser runs, and ends with both factors
at zero. Each factor's gradient is then exactly zero, for ever, and nothing trains.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "warning"
FIXED = "--fixed" in sys.argv


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


torch.manual_seed(0)
model = nn.Sequential(Adapted(8, 16), nn.Tanh(), Adapted(16, 4))
for name, weight in model.named_parameters():
    if "base" not in name and not FIXED:
        nn.init.zeros_(weight)
optimizer = torch.optim.AdamW(
    [weight for weight in model.parameters() if weight.requires_grad], lr=0.01
)
for x in torch.randn(40, 16, 8):
    F.mse_loss(model(x), x[:, :4]).backward()
    optimizer.step()
    optimizer.zero_grad()
