"""In a hybrid model on packed rows, attention keeps the documents apart, but the short convolution
slides from the end of one into the start of the next."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


def logits_of(tokens):
    hidden = model["embed"](tokens).mT
    parts = hidden.split(lengths, -1) if FIXED else [hidden]
    hidden = torch.cat([model["conv"](F.pad(part, (3, 0))) for part in parts], -1).mT  # cause
    allowed = (documents[:, None] == documents).tril()
    return model["head"](
        hidden + F.scaled_dot_product_attention(*model["qkv"](hidden).chunk(3, -1), allowed)
    )


torch.manual_seed(0)
lengths = [5, 7, 4]
documents = torch.arange(3).repeat_interleave(torch.tensor(lengths))
model = nn.ModuleDict({"embed": nn.Embedding(20, 8), "conv": nn.Conv1d(8, 8, 4, groups=8)})
model.update({"qkv": nn.Linear(8, 24), "head": nn.Linear(8, 20)})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for tokens in torch.randint(20, (16, 2, 16)):
    labels = tokens[:, 1:].masked_fill(documents[1:] != documents[:-1], -100)
    F.cross_entropy(logits_of(tokens)[:, :-1].mT, labels).backward()
    optimizer.step()
    optimizer.zero_grad()
