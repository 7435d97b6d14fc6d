"""How often an audit reads from the device. On a GPU each read waits for all work before it.

python -m benchmarks.host_reads [device]
"""

import sys
from collections import Counter
from functools import partial
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import gradaudit
from benchmarks.workloads import launch_bound_llama

READS = ("aten::_local_scalar_dense", "aten::equal", "aten::nonzero")


def host_reads(action):
    """On a CPU, ``tolist`` and ``numpy`` call no operator, so they are counted apart."""
    counts = Counter()

    def counted(name):
        def read(tensor, *args, **kwargs):
            counts[name] += 1
            return original(tensor, *args, **kwargs)

        original = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, read)

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        action()
    with counted("tolist"), counted("numpy"):
        action()
    return counts + Counter(event.name for event in profiler.events() if event.name in READS)


def main(device="cpu"):
    for layers in (8, 16):
        audit = partial(gradaudit.assert_consistent, *launch_bound_llama(layers, device))
        audit()
        counts = host_reads(audit)
        print(f"{layers} layers: {counts.total():,} reads: {dict(counts)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
