"""The encoder layer expects time first and is given the batch first. It attends over the examples
of a batch, and never over the fields of one example."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


def logits_of(rows):
    hidden = model["layer"](model["embed"](rows))  # cause
    return model["head"](hidden.mean(1))


torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=FIXED)
model = nn.ModuleDict({"embed": nn.Embedding(20, 16), "layer": layer, "head": nn.Linear(16, 2)})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for rows in torch.randint(20, (16, 8, 6)):
    F.cross_entropy(logits_of(rows), rows[:, 0] % 2).backward()
    optimizer.step()
    optimizer.zero_grad()
