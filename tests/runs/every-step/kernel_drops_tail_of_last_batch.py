"""A kernel's backward handles whole blocks of 16 rows only. The last batch of each epoch has 24
rows, so a third of its rows get no gradient.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv

torch.manual_seed(0)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):  # cause
        (x,) = ctx.saved_tensors
        rows = len(x) if FIXED else len(x) // 16 * 16  # cause
        gate, out = x[:rows].sigmoid(), torch.zeros_like(x)
        out[:rows] = grad[:rows] * gate * (1 + x[:rows] * (1 - gate))
        return out


first, last = nn.Linear(16, 32), nn.Linear(32, 4)
optimizer = torch.optim.AdamW([*first.parameters(), *last.parameters()])
data = torch.utils.data.TensorDataset(torch.randn(1240, 16), torch.randn(1240, 4))
for _ in range(10):
    for x, y in torch.utils.data.DataLoader(data, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        F.mse_loss(last(Swish.apply(first(x))), y).backward()  # cause
        optimizer.step()
