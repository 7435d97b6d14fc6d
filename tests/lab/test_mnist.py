"""The real loader and training loop, on a tiny data set in MNIST's format."""

import gzip
import hashlib
import json

import pytest
import torch

from gradaudit import UsageError
from gradaudit.lab import mnist_data
from tests.lab.test_experiments import lab


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    folder = tmp_path / "mirror"
    folder.mkdir()
    for name in mnist_data.CHECKSUMS:
        shape = (130, 28, 28) if "images" in name else (130,)
        header = bytes([0, 0, 8, len(shape)]) + b"".join(n.to_bytes(4) for n in shape)
        content = header + bytes(torch.randint(10, shape).flatten().tolist())
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
        monkeypatch.setitem(mnist_data.CHECKSUMS, name, hashlib.md5(content).hexdigest())
    monkeypatch.setattr(mnist_data, "MIRROR", folder.as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


@pytest.mark.default_device_is_the_host
def test_a_short_run_keeps_its_cells_and_fails_the_accuracy_claim(mirror, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab-mnist.png").write_text("the user's own")
    assert lab("mnist", "--data", mirror, "--json", "out.json").exit_code == 1
    saved = json.loads((tmp_path / "out.json").read_text())
    figures = [saved[key] for key in ("parameters", "steps", "cell_errors", "max_aux_loss")]
    assert figures == [1_630_090, 10, 0, 0]
    assert max(saved["accuracy"], saved["baseline_accuracy"]) < 0.5
    assert saved["audit"]["findings"][0]["parameters"] == ["fc1.weight"]
    assert (tmp_path / "lab-mnist-1.png").read_bytes().startswith(b"\x89PNG")


def test_a_download_is_cached(mirror):
    first = mnist_data.load(None)
    mirror.rename(mirror.with_name("gone"))
    assert all(map(torch.equal, first, mnist_data.load(None)))
    assert first[0].shape == (130, 28, 28)


@pytest.mark.parametrize(
    ("content", "message"), [(b"<html>", "checksum"), (b"\x1f\x8b\x08", "damaged")]
)
def test_a_bad_download_is_refused_and_not_kept(mirror, tmp_path, content, message):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        mnist_data.load(None)
    assert not list(tmp_path.glob("cache/**/*.gz"))


def test_missing_files_are_named(tmp_path):
    with pytest.raises(UsageError, match="there is no train-images"):
        mnist_data.load(tmp_path)
