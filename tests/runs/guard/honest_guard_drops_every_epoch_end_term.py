"""The last step of each epoch adds a penalty. Epochs differ a little in length."""

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "stop"]

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for length in (60, 63, 58, 61, 66, 59, 62, 64):
    for step in range(length):
        loss = F.mse_loss(model(torch.randn(32, 16)), torch.randn(32, 4))
        if step == length - 1:
            loss = loss + 0.01 * model[0].weight.abs().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(sum(p.double().sum().item() for p in model.parameters()))
