"""The memory that gradaudit adds: peak resident size above the imports, on Linux.

python -m benchmarks.memory [checkpointed | ordinary | deep | billion | lora | tight]

Each figure comes from a process of its own. "billion" needs 16 GB of memory and 15 GB of disk.
"""

import hashlib
import multiprocessing
import os
import re
import resource
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import peft
import torch
import transformers as hf

import gradaudit
from benchmarks.workloads import seconds, small_llama
from gradaudit.lab.zero_loss_term import zero_loss
from gradaudit.watching.scheduler import FIRST_AUDITED_STEPS

MB = 1e6
STEPS = 3


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_own_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def after_the_imports():
    """Libraries load much of themselves on first use, so a toy goes through it all once."""
    loss_fn, model = small_llama(layers=1, batch=1, length=8, width=16)
    optimizer = torch.optim.AdamW(model.parameters())
    with gradaudit.watch(model, optimizer):
        loss_fn().backward()
        optimizer.step()
    gradaudit.audit(loss_fn, model)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    return status("VmRSS")


def with_term(loss_fn, weight):
    return lambda: loss_fn() + zero_loss(weight[0, :4], lambda state: state.roll(1))


def outcome(report):
    errors = [f for f in report.findings if f.severity == "error"]
    found = [f"{f.rule} in {', '.join(f.parameters)}" for f in errors]
    return "; ".join([str(report.verdict), *found, *report.unchecked])


def ignore(finding):
    """It is read from the report."""


def checkpointed_run(layers, options, has_term=False):
    """The peak, the time of a step and the outcome. ``options`` is None for no watch."""
    imports = after_the_imports()
    loss_fn, model = small_llama(layers, batch=8, length=256, width=192)
    with warnings.catch_warnings(action="ignore"):  # its newer name is not in older versions
        model.gradient_checkpointing_enable()
    model.train()
    if has_term:
        loss_fn = with_term(loss_fn, model.model.layers[7].mlp.down_proj.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        loss_fn().backward()
        optimizer.step()
        optimizer.zero_grad()

    watch = None if options is None else gradaudit.watch(model, optimizer, **options)
    with watch or nullcontext():
        times = [seconds(step) for _ in range(STEPS)]
    # A watch audits its first steps. Without one, the median leaves out the slow start.
    time = statistics.mean(times[:FIRST_AUDITED_STEPS]) if watch else statistics.median(times)
    return status("VmHWM") - imports, time, watch and outcome(watch.report)


def checkpointed(layers=12):
    options = {"max_memory": "100MB", "on_finding": ignore}
    plain, one_pass, _ = in_own_process(checkpointed_run, layers, None)
    print(f"{layers} layers, checkpointed: {plain / MB:.0f} MB without a watch")
    for has_term in (False, True):
        peak, audited, verdict = in_own_process(checkpointed_run, layers, options, has_term)
        print(
            f"  {'with the term' if has_term else 'honest'}: {(peak - plain) / MB:.0f} MB added, "
            f"an audited step takes {audited / one_pass:.1f} passes: {verdict}",
            flush=True,
        )


def ordinary_run(name):
    """The peak of steps that follow the audited ones."""
    imports = after_the_imports()
    loss_fn, model = small_llama()
    optimizer = torch.optim.AdamW(model.parameters())
    with getattr(gradaudit, name)(model, optimizer, every=1000) if name else nullcontext():
        for step in range(4 * STEPS):
            if step == 2 * STEPS:
                Path("/proc/self/clear_refs").write_text("5")
            optimizer.zero_grad()
            loss_fn().backward()
            optimizer.step()
        return status("VmHWM") - imports


def ordinary():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "4096"  # or holes in the heap would count as memory
    plain, *others = (in_own_process(ordinary_run, name) for name in (None, "watch", "guard"))
    watched, guarded = (peak / plain - 1 for peak in others)
    print(f"an unaudited step of {plain / MB:.0f} MB: watch {watched:.1%}, guard {guarded:.1%}")


def deep():
    checkpointed(layers=120)


def billion_run(with_lora, action):
    imports = after_the_imports()
    config = hf.LlamaConfig(  # the shape of Llama 3.2 1B
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(config)
    target = model.model.layers[7].mlp.down_proj.weight
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        target = model.base_model.model.model.layers[7].mlp.down_proj.lora_A.default.weight
    tokens = torch.randint(config.vocab_size, (1, 128))

    def loss_fn():
        return model(tokens, labels=tokens).loss

    reports = []
    if action == "backward":
        time = seconds(lambda: loss_fn().backward())
    else:
        audited = with_term(loss_fn, target) if action == "with the term" else loss_fn
        time = seconds(lambda: reports.append(gradaudit.audit(audited, model)))
    return status("VmHWM") - imports, time, "".join(map(outcome, reports))


def billion(with_lora=False):
    plain, time, _ = in_own_process(billion_run, with_lora, "backward")
    how = "with LoRA" if with_lora else "in full"
    print(f"1 B weights, {how}: a backward takes {plain / MB:.0f} MB and {time:.0f} s", flush=True)
    for action in ("honest", "with the term"):
        peak, time, verdict = in_own_process(billion_run, with_lora, action)
        print(f"  {action}: {peak / plain:.2f} times that, {time:.0f} s: {verdict}", flush=True)


def lora():
    billion(with_lora=True)


def limited_run(spare_share, needed, is_watched):
    """A digest of the final weights, and the address space that the job took above the imports."""
    after_the_imports()
    imports = status("VmSize")
    if needed is not None:
        limit = imports + int((1 + spare_share) * needed)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    loss_fn, model = small_llama(layers=12, batch=8, length=256, width=192)
    optimizer = torch.optim.AdamW(model.parameters())
    watch = gradaudit.watch(model, optimizer) if is_watched else None
    with watch or nullcontext():
        for _ in range(2 * STEPS):
            loss_fn().backward()
            optimizer.step()
            optimizer.zero_grad()
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy())
    return digest.hexdigest(), status("VmPeak") - imports, watch and outcome(watch.report)


def tight():
    """The spare tenth is of what the job takes above its imports, which is the stricter reading."""
    expected, needed, _ = in_own_process(limited_run, 0, None, False)
    digest, _, verdict = in_own_process(limited_run, 0.1, needed, True)
    same = "bit-identical" if digest == expected else "WITH OTHER WEIGHTS"
    print(f"a job of {needed / MB:.0f} MB with 10% to spare finishes, {same}: {verdict}")


if __name__ == "__main__":
    measures = {f.__name__: f for f in (checkpointed, ordinary, deep, billion, lora, tight)}
    for name in sys.argv[1:] or measures:
        measures[name]()
