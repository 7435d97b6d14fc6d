"""A logging branch rebinds the hidden state to its detached copy, so the encoder gets no
gradient on five scattered steps.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
encoder, head = nn.Linear(16, 32), nn.Linear(32, 4)
optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()])
for step in range(300):
    hidden = encoder(torch.randn(32, 16)).tanh()
    if step in (31, 77, 140, 222, 280) and not FIXED:
        hidden = hidden.detach()  # cause
    optimizer.zero_grad()
    F.mse_loss(head(hidden), torch.randn(32, 4)).backward()
    optimizer.step()
