"""Peak memory and time of ``gradaudit diff`` on large checkpoints. Needs 8 GB of scratch disk.

python -m benchmarks.diff_memory
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory


def write_pair(folder, gigabytes, suffix):
    import torch
    from safetensors.torch import save_file

    # A quarter is one embedding table, so that no whole tensor would fit either.
    state = {"embed_tokens.weight": torch.rand(gigabytes * 16384, 4096)}
    state |= {f"layers.{n}.weight": torch.rand(4096, 4096) for n in range(12 * gigabytes)}
    for name in ("before", "after"):
        (save_file if suffix == "safetensors" else torch.save)(state, folder / f"{name}.{suffix}")
        for tensor in state.values():
            tensor.mul_(0.99)[:100] += 0.01
    (folder / "used.txt").write_text(" ".join(map(str, range(100))))


def main():
    print("| Format | GB each | Seconds | Peak MB |\n|---|---|---|---|")
    for suffix, gigabytes in (("safetensors", 1), ("safetensors", 4), ("pt", 4)):
        with TemporaryDirectory() as scratch:
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
                pool.submit(write_pair, Path(scratch), gigabytes, suffix).result()
            line = [
                sys.executable,
                "-m",
                "gradaudit",
                "diff",
                f"before.{suffix}",
                f"after.{suffix}",
            ]
            start = time.perf_counter()
            process = subprocess.Popen(
                [*line, "--used-tokens", "used.txt"], cwd=scratch, stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, "the honest pair should be consistent"
            took = time.perf_counter() - start
            print(
                f"| {suffix} | {gigabytes} | {took:.0f} | {usage.ru_maxrss // 1024} |", flush=True
            )


if __name__ == "__main__":
    main()
