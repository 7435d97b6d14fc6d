import copy

import pytest
import torch

from tests.fixtures.honest_models import tiny_llama

USED = range(3, 60)


def fine_tuned(model, optimizer=torch.optim.AdamW, steps=30, tokens=USED):
    model = copy.deepcopy(model)
    optimizer = optimizer(
        [p for p in model.parameters() if p.requires_grad], lr=3e-3, weight_decay=0.1
    )
    for batch in torch.tensor(tokens)[torch.randint(len(tokens), (steps, 4, 16))]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="session")
def trained(device):
    torch.manual_seed(0)
    with torch.device(device):
        base = tiny_llama(tie_word_embeddings=False)
        return base, fine_tuned(base)
