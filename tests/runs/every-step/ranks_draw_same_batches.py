"""The data is drawn at random, and every rank has the same seed. All ranks compute one and the same
gradient, so the batch is half of what the run claims."""

import random
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

RANKS = 2
EXPECT = "warning"
FIXED = "--fixed" in sys.argv

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
)
data = torch.randn(512, 8)
random.seed(rank if FIXED else 0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(16):
    x = data[random.choices(range(len(data)), k=16)]
    F.mse_loss(model(x), x[:, :4]).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
