"""Each rank measures its own compiled dropout by calling the code again, while DDP's other rank
is not waiting for that. The compiler keeps one draw for itself, so its masks differ from eager."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

RANKS = 2
EXPECT = "consistent"


def after_a_draw(graph, inputs):
    @torch.compiler.disable
    def run(*args):
        torch.rand(1)
        return graph(*args)

    return run


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 4))
compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend=after_a_draw)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(4, 16, 8):
    F.mse_loss(compiled(x), x[:, :4]).backward()
    optimizer.step()
    optimizer.zero_grad()
print(model[0].weight.sum().item())
dist.destroy_process_group()
