"""The MNIST digits of Yann LeCun, Corinna Cortes and Christopher Burges, verified."""

import gzip
import hashlib
import os
import urllib.request
import zlib
from pathlib import Path

import torch
from torch import Tensor

from gradaudit.lab.results import progress
from gradaudit.report.errors import UsageError

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
# Of the decompressed files, since mirrors compress them differently.
CHECKSUMS = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


def load(folder: Path | None) -> list[Tensor]:
    """Training images and labels, then test images and labels."""
    if folder is None:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(cache) / "gradaudit" / "mnist"
        _download_missing(folder)
    files = {name: _find(folder, name) for name in CHECKSUMS}
    return [_parse(_verified(path.read_bytes(), name, path)) for name, path in files.items()]


def _download_missing(folder: Path) -> None:
    missing = [name for name in CHECKSUMS if not (folder / f"{name}.gz").is_file()]
    for name in progress(missing, "downloading MNIST"):
        url = f"{MIRROR}/{name}.gz"
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
            _verified(content, name, url)
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f"{name}.{os.getpid()}.part"
            draft.write_bytes(content)
            draft.replace(folder / f"{name}.gz")
        except OSError as error:
            raise UsageError(
                f"cannot fetch {url} ({error}); give the files with --data DIR"
            ) from None


def _find(folder: Path, name: str) -> Path:
    for place in (folder, folder / "raw", folder / "MNIST" / "raw"):
        for spelling in (name, name.replace("-idx", ".idx")):
            for path in (place / f"{spelling}.gz", place / spelling):
                if path.is_file():
                    return path
    raise UsageError(f"there is no {name} or {name}.gz in {folder}")


def _verified(content: bytes, name: str, source: object) -> bytes:
    try:
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{source} is damaged ({error}); fetch it again") from None
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != CHECKSUMS[name]:
        raise UsageError(f"{source} does not have the checksum of MNIST's {name}; fetch it again")
    return content


def _parse(content: bytes) -> Tensor:
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[n : n + 4]) for n in range(4, start, 4)]
    return torch.frombuffer(bytearray(content[start:]), dtype=torch.uint8).view(shape)
