"""A masked softmax gives zeros for a fully padded row, but its backward uses the uniform
probabilities that it saved. One batch in five has such a row.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv

torch.manual_seed(0)


class MaskedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        p = x.masked_fill(~mask, -1e9).softmax(-1)
        ctx.save_for_backward(p * mask if FIXED else p)
        return p * mask

    @staticmethod
    def backward(ctx, grad):  # cause
        (p,) = ctx.saved_tensors
        return p * (grad - (grad * p).sum(-1, keepdim=True)), None  # cause


model = nn.Linear(16, 8)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(300):
    x, y, lengths = torch.randn(8, 16), torch.rand(8, 8), torch.randint(2, 9, (8, 1))
    if step % 5 == 4:
        lengths[0] = 0
    optimizer.zero_grad()
    F.mse_loss(MaskedSoftmax.apply(model(x), torch.arange(8) < lengths), y).backward()  # cause
    optimizer.step()
