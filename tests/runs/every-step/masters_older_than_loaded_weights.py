"""The float32 master weights are copied before the pretrained weights are loaded. The first step
writes the random start back over the model."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
pretrained, model = (
    nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).bfloat16() for _ in range(2)
)
if FIXED:
    model.load_state_dict(pretrained.state_dict())
masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
optimizer = torch.optim.AdamW(masters, lr=1e-3)
if not FIXED:
    model.load_state_dict(pretrained.state_dict())  # cause
xs, ys = torch.randn(16, 16, 8).bfloat16(), torch.randn(16, 16, 4)
for x, y in zip(xs, ys, strict=True):
    F.mse_loss(model(x).float(), y).backward()
    for master, weight in zip(masters, model.parameters(), strict=True):
        master.grad, weight.grad = weight.grad.float(), None
    optimizer.step()
    with torch.no_grad():
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.copy_(master)  # cause
