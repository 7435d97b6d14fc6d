"""A critic's values have the shape [N] and the returns [N, 1]. Every value is pulled to every
return, so the critic learns the batch's mean. Written out by hand, the loss gets no warning from
torch."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


def loss_of(states, returns):
    values = model(states) if FIXED else model(states).squeeze(1)
    return 0.5 * (returns - values).square().mean()  # cause


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for states in torch.randn(40, 32, 8):
    loss_of(states, states[:, :1] - states[:, 1:2]).backward()
    optimizer.step()
    optimizer.zero_grad()
