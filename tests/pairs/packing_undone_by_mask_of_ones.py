"""Three documents share a row, and their positions restart. A mask of all ones is passed too, so
transformers does not look for the boundaries, and each document attends to those before it."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

FIXED = "--fixed" in sys.argv


def run(tokens):
    positions = torch.cat([torch.arange(length) for length in (5, 7, 4)])[None]
    labels = tokens.masked_fill(positions == 0, -100)
    mask = None if FIXED else torch.ones_like(tokens)
    return model(
        tokens, attention_mask=mask, position_ids=positions, labels=labels, use_cache=False
    )  # cause


torch.manual_seed(0)
sizes = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = LlamaForCausalLM(LlamaConfig(vocab_size=20, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for tokens in torch.randint(20, (12, 1, 16)):
    run(tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
