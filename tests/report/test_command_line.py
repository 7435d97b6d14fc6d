"""A report keeps the program, the script and the names of options, and no value."""

import shlex
from pathlib import Path

import pytest

from gradaudit.report.command_line import without_attached_values, without_values


@pytest.fixture(autouse=True)
def _beside_scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "train.sh", "config.py"):
        Path(name).touch()


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("train.py --lr 3e-4 --fp16 --hfToken S", "train.py --lr *** --fp16 --hfToken ***"),
        ("train.py --storage=postgresql://me:S@host/db", "train.py --storage=***"),
        ("train.py --override=hub.token=S S", "train.py --override=*** ***"),
        ("""train.py --config '{"token": "S"}'""", "train.py --config ***"),
        ("train.py --opts HUB.TOKEN S S=S", "train.py --opts *** *** ***"),
        (
            "train.py hub.token=S +seed=1 S== https://h/?t=S",
            "train.py hub.token=*** +seed=*** *** ***",
        ),
        ("train.py -pS -k S -t=S -1 '--key S' --key:S", "train.py -p*** -k *** -t=*** *** *** ***"),
        ("train.py --config config.py -m json", "train.py --config *** -m ***"),
        ("bash -c 'bash train.sh --token S'", "bash -c ***"),
        ("env TOKEN=S bash train.sh -- S", "env TOKEN=*** *** train.sh -- ***"),
        (
            "torchrun --nnodes 2 --standalone train.py S",
            "torchrun --nnodes *** --standalone train.py ***",
        ),
        ("-m absent.train --config config.py", "-m absent.train --config ***"),
        ("python -m json.tool S", "python -m json.tool ***"),
        ("launch -m hunter2 --key S.py", "launch -m *** --key ***"),
        ("", ""),
    ],
)
def test_no_value_is_kept(given, shown):
    assert without_values(shlex.split(given)) == shown.split()


@pytest.mark.parametrize(
    ("word", "shown"),
    [
        ("TOKEN=S", "TOKEN=***"),
        ("python train.py --token S", "python train.py ***"),
        ("my run-1.py", "my run-1.py"),
    ],
)
def test_a_word_that_is_no_program(word, shown):
    assert without_attached_values(word) == shown
