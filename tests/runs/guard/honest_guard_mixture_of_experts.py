"""A top-2 mixture of experts with a loss taken in chunks of the sequence, as in LitGPT. Routing and
lengths vary from batch to batch. A guard skips a step for "a graph that no audit has seen"."""

import torch
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "skip"]

torch.manual_seed(0)
gate, head, experts = (
    nn.Linear(8, 4),
    nn.Linear(8, 5),
    nn.ModuleList(nn.Linear(8, 8) for _ in range(4)),
)
optimizer = torch.optim.AdamW(nn.ModuleList([gate, head, experts]).parameters())
for _ in range(20):
    x = torch.randn(int(torch.randint(10, 30, ())), 8)
    scores, chosen = gate(x).topk(2)
    hidden = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        rows, slots = torch.where(chosen == number)
        hidden[rows] += scores.softmax(1)[rows, slots, None] * expert(x[rows])
    chunks = zip(hidden.split(8), torch.randint(5, (len(x),)).split(8), strict=True)
    loss = torch.cat(
        [nn.functional.cross_entropy(head(h), t, reduction="none") for h, t in chunks]
    ).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(head.bias.tolist())
