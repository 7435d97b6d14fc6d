"""With a low memory budget the compiler recomputes dropout in the backward, from fresh random
numbers. The gradient belongs to another mask than the loss. This is torch's own fault."""

import sys

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv

torch._functorch.config.activation_memory_budget = 1.0 if FIXED else 0.0
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 4))
compiled = torch.compile(model, backend="aot_eager")  # cause
xs, ys = torch.randn(16, 16, 8), torch.randn(16, 16, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in zip(xs, ys, strict=True):
    F.mse_loss(compiled(x), y).backward()  # cause
    optimizer.step()
    optimizer.zero_grad()
