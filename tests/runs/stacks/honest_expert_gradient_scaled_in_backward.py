"""A Function that is the identity halves the gradient of each rank's expert. It looks like a wrong
backward, but an expert collects both ranks' losses, and this makes it their mean."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

RANKS = 2
EXPECT = "consistent"


class Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, upstream):
        return upstream / RANKS


def exchange(tokens):
    return all_to_all_single(torch.empty_like(tokens), tokens)


def loss_of(x):
    return F.mse_loss(
        exchange(F.linear(exchange(shared(x).tanh()), Share.apply(expert.weight))), x[:, :4]
    )


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
shared = nn.parallel.DistributedDataParallel(nn.Linear(8, 16))
expert = [nn.Linear(16, 4, bias=False) for _ in range(RANKS)][rank]
xs = torch.randn(16, 2, 8, 8)
optimizer = torch.optim.SGD([*shared.parameters(), *expert.parameters()], lr=0.1)
for x in xs[:, rank]:
    loss_of(x).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
