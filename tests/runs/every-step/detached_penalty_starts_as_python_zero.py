"""The penalty is the number 0.0 during warm-up, and afterwards a tensor that is cut from the
graph.
"""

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
for step in range(400):
    penalty = 0.0
    if step >= 20:
        penalty = (model[0].weight if FIXED else model[0].weight.data).square().sum()  # cause
    loss = F.mse_loss(model(torch.randn(32, 16)), torch.randn(32, 4)) + 0.01 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
