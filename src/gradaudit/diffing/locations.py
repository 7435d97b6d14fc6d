"""Finds the files of a checkpoint, in a folder or on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any

from gradaudit.report.errors import UsageError
from gradaudit.report.text_files import read_json

# In the order in which transformers chooses, so that a stale index or an old file never wins.
_STANDARD_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# These, with a variant such as fp16, belong to the configuration and tokenizer beside them.
_OF_A_MODEL_FOLDER = re.compile(
    r"(model|adapter_model)(\.\w+)?\.safetensors|(pytorch|adapter)_model(\.\w+)?\.bin"
    r"|(model\.safetensors|pytorch_model\.bin)\.index(\.\w+)?\.json"
)
_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
_WEIGHTS = re.compile(r".*(\.safetensors|\.pth?|\.ckpt|model(\.\w+)?\.bin)")
_HUB_NAME = re.compile(r"(\w[\w.-]*)(/\w[\w.-]*)?(@[\w./-]+)?")
_HUB_SETTINGS = (
    *("config.json", "adapter_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model"),
)


def local_path(source: str | os.PathLike[str]) -> Path:
    """A name such as ``org/model`` or ``org/model@revision`` is downloaded, unless it is a path."""
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if match is None or os.path.lexists(match[1]) or os.path.lexists(source):
        return Path(source)
    if _WEIGHTS.fullmatch(match[0]) or _INDEX.fullmatch(match[0]):
        return Path(source)
    return _downloaded(match[0])


def weights_in(folder: Path) -> Path:
    """The one file that holds the weights, or lists their shards."""
    for name in _STANDARD_FILES:
        if (folder / name).is_file():
            return folder / name
    try:
        files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    indexes = [path for path in files if is_index(path)]
    shards = {shard for index in indexes for shard in shards_of(index).values()}
    found = indexes + [p for p in files if _WEIGHTS.fullmatch(p.name) and p not in shards]
    # A trainer leaves optimizer.pt and the like beside the model.
    found = [path for path in found if belongs_to_its_folder(path)] or found
    if not found:
        raise UsageError(f"{folder} holds no weights")
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:4])
        raise UsageError(f"{folder} holds several weight files ({names}); name one")
    return found[0]


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def belongs_to_its_folder(path: Path) -> bool:
    """Beside a file of any other name, a configuration may be that of anything."""
    return bool(_OF_A_MODEL_FOLDER.fullmatch(path.name))


def shards_of(index: Path) -> dict[str, Path]:
    """The file of each tensor."""
    places = read_settings(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise UsageError(f"{index} is missing, or has no weight_map")
    for file in set(places.values()):
        if Path(file).name != file or not file.isprintable():
            raise UsageError(f"{index} names a shard outside its folder: {file}")
    return {name: index.parent / file for name, file in places.items()}


def read_settings(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    content = read_json(path) if path.is_file() else {}
    if not isinstance(content, dict):
        raise UsageError(f"{path} should hold a JSON object")
    return content


def _downloaded(name: str) -> Path:
    """File by file, as transformers does: so its cache serves, and one format is fetched."""
    absent = f"cannot read {name}: there is no such file or folder"
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise UsageError(f"{absent}, and a Hub name needs the extra huggingface") from None
    repository, _, revision = name.partition("@")

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, file, revision=revision or None))
        except errors.EntryNotFoundError:  # on the Hub, or offline in the cache
            return None
        except Exception as error:
            why = " ".join(str(error).split())
            raise UsageError(f"{absent}, and the Hub did not give such a model: {why}") from None

    weights = next(filter(None, map(fetch, _STANDARD_FILES)), None)
    if weights is None:
        raise UsageError(f"{absent}, and the Hub is out of reach or has no weights of that name")
    shards = {shard.name for shard in shards_of(weights).values()} if is_index(weights) else ()
    for file in (*sorted(shards), *_HUB_SETTINGS):
        fetch(file)
    return weights
