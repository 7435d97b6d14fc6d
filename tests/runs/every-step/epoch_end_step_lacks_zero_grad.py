"""The last micro-batches of each epoch step without zero_grad, so that gradient is applied again in
the next epoch's first step."""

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
for _ in range(8):
    for i in range(102):
        (F.mse_loss(model(torch.randn(8, 16)), torch.randn(8, 4)) / 4).backward()  # cause
        if i % 4 == 3:
            optimizer.step()  # cause
            optimizer.zero_grad()
    optimizer.step()  # cause
    if FIXED:
        optimizer.zero_grad()
