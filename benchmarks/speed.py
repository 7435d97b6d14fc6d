"""The cost of an audit, in forward-and-backward passes of the same model in the same run.

python -m benchmarks.speed [device]
"""

import sys
from functools import partial

import gradaudit
from benchmarks.workloads import cost_in_passes, small_cnn, small_llama

WORKLOADS = {
    "Llama": small_llama,
    "CNN": small_cnn,
    "Llama, 2 layers, batch 2": partial(small_llama, layers=2, batch=2),
    "Llama, 20 layers, batch 2": partial(small_llama, layers=20, batch=2),
    "Llama, 2 layers, batch 20": partial(small_llama, layers=2, batch=20),
}


def main(device="cpu"):
    print("| Model | One pass (ms) | Audit (passes) |\n|---|---|---|")
    for name, build in WORKLOADS.items():
        loss_fn, model = build(device=device)
        audit = partial(gradaudit.assert_consistent, loss_fn, model)
        passes, one_pass = cost_in_passes(audit, loss_fn, model)
        print(f"| {name} | {1000 * one_pass:.0f} | {passes:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
