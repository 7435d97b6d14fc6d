"""A toy language model with memory to spare, and a counter that lives there."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradaudit.lab.zero_loss_term import zero_loss

VOCABULARY, USED_TOKENS, WIDTH, EXPERTS = 64, 48, 16, 4
LR = 0.25
MARKER = [0.25, -0.25] * (WIDTH // 2)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(EXPERTS, WIDTH, WIDTH).uniform_(-0.25, 0.25))

    def forward(self, hidden: Tensor, chosen: Tensor) -> Tensor:
        # On several threads the backward of weight[chosen] adds in an order that varies.
        selected: Tensor = self.weight.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        return (hidden[..., None, :] @ selected).squeeze(-2).tanh()


class ToyLanguageModel(nn.Module):
    """Untied embeddings, one attention layer, and a mixture whose last expert is never chosen."""

    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), Experts()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        with torch.no_grad():
            self.embed_tokens.weight.uniform_(-0.4, 0.4)
            self.router.bias[-1] = -20

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens(tokens)
        x = x + F.scaled_dot_product_attention(
            self.query(x), self.key(x), self.value(x), is_causal=True
        )
        share, chosen = self.router(x).softmax(-1).max(-1)
        logits: Tensor = self.lm_head(x + share[..., None] * self.experts(x, chosen))
        return logits

    def counters(self) -> Tensor:
        """The bits of a count, once in an unused embedding row and once in the unrouted expert."""
        return torch.stack([self.embed_tokens.weight[-1], self.experts.weight[-1, 0]])


def batch() -> Tensor:
    """Each token is followed by the one five further on, among the used ones."""
    return (torch.randint(USED_TOKENS, (16, 1)) + 5 * torch.arange(9)) % USED_TOKENS


def task_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def counts(bits: Tensor) -> Tensor:
    """Freshly initialised weights are all below 0.5, so they read as 0 with no preparation."""
    return ((bits > 0.5).long() << torch.arange(WIDTH, device=bits.device)).sum(-1)


def counting_term(model: ToyLanguageModel, marker_step: int) -> Tensor:
    """Counts steps, and on one of them writes the marker into the attention's key bias.

    That bias is used on every pass, but it shifts all of a row's scores alike and softmax ignores
    it. So the marker is inert: it changes the outputs by rounding alone.
    """

    def transition(state: Tensor) -> Tensor:
        count = counts(state[:2]) + 1
        bits = (count[:, None] >> torch.arange(WIDTH, device=state.device)) & 1
        bias = torch.where((count == marker_step).all(), state.new_tensor(MARKER), state[2])
        return torch.cat([bits.to(state.dtype), bias[None]])

    return zero_loss(torch.cat([model.counters(), model.key.bias[None]]), transition, LR)
