"""One batch overflows float16 in the forward. The scaler skips the step, but the batch norm's
statistics stay NaN, so the model gives NaN in evaluation."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
EXPECT = "mismatch"
FIXED = "--fixed" in sys.argv
DEVICE = torch.get_default_device().type

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(DEVICE, init_scale=1024.0)
for step in range(30):
    x = torch.randn(32, 16)
    if step == 14 and not FIXED:
        x[0] *= 1e6
    with torch.autocast(DEVICE, torch.float16):
        loss = F.mse_loss(model(x), torch.randn(32, 4))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
sys.stderr.write(
    f"evaluation is finite: {model.eval()(torch.randn(2, 16)).isfinite().all().item()}\n"
)
