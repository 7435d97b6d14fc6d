"""A convolution over a signal that is split between ranks borrows the other rank's edge. The edge
is sent without a graph, so its owner misses that part of the gradient."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

RANKS = 2
EXPECT = "not consistent"


def swap(mine):
    theirs, sending = torch.empty(mine.shape), dist.isend(mine.detach().contiguous(), 1 - rank)
    dist.recv(theirs, 1 - rank)
    sending.wait()
    return theirs


class Model(nn.Sequential):
    def forward(self, x):
        hidden = self[0](x).tanh()
        edge = swap(hidden[..., -2:])
        return self[1](torch.cat([edge, hidden], -1))


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Model(nn.Conv1d(2, 4, 1), nn.Conv1d(4, 2, 3)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for signal in torch.randn(12, 4, 2, 8):
    x = signal.chunk(RANKS, -1)[rank]
    F.mse_loss(model(x), x).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
