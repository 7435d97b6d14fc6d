"""How often gradaudit makes the host wait for the device, beyond the waits of the job itself.

    python -m benchmarks.waits [standin|cuda] [JOB ...]

Each run has a process of its own, since a process's first audit also measures built-in kernels.
On a card, torch's sync debug mode does the counting.
"""

import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from types import SimpleNamespace
from typing import NamedTuple

import peft
import torch
import transformers as hf

import gradaudit
from benchmarks.workloads import launch_bound_llama, small_bert, small_cnn
from gradaudit.integrations.huggingface import WatchCallback
from tests import standin

DEPTHS = (2, 6)
FIRST_STEPS = 12  # by default, two audited steps, eight ordinary ones, and two sampled ones
ORDINARY_STEPS = 30
NEVER = 10**9  # with this as ``every``, only the first step is audited
MOST_ON_ANY_STEP = 150
MOST_ON_AN_ORDINARY_STEP = {"watch": 0, "guard": 2}


@contextmanager
def counted_on_a_card():
    counts = SimpleNamespace(waits=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.waits = sum("called a synchronizing" in str(each.message) for each in caught)


class Laps:
    """Counts the waits from each call of ``next`` to the following one."""

    def __init__(self):
        self._counts, self._stack = [], ExitStack()

    def next(self):
        self._stack.close()
        counted = standin.counted if standin.is_installed() else counted_on_a_card
        self._counts.append(self._stack.enter_context(counted()))

    def finish(self):
        self._stack.close()
        return [counts.waits for counts in self._counts]


def with_lora(depth, device):
    loss_fn, model = launch_bound_llama(depth, device)
    return loss_fn, peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def tiny_cnn(depth, device):
    return small_cnn(batch=2, width=2, device=device, convolutions=depth)


def clip_by_hand(parameters):
    gradients = [parameter.grad for parameter in parameters]
    torch._foreach_mul_(gradients, (0.01 / torch.nn.utils.get_total_norm(gradients)).clamp(max=1))


def loop(
    depth,
    mode,
    steps,
    options,
    build=launch_bound_llama,
    optimizer=partial(torch.optim.AdamW, foreach=True),  # noqa: B008
    autocast=None,
    clip=None,
):
    """Return the waits on entering, on each step and on leaving, and the report."""
    loss_fn, model = build(depth, "cuda")
    stepper, laps = optimizer(model.parameters(), lr=1e-4), Laps()
    scaler = torch.amp.GradScaler("cuda", 1024.0, enabled=autocast is torch.float16)
    laps.next()
    with ExitStack() as stack:
        run = mode and stack.enter_context(getattr(gradaudit, mode)(model, stepper, **options))
        for _ in range(steps):
            laps.next()
            stepper.zero_grad()
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                loss = loss_fn()
            scaler.scale(loss).backward()
            if clip is not None:
                scaler.unscale_(stepper)
                clip(model.parameters())
            scaler.step(stepper)
            scaler.update()
        laps.next()
    return laps.finish(), run and run.report


def trainer(depth, mode, steps, options, **settings):
    """As ``loop``, in the Trainer, which clips and here accumulates two padded batches."""
    laps = Laps()

    class CountsSteps(hf.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            laps.next()

        on_step_begin = on_train_begin

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == steps:
                laps.next()

    _, model = launch_bound_llama(depth, "cuda")
    tokens, mask = torch.randint(2048, (16, 9)), torch.arange(9) < 7
    rows = [{"input_ids": row, "labels": row, "attention_mask": mask.long()} for row in tokens]
    ours = [WatchCallback(guard="stop" if mode == "guard" else None, **options)] if mode else []
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0.01,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **settings,
        )
        job = hf.Trainer(model, arguments, train_dataset=rows, callbacks=[CountsSteps(), *ours])
        job.remove_callback(hf.PrinterCallback)
        job.train()
    return laps.finish(), ours[0].report if mode else None


FUSED = partial(torch.optim.AdamW, fused=True)
CLIP = partial(torch.nn.utils.clip_grad_norm_, max_norm=0.01)
JOBS = {
    "adamw": loop,
    "sgd": partial(loop, optimizer=partial(torch.optim.SGD, momentum=0.9)),
    "bfloat16-fused": partial(loop, optimizer=FUSED, autocast=torch.bfloat16, clip=CLIP),
    "float16": partial(loop, autocast=torch.float16, clip=CLIP),
    "float16-fused": partial(loop, optimizer=FUSED, autocast=torch.float16),
    "clip-by-value": partial(loop, clip=partial(torch.nn.utils.clip_grad_value_, clip_value=1e-3)),
    "clip-by-hand": partial(loop, clip=clip_by_hand),
    "lora": partial(loop, build=with_lora),
    "trainer": trainer,
    "trainer-bfloat16": partial(trainer, bf16=True),
    "trainer-float16": partial(trainer, fp16=True),
    "bert": partial(loop, build=small_bert),
    "cnn": partial(loop, build=tiny_cnn),
}


def audits(depth):
    """Return the waits of a process's first two calls of ``audit``."""
    loss_fn, model = launch_bound_llama(depth, "cuda")
    laps = Laps()
    for _ in range(2):
        laps.next()
        gradaudit.assert_consistent(loss_fn, model)
    return laps.finish()


class ExtraWaits(NamedTuple):
    first_step: int
    later_audit: int
    ordinary: int
    entering: int
    leaving: int


def extra_waits(job, depth, mode, call=lambda function, *args: function(*args)):
    """Return the most extra waits on each kind of step. ``call`` makes each of the runs."""

    def extra(steps, **options):
        plain, _ = call(job, depth, None, steps, {})
        waits, report = call(job, depth, mode, steps, options)
        assert report.verdict == "consistent", report
        return [ours - theirs for ours, theirs in zip(waits, plain, strict=True)]

    entering, first, second, *later, leaving = extra(FIRST_STEPS)
    # The update of the first three steps is repeated on the host, so they are not ordinary.
    _, _, _, _, *ordinary, leaving_later = extra(ORDINARY_STEPS, every=NEVER)
    return ExtraWaits(
        first,
        max(second, *later),
        max(ordinary),
        entering,
        max(leaving, leaving_later),
    )


def in_a_new_process(function, *args):
    with get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def main(device="standin", *names):
    if device == "standin":
        os.environ["USE_HUB_KERNELS"] = "0"
        standin.install("cuda")
    is_met = True
    for depth in DEPTHS:
        first, second = in_a_new_process(audits, depth)
        print(f"audit, {depth} layers: {first} waits at first, then {second}")
    print(f"{'job':18}{'':6}layers", *(f"{name:>11}" for name in ExtraWaits._fields))
    for name in names or JOBS:
        for mode, most_ordinary in MOST_ON_AN_ORDINARY_STEP.items():
            for depth in DEPTHS:
                waits = extra_waits(JOBS[name], depth, mode, in_a_new_process)
                print(f"{name:18}{mode:6}{depth:6}", *(f"{count:11}" for count in waits))
                is_met &= max(waits) <= MOST_ON_ANY_STEP and waits.ordinary <= most_ordinary
    sys.exit(0 if is_met else "some steps wait too often")


if __name__ == "__main__":
    main(*sys.argv[1:])
