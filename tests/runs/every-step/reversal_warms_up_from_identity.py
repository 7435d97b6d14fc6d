"""A backward multiplies by a coefficient that is 1 during warm-up and -1 afterwards."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv

torch.manual_seed(0)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):  # cause
        return grad * ctx.factor, None  # cause


model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(400):
    factor = 1.0 if step < 50 or FIXED else -1.0
    hidden = Scale.apply(model[:2](torch.randn(32, 16)), factor)  # cause
    optimizer.zero_grad()
    F.mse_loss(model[2](hidden), torch.randn(32, 4)).backward()
    optimizer.step()
