"""Runs the manual's ``sh`` examples, with files of the names that they assume.

The signing commands are in ``tests/verifying/test_scenario.py``.
"""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.fixtures.on_ranks.launch import ENVIRONMENT
from tests.support import ROOT, blocks

COMMANDS = [
    line
    for page in sorted((ROOT / "docs").glob("*.md"))
    for block in blocks(page)
    for line in block.text.splitlines()
    if block.language == "sh" and line.startswith("gradaudit ")
]
TRAIN = """
import argparse, os
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--accumulate", type=int, default=1)
options = parser.parse_args()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
if ranks > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.randn(5, options.batch * options.accumulate * ranks, 8):
    optimizer.zero_grad()
    for part in batch.chunk(ranks)[rank].split(options.batch):
        ((model(part) - part[:, :1]).square().mean() / options.accumulate).backward()
    optimizer.step()
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
"""


def save_a_tuned_model(folder, name):
    import transformers as hf

    model = hf.AutoModel.from_pretrained(name)
    model.transformer.layer[0].ffn.lin1.weight.data.mul_(1.001)
    model.save_pretrained(folder / "tuned")
    hf.AutoTokenizer.from_pretrained(name).save_pretrained(folder / "tuned")
    (folder / "train.jsonl").write_text('{"text": "a fine film"}\n')


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_command(line, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "sweep.sh").write_text("python train.py --batch 4 && python train.py --batch 8\n")
    for name in ("old-venv", "new-venv"):
        (tmp_path / name).symlink_to(sys.prefix)
    if line.startswith("gradaudit diff"):
        save_a_tuned_model(tmp_path, line.split()[2])
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | ENVIRONMENT | {"PATH": path}, "timeout": 300}
    result = subprocess.run(line, shell=True, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "\nconsistent: " in f"\n{result.stdout}\n{result.stderr}"
