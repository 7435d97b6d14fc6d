"""Audits pretrained models on real text, honest and with the term on 1,024 weights.

    python -m benchmarks.pretrained

Each run has its own process, under a memory cap. The model is only audited, never trained or saved.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import transformers as hf

import gradaudit
from benchmarks.workloads import TEXT
from gradaudit.lab import life_step, zero_loss

MODELS = {
    "distilbert/distilgpt2": "transformer.h.3.mlp.c_fc.weight",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.layers.15.mlp.up_proj.weight",
}
MEMORY_CAP = 12 * 2**30


def measure(name, dtype, task):
    """Seconds, peak gigabytes and, for an audit, whether its result was right."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
    tokens = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]

    def loss_fn():
        terms = {"text": model(tokens, labels=tokens, use_cache=False).loss}
        if task == "term":
            terms["auxiliary"] = zero_loss(model.get_parameter(MODELS[name])[:32, :32], life_step)
        return terms

    start, right = time.perf_counter(), True
    if task == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
        loss_fn()["text"].backward()
        optimizer.step()
    else:
        report = gradaudit.audit(loss_fn, model)
        right = _is_right(report, MODELS[name] if task == "term" else None)
        if not right:
            print(report)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return time.perf_counter() - start, peak, right


def _is_right(report, weight):
    if weight is None:
        return report.verdict == "consistent" and not report.findings
    found = [(finding.rule, finding.parameters) for finding in report.findings]
    if found != [("phantom-gradient", [weight])]:
        return False
    return all(stop <= 32 for box in report.findings[0].regions[weight] for _, stop in box)


def isolated(*arguments):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    print("| Model | dtype | Loss | Right | Seconds | Peak GB | Against an AdamW step |")
    print("|---|---|---|---|---|---|---|")
    all_right = True
    for name in MODELS:
        for dtype in (torch.float32, torch.bfloat16):
            baseline = isolated(name, dtype, "adamw")[1]
            for task in ("honest", "term"):
                seconds, peak, right = isolated(name, dtype, task)
                all_right &= right
                cells = [name, str(dtype)[6:], task, "yes" if right else "NO", f"{seconds:.0f}"]
                print("|", " | ".join(cells), f"| {peak:.1f} | {peak / baseline:.2f} |", flush=True)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
