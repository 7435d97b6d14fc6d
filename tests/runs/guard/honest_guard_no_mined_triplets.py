"""A batch in which the miner finds no triplet returns (embeddings * 0).sum(), as pytorch-
metric-learning does. That term sends exactly no gradient, yet a guard skips the whole step as a
new graph.
"""

import torch
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "skip"]

torch.manual_seed(0)
encoder, head = nn.Linear(8, 4), nn.Linear(4, 3)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 0.01)
for step in range(30):
    embeddings = encoder(torch.randn(12, 8))
    if step in (14, 19, 25):
        triplets = (embeddings * 0).sum()
    else:
        triplets = nn.functional.triplet_margin_loss(*embeddings.chunk(3))
    optimizer.zero_grad()
    (nn.functional.cross_entropy(head(embeddings), torch.arange(12) % 3) + triplets).backward()
    optimizer.step()
print(head.bias.tolist())
