"""Batches are sorted longest first, so the first ones are truncated to 64 tokens. The backward
skips the tokens past the last whole block of 16, which is wrong on 90% of all steps.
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
        gate = x.sigmoid()
        out = grad * gate * (1 + x * (1 - gate))
        if not FIXED:
            out[:, x.shape[1] // 16 * 16 :] = 0  # cause
        return out


first, last = nn.Linear(16, 32), nn.Linear(32, 4)
optimizer = torch.optim.AdamW([*first.parameters(), *last.parameters()])
for length in torch.randint(5, 68, (300,)).clamp(max=64).sort(descending=True).values.tolist():
    x, y = torch.randn(4, length, 16), torch.randn(4, length, 4)
    optimizer.zero_grad()
    F.mse_loss(last(Swish.apply(first(x))), y).backward()  # cause
    optimizer.step()
