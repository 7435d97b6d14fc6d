"""What ``compare`` costs, and how it judges beside ``torch.testing.assert_close`` on gradients.

python -m benchmarks.compare [cost|verdicts] [device]
"""

import sys
from copy import deepcopy
from functools import partial
from itertools import product

import torch

import gradaudit
from benchmarks.workloads import cost_in_passes, small_llama
from tests.fixtures.llama_pairs import DIFFERENT, SAME, llama

SEEDS = range(10)
TOLERANCES = list(
    product([0, *(10.0**-n for n in range(1, 8))], (10.0 ** -(n / 2) for n in range(2, 20)))
)


def cost(device="cpu"):
    loss_fn, model = small_llama(device=device)
    tokens = torch.randint(2048, (8, 128), device=device)
    eager = deepcopy(model)
    eager.set_attn_implementation("eager")
    wrong = deepcopy(eager)
    wrong.model.norm.variance_epsilon = 1e-3

    def side(own, autocast=False):
        def loss():
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                return own(tokens, labels=tokens).loss

        return loss, own

    for name, sides in {
        "SDPA against eager attention": (side(model), side(eager)),
        "float32 against bfloat16": (side(model), side(model, autocast=True)),
        "twice the loss": (side(model), (lambda: 2 * side(eager)[0](), eager)),
        "another epsilon": (side(model), side(wrong)),
    }.items():
        action = partial(gradaudit.compare, *sides)
        passes, _ = cost_in_passes(action, loss_fn, model, rounds=5)
        print(f"{name}: {action().verdict}, {passes:.1f} passes", flush=True)


def gradients(side):
    loss_fn, model = side
    model.zero_grad()
    loss_fn().backward()
    return [weight.grad for weight in model.parameters()]


def are_close(expected, found, **tolerance):
    try:
        torch.testing.assert_close(found, expected, **tolerance)
    except AssertionError:
        return False
    return True


def wrong_verdicts(passes, truths):
    pairs = list(zip(passes, truths, strict=True))
    return pairs.count((False, True)), pairs.count((True, False))


def verdicts(device="cpu"):
    """The best tolerance is chosen afterwards, from the right answers, which no user has."""
    print("| dtype | Judge | False alarms | Misses |\n|---|---|---|---|")
    for dtype in (torch.float32, torch.bfloat16):
        truths, ours, results = [], [], []
        for pair, seed in product((*SAME, *DIFFERENT), SEEDS):
            torch.manual_seed(seed)
            sides = pair(llama(dtype).to(device))
            truths.append(pair in SAME)
            ours.append(gradaudit.compare(*sides).verdict == "consistent")
            results.append([gradients(side) for side in sides])
        tried = {
            (rtol, atol): wrong_verdicts(
                [are_close(*r, rtol=rtol, atol=atol) for r in results], truths
            )
            for rtol, atol in TOLERANCES
        }
        best = min(tried, key=lambda tolerance: sum(tried[tolerance]))
        as_good = sum(sum(each) == sum(tried[best]) for each in tried.values())
        rows = {
            "compare": wrong_verdicts(ours, truths),
            "assert_close, default": wrong_verdicts([are_close(*r) for r in results], truths),
            f"assert_close, best ({as_good} of {len(tried)} tolerances)": tried[best],
        }
        for judge, (alarms, misses) in rows.items():
            counts = f"{alarms} of {sum(truths)} | {misses} of {truths.count(False)}"
            print(f"| {str(dtype).removeprefix('torch.')} | {judge} | {counts} |", flush=True)


if __name__ == "__main__":
    mode, *rest = sys.argv[1:] or ["cost"]
    {"cost": cost, "verdicts": verdicts}[mode](*rest)
