"""Which tokens a training run used: from a list of ids, or from its data and tokenizer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.data_files import records
from gradaudit.diffing.examples import Chat, Piece, pieces_of
from gradaudit.diffing.token_lists import token_ids
from gradaudit.diffing.worker import LimitError, StepError, Worker
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError

_SAMPLE_CHAT = [{"role": role, "content": ""} for role in ("system", "user", "assistant", "user")]
_DOCUMENT_SEPARATORS = ("\n", "\n\n")


@dataclass
class Tokens:
    used: set[int] = field(default_factory=set)
    special: set[int] = field(default_factory=set)  # a trainer may add these by itself
    sources: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def gather_tokens(listed: Path | None, data: Sequence[Path], tokenizer_name: str | None) -> Tokens:
    if data and tokenizer_name is None:
        raise UsageError("--data needs --tokenizer, to turn it into tokens")
    sources = {
        "used tokens": listed,
        "data": ", ".join(map(str, data)),
        "tokenizer": tokenizer_name,
    }
    tokens = Tokens(token_ids(listed), sources={k: str(v) for k, v in sources.items() if v})
    if tokenizer_name is None:
        return tokens
    with _renderer(tokenizer_name) as renderer:
        encoder = _Encoder(_load_tokenizer(tokenizer_name), renderer)
        tokens.special = encoder.added_by_trainers()
        for path in data:
            tokens.used |= _tokens_in(path, encoder)
            tokens.notes += [
                f"{count:,} chats in {path} count without a template's tokens, since {why}"
                for why, count in encoder.unrendered.most_common(1)
            ]
    return tokens


def special_tokens(checkpoint: Checkpoint, tokens: Tokens, notes: list[str]) -> set[int]:
    """Those that a checkpoint's own configuration and tokenizer name."""
    ids: set[int] = set()
    # A model of text and images has a configuration for each.
    for config in (checkpoint.config, *checkpoint.config.values()):
        for key, value in config.items() if isinstance(config, dict) else ():
            if key.endswith(("_token_id", "_token_index")):
                ids.update(n for n in (value if isinstance(value, list) else [value]) if _is_id(n))
    folder = checkpoint.folder
    if folder is None or not (folder / "tokenizer_config.json").is_file():
        return ids
    if "tokenizer" in tokens.sources and Path(tokens.sources["tokenizer"]) == folder:
        return ids
    try:
        tokenizer = _load_tokenizer(str(folder))
    except UsageError as error:
        notes.append(f"chat-template tokens are not known: {error}")
        return ids
    with _renderer(str(folder)) as renderer:
        return ids | _Encoder(tokenizer, renderer).added_by_trainers()


def _is_id(value: object) -> bool:
    return type(value) is int and value >= 0


def _load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UsageError("a tokenizer needs transformers, from the extra huggingface") from None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer {name}: {error}") from None


def _renderer(name: str) -> Worker:
    function, what = "gradaudit.diffing.templates:render", f"the chat template of {name}"
    return Worker(function, what, thresholds.SECONDS_FOR_A_WORKER, without=["torch"])


class _Encoder:
    """Gathers the ids of texts and chats, in batches of a bounded size."""

    def __init__(self, tokenizer: Any, renderer: Worker) -> None:
        self._tokenizer, self._renderer = tokenizer, renderer
        self._ids: set[int] = set()
        self._waiting: set[str] = set()
        self._characters = 0
        self.unrendered: Counter[str] = Counter()  # chats, by the reason

    def added_by_trainers(self) -> set[int]:
        # Some templates refuse a system message.
        chats = [_SAMPLE_CHAT, _SAMPLE_CHAT[1:]]
        for piece in (*_DOCUMENT_SEPARATORS, set(self._tokenizer.all_special_ids)):
            self.add(piece)
        for messages in chats:
            self.add(Chat(messages, {"add_generation_prompt": True}))
        return self.take()

    def add(self, piece: Piece) -> None:
        if isinstance(piece, set):
            self._ids |= piece
            return
        for text in _parts(self._rendered(piece) if isinstance(piece, Chat) else piece):
            self._waiting.add(text)
            self._characters += len(text)
            if self._characters > thresholds.CHARACTERS_READ_AT_ONCE:
                self._encode()

    def take(self) -> set[int]:
        """The ids of all that was added since the last call."""
        self._encode()
        ids, self._ids = self._ids, set()
        return ids

    def _rendered(self, chat: Chat) -> str:
        tokenizer, options = self._tokenizer, dict(chat.options)
        try:
            template = tokenizer.get_chat_template(
                options.pop("chat_template", None), options.get("tools")
            )
            options = tokenizer.special_tokens_map | options
            return str(self._renderer.call(template, chat.messages, options))
        except LimitError:
            raise
        except StepError as error:
            self.unrendered[str(error)] += 1
        except ValueError:
            self.unrendered["the tokenizer has no default chat template"] += 1
        return ""

    def _encode(self) -> None:
        if self._waiting:
            batch = self._tokenizer(list(self._waiting), add_special_tokens=False, verbose=False)
            self._ids.update(*batch["input_ids"])
        self._waiting, self._characters = set(), 0


def _parts(text: str) -> Iterator[str]:
    """A long text in parts that overlap, cut before a space if one is near.

    So a token that one cut breaks is whole in the next part.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UsageError(f"it holds {half}, half of a character such as an emoji") from None
    size, overlap, start = thresholds.CHARACTERS_READ_AT_ONCE, thresholds.CHARACTERS_READ_TWICE, 0

    def cut_before(position: int) -> int:
        space = text.rfind(" ", position - overlap, position)
        return position if space < 0 else space

    while len(text) - start > size:
        stop = cut_before(start + size)
        yield text[start:stop]
        start = cut_before(stop - overlap)
    if text:
        yield text[start:]


def _tokens_in(path: Path, encoder: _Encoder) -> set[int]:
    encoder.unrendered.clear()
    for place, record in records(path):
        try:
            for piece in pieces_of(record):
                encoder.add(piece)
        except UsageError as error:
            raise UsageError(f"{path}, {place}: {error}") from None
    if not (ids := encoder.take()):
        raise UsageError(f"{path} holds no text")
    return ids
