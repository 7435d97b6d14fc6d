"""The cost of an audit, in forward-and-backward passes of the same model in the same run.

python -m benchmarks.speed [device]
"""

import sys
from functools import partial

import gradaudit
from benchmarks.workloads import cost_in_passes, launch_bound_llama, small_cnn, small_llama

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


def main(device="cpu"):
    print("| Model | One pass (ms) | Audit (passes) |\n|---|---|---|")
    for name, build in workloads(device):
        loss_fn, model = build(device=device)
        audit = partial(gradaudit.assert_consistent, loss_fn, model)
        passes, one_pass = cost_in_passes(audit, loss_fn, model, ROUNDS)
        print(f"| {name} | {1000 * one_pass:.0f} | {passes:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
