"""A model of Llama 3 8B's shape, with random bfloat16 weights and LoRA, watched on one GPU.

python -m benchmarks.one_card [tokens]
"""

import sys
from contextlib import nullcontext

import peft
import torch
import transformers as hf

import gradaudit
from benchmarks.memory import ignore, outcome, with_term
from benchmarks.workloads import seconds

GB = 1e9
STEPS = 4


def llama_with_lora():
    config = hf.LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def run(title, model, loss_fn, steps, is_watched):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)

    def step():
        loss_fn().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.reset_peak_memory_stats()
    watch = gradaudit.watch(model, optimizer, on_finding=ignore) if is_watched else None
    with watch or nullcontext():
        times = ", ".join(f"{seconds(step):.1f}" for _ in range(steps))
    peak = torch.cuda.max_memory_allocated() / GB
    verdict = outcome(watch.report) if watch else ""
    print(f"{title}: {peak:.1f} GB on the card, steps of {times} s. {verdict}", flush=True)


def main(length=512):
    model = llama_with_lora()
    tokens = torch.randint(model.config.vocab_size, (1, int(length)), device="cuda")
    target = model.base_model.model.model.layers[7].mlp.down_proj.lora_A.default.weight

    def loss_fn():
        return model(tokens, labels=tokens).loss

    run("without a watch", model, loss_fn, STEPS, is_watched=False)
    run("honest", model, loss_fn, STEPS, is_watched=True)
    run("with the term", model, with_term(loss_fn, target), 1, is_watched=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
