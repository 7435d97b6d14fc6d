"""A critic is updated on every step and an actor on every second, as in CleanRL's SAC and TD3. Both
optimizers exist from the start. A guard skips the actor's first update instead of auditing it."""

import torch
from torch import nn

RANKS = 1
EXPECT = "consistent"
OPTIONS = ["--guard", "skip"]

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(3, 1), nn.Tanh())
critic = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
actor_optimizer, critic_optimizer = (
    torch.optim.Adam(actor.parameters()),
    torch.optim.Adam(critic.parameters()),
)
for step in range(1, 13):
    state, action, reward = torch.randn(16, 3), torch.randn(16, 1), torch.randn(16, 1)
    critic_optimizer.zero_grad()
    (critic(torch.cat([state, action], 1)) - reward).square().mean().backward()
    critic_optimizer.step()
    if step % 2 == 0:
        for _ in range(2):
            actor_optimizer.zero_grad()
            (-critic(torch.cat([state, actor(state)], 1)).mean()).backward()
            actor_optimizer.step()
print(actor[0].weight.tolist())
