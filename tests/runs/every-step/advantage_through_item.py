"""An actor-critic reads its baseline with .item(). That is a deliberate stop-gradient, so it
must be a finding that can be accepted, as it is with .detach(), and not an unchecked item.
"""

import torch
from torch import nn

RANKS = 1
EXPECT = "mismatch"

torch.manual_seed(0)
actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 0.01)
for _ in range(22):
    terms = []
    for state, reward in zip(torch.randn(3, 4), torch.randn(3), strict=True):
        policy, value = torch.distributions.Categorical(logits=actor(state)), critic(state)[0]
        advantage = reward - value.item()  # cause
        terms += [-policy.log_prob(policy.sample()) * advantage, (value - reward).square()]
    optimizer.zero_grad()
    torch.stack(terms).sum().backward()
    optimizer.step()
