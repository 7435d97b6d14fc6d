"""An LSTM over packed sequences of varying length, as in pytorch-forecasting's TFT. Only the
lengths differ from batch to batch, yet a guard skips a step for "a graph that no audit has
seen".
"""

import torch
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "skip"]

torch.manual_seed(0)
lstm, head = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 0.01)
for _ in range(20):
    x, lengths = torch.randn(8, 8, 3), torch.randint(4, 9, (8,))
    packed = nn.utils.rnn.pack_padded_sequence(
        x, lengths.cpu(), batch_first=True, enforce_sorted=False
    )
    hidden = lstm(packed)[1][0][0]
    optimizer.zero_grad()
    (head(hidden) - x[:, 0, :1]).square().mean().backward()
    optimizer.step()
print(head.bias.item())
