"""Two stages, each with its own layer and optimizer, all made up front, as in pytorch/examples'
mnist_forward_forward. A guard skips the second optimizer's first step instead of auditing it."""

import torch
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "skip"]

torch.manual_seed(0)
layers = [nn.Linear(6, 6), nn.Linear(6, 6)]
optimizers = [torch.optim.Adam(layer.parameters(), 0.03) for layer in layers]
x = torch.randn(32, 6)
for layer, optimizer in zip(layers, optimizers, strict=True):
    for _ in range(20):
        optimizer.zero_grad()
        loss = (layer(x).tanh() - x).square().mean()
        loss.backward()
        optimizer.step()
    print(loss.item())
    x = layer(x).detach()
