"""Models and measuring tools that the benchmarks share."""

import statistics
import time

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

# The opening of Pride and Prejudice (Jane Austen, 1813), which is in the public domain.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be "
    "on his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered as the rightful property of some one or other "
    'of their daughters. "My dear Mr. Bennet," said his lady to him one day, "have you heard '
    'that Netherfield Park is let at last?" Mr. Bennet replied that he had not. "But it is," '
    'returned she; "for Mrs. Long has just been here, and she told me all about it."'
)


def small_llama(layers=4, batch=8, length=128, width=256, device="cpu"):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(2048, (batch, length), device=device)
    return (lambda: model(tokens, labels=tokens).loss), model


def launch_bound_llama(layers=8, device="cpu"):
    """So small that starting its operations is all the work, as it often is on a GPU."""
    return small_llama(layers, batch=1, length=8, width=16, device=device)


def small_mlp(width=512, batch=64, device="cpu"):
    torch.manual_seed(0)
    layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
    inputs, labels = torch.randn(batch, 64).to(device), torch.randint(10, (batch,)).to(device)
    return (lambda: F.cross_entropy(model(inputs), labels)), model


def small_bert(layers=2, device="cpu"):
    torch.manual_seed(0)
    config = hf.BertConfig(
        vocab_size=256,
        hidden_size=16,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=2,
    )
    model = hf.BertForMaskedLM(config).to(device)
    tokens = torch.randint(256, (2, 8), device=device)
    return (lambda: model(tokens, labels=tokens).loss), model


def small_cnn(batch=32, width=32, device="cpu", convolutions=2):
    torch.manual_seed(0)
    layers, channels = [], 3
    for out in (width, 2 * width, 4 * width):
        for inputs in (channels, *[out] * (convolutions - 1)):
            layers += [nn.Conv2d(inputs, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
        channels = out
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * channels, 10)).to(device)
    images = torch.randn(batch, 3, 32, 32, device=device)
    labels = torch.randint(10, (batch,), device=device)
    return (lambda: F.cross_entropy(model(images), labels)), model


def seconds(action):
    synchronise = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronise()
    start = time.perf_counter()
    action()
    synchronise()
    return time.perf_counter() - start


def cost_in_passes(action, loss_fn, model, rounds=9):
    """The median time of an action over that of a forward-and-backward pass, taken in turns."""

    def one_pass():
        model.zero_grad()
        loss_fn().backward()

    one_pass(), action()
    passes, actions = [], []
    for _ in range(rounds):
        passes += [seconds(one_pass) for _ in range(3)]
        actions.append(seconds(action))
    return statistics.median(actions) / statistics.median(passes), statistics.median(passes)
