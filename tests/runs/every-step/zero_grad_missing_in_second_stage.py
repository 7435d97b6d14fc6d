"""A second loop with the same optimizer forgets zero_grad, for 100 steps."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(300):
    optimizer.zero_grad()
    F.mse_loss(model(torch.randn(32, 16)), torch.randn(32, 4)).backward()
    optimizer.step()
for _ in range(100):
    if FIXED:
        optimizer.zero_grad()
    F.mse_loss(model(torch.randn(32, 16)), torch.randn(32, 4)).backward()  # cause
    optimizer.step()  # cause
