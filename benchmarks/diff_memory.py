"""Peak memory of ``gradaudit diff`` as checkpoints grow. Needs Linux and 8 GB of scratch disk.

python -m benchmarks.diff_memory
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from benchmarks.diff_limits import peak_megabytes

SMALL, LARGE = 0.5, 4  # GB in each checkpoint
MOST_GROWTH = 1.5
WIDTH, SHARD_TENSORS, USED = 4096, 2, 100


def write_file(state, folder):
    save_file(state, folder / "model.safetensors")


def write_torch_file(state, folder):
    torch.save(state, folder / "pytorch_model.bin")


def write_shards(state, folder):
    places = {name: f"{n // SHARD_TENSORS}.safetensors" for n, name in enumerate(state)}
    for file in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_adapter(state, folder):
    lora = {}
    for name in [name for name in state if name.startswith("layers")]:
        lora[name.replace("weight", "lora_A.weight")] = torch.rand(16, WIDTH)
        lora[name.replace("weight", "lora_B.weight")] = torch.rand(WIDTH, 16)
    save_file(lora, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')


FORMATS = {
    "safetensors": (write_file, write_file),
    "shards": (write_shards, write_shards),
    "PyTorch": (write_torch_file, write_torch_file),
    "LoRA on its base": (write_file, write_adapter),
}


def write_pair(folder, gigabytes, writers):
    # A quarter is one embedding table, so that no whole tensor would fit either.
    state = {"embed_tokens.weight": torch.rand(int(gigabytes * 16384), WIDTH)}
    state |= {f"layers.{n}.weight": torch.rand(WIDTH, WIDTH) for n in range(int(12 * gigabytes))}
    for name, write in zip(("before", "after"), writers, strict=True):
        (folder / name).mkdir()
        write(state, folder / name)
        for tensor in state.values():
            tensor.mul_(0.99)[:USED] += 0.01
    (folder / "used.txt").write_text(" ".join(map(str, range(USED))))


def peak_of(gigabytes, writers):
    with TemporaryDirectory() as scratch:
        write_pair(Path(scratch), gigabytes, writers)
        line = [sys.executable, "-m", "gradaudit", "diff", "before", "after"]
        process = subprocess.Popen(
            [*line, "--used-tokens", "used.txt"], cwd=scratch, stdout=subprocess.DEVNULL
        )
        peak = 0
        while process.poll() is None:
            peak = max(peak, peak_megabytes(process.pid))
            time.sleep(0.02)
        assert process.returncode == 0, "the honest pair should be consistent"
        return peak


def main():
    print(f"| Format | Peak MB at {SMALL} GB | At {LARGE} GB | Ratio |\n|---|---|---|---|")
    ratios = []
    for name, writers in FORMATS.items():
        small, large = peak_of(SMALL, writers), peak_of(LARGE, writers)
        ratios.append(large / small)
        print(f"| {name} | {small} | {large} | {ratios[-1]:.2f} |", flush=True)
    sys.exit("the memory is not flat" if max(ratios) > MOST_GROWTH else 0)


if __name__ == "__main__":
    main()
