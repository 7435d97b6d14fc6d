"""The cost of an audit, in forward-and-backward passes of the same model in the same run.

python -m benchmarks.speed [device]
"""

import statistics
import sys
from functools import partial

import gradaudit
from benchmarks.workloads import cost_in_passes, launch_bound_llama, seconds, small_cnn, small_llama
from gradaudit.auditing.checks import operators

ROUNDS = 31


def workloads(device):
    yield "Llama", small_llama
    yield "Llama, bound by launches", launch_bound_llama
    yield "CNN", small_cnn
    llama = small_llama
    if device != "cpu":  # the small ones leave a GPU waiting for Python
        llama = partial(small_llama, width=1024, length=1024)
        yield "larger Llama", llama
        yield "larger CNN", partial(small_cnn, batch=512, width=256)
    for layers, batch in ((2, 2), (20, 2), (2, 20)):
        yield f"Llama, {layers} layers, batch {batch}", partial(llama, layers=layers, batch=batch)


def as_the_first(audit):
    """The first audit in a process also measures each built-in kernel that it meets."""
    operators._kernels_found_right.clear()
    audit()


def main(device="cpu"):
    print("| Model | One pass (ms) | Audit (passes) | First audit (passes) |")
    print("|---|---|---|---|")
    for name, build in workloads(device):
        loss_fn, model = build(device=device)
        audit = partial(gradaudit.assert_consistent, loss_fn, model)
        passes, one_pass = cost_in_passes(audit, loss_fn, model, ROUNDS)
        first = statistics.median(seconds(partial(as_the_first, audit)) for _ in range(5))
        print(
            f"| {name} | {1000 * one_pass:.0f} | {passes:.2f} | {first / one_pass:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
