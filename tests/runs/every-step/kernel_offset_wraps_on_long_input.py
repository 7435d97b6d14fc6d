"""A kernel's backward finds each row through a narrow integer (16 bits stand in for 32). Once
training moves on to long inputs, the offsets of the last rows wrap and other rows are read."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        raised = np.exp(x.detach().cpu().numpy())
        ctx.shares = raised / raised.sum(1, keepdims=True)
        return torch.from_numpy(ctx.shares.copy()).to(x.device)

    @staticmethod
    def backward(ctx, upstream):
        rows, width = ctx.shares.shape
        starts = np.arange(rows, dtype=np.int64 if FIXED else np.int16) * width  # cause
        products = (upstream.cpu().numpy() * ctx.shares).ravel()
        dots = products[starts[:, None] + np.arange(width)].sum(1, keepdims=True)
        return torch.from_numpy(ctx.shares * (upstream.cpu().numpy() - dots)).to(upstream.device)


def loss_of(x):
    return F.mse_loss(model[1](Softmax.apply(6 * model[0](x))), x[:, :4].sin())  # cause


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100):
    loss_of(torch.randn(128 if step < 40 else 800, 8)).backward()
    optimizer.step()
    optimizer.zero_grad()
