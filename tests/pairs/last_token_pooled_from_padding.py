"""A classifier reads the position given by the count of real tokens. The rows are padded on the
left, so for a short text that position is padding, and for the others it is not the last token."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


def scores_of(tokens, real):
    hidden = model["embed"](tokens)
    allowed = (real[:, None] | torch.eye(real.shape[1], dtype=torch.bool)).tril()
    hidden = hidden + F.scaled_dot_product_attention(*model["qkv"](hidden).chunk(3, -1), allowed)
    last = real.cumsum(1).argmax(1) if FIXED else real.sum(1) - 1
    return model["head"](hidden[torch.arange(len(tokens)), last])  # cause


torch.manual_seed(0)
model = nn.ModuleDict(
    {"embed": nn.Embedding(20, 8), "qkv": nn.Linear(8, 24), "head": nn.Linear(8, 2)}
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(16):
    real = torch.arange(12) >= torch.randint(10, (8, 1))
    tokens = torch.randint(1, 20, (8, 12)) * real
    F.cross_entropy(scores_of(tokens, real), tokens[:, -1] % 2).backward()
    optimizer.step()
    optimizer.zero_grad()
