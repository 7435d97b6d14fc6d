"""A streaming convolution hands its last tokens to the next chunk. Its backward puts their gradient
in the wrong slots when a chunk is shorter than that tail, which happens on every tenth batch."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv


class Stream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tail, x, taps):
        joined = torch.cat([tail, x])
        ctx.save_for_backward(joined, taps)
        return sum(taps[k] * joined[k : k + len(x)] for k in range(4)), joined[-3:].clone()

    @staticmethod
    def backward(ctx, upstream, tail_upstream):
        (joined, taps), length = ctx.saved_tensors, len(upstream)
        total = torch.zeros_like(joined)
        for k in range(4):
            total[k : k + length] += taps[k] * upstream
        kept = 3 if FIXED else min(3, length)
        total[-kept:] += tail_upstream[:kept]  # cause
        return (
            total[:3],
            total[3:],
            torch.stack([(upstream * joined[k : k + length]).sum(0) for k in range(4)]),
        )


def loss_of(x, y, cut):
    first, tail = Stream.apply(torch.zeros(3, 4), model(x[:cut]), taps)  # cause
    second, _ = Stream.apply(tail, model(x[cut:]), taps)
    return F.mse_loss(torch.cat([first, second]), y)


torch.manual_seed(0)
model, taps = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 4))
xs, ys = torch.randn(100, 12, 8), torch.randn(100, 12, 4)
optimizer = torch.optim.SGD([*model.parameters(), taps], lr=0.05)
for step, (x, y) in enumerate(zip(xs, ys, strict=True)):
    loss_of(x, y, 2 if step % 10 == 9 else 4 + step % 4).backward()
    optimizer.step()
    optimizer.zero_grad()
