"""Reports as JSON, and files written without losing what was there."""

import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from gradaudit.report.busy_files import retry_while_busy
from gradaudit.report.errors import UsageError
from gradaudit.report.home_folder import with_placeholder, without_placeholder
from gradaudit.report.report import Report, Verdict
from gradaudit.report.text_files import parse_json, read_json
from gradaudit.report.unchecked import UncheckedDetails, UncheckedItem, as_item

FORMAT_VERSION = 1
_DETAILS = "unchecked_details"  # the fields of each item of "unchecked", in the same order
# Left out while empty, so that a report without them is written back as it was read.
_OPTIONAL_KEYS = (
    *("relative_error", "on_operator", "outputs", "condition", "run", "refused", "origin"),
    *("term_is_zero", "module", "qualname", "cell", "differences"),
    *("timeline", "captures", "provenance"),
)
_OWN_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/self/fd/\d+")


def encode(report: Report) -> str:
    document: dict[str, Any] = {"format_version": FORMAT_VERSION, "verdict": report.verdict}
    document |= msgspec.to_builtins(replace(report, unchecked=list(map(str, report.unchecked))))
    if any(isinstance(item, UncheckedItem) for item in report.unchecked):
        details = [as_item(item).details for item in report.unchecked]
        document[_DETAILS] = msgspec.to_builtins(details)
    if report.run is not None:
        document["origin"] = None
    lines = [part.get("location") for part in (*document["findings"], *document["ledger"])]
    lines += [caller for finding in document["findings"] for caller in finding.get("callers", ())]
    for part in (document, document["coverage"], *document["findings"], *filter(None, lines)):
        for key in _OPTIONAL_KEYS:
            if not part.get(key):
                part.pop(key, None)
    # msgspec writes NaN and infinity as null, which keeps the JSON strict.
    compact = msgspec.json.encode(_with_each_text(document, _shareable))
    return msgspec.json.format(compact, indent=0).decode()


def _shareable(text: str) -> str:
    """Hide the home folder, and escape half characters, as in a name in another encoding."""
    return with_placeholder(text).encode(errors="backslashreplace").decode()


def _with_each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): _with_each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_each_text(item, change) for item in value]
    return value


def schema() -> dict[str, Any]:
    """The JSON Schema of the current format, as kept in docs/report.schema.json."""
    (_, details), definitions = msgspec.json.schema_components([Report, list[UncheckedDetails]])
    for definition in definitions.values():  # msgspec's releases differ in these annotations
        definition.pop("description", None)
        for key in definition.get("properties", {}).values():
            key.pop("default", None)
    top = definitions.pop("Report")
    header = {"format_version": {"const": FORMAT_VERSION}, "verdict": {"enum": list(Verdict)}}
    top["properties"] = header | top["properties"] | {_DETAILS: details}
    top["required"] = [*header, "findings"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **top, "$defs": definitions}


def load(source: str | os.PathLike[str]) -> Report:
    if isinstance(source, str) and source.lstrip().startswith("{"):
        return _decode(parse_json(source, "the text"), "the text")
    return _decode(read_json(source), str(source))


def _decode(document: Any, name: str) -> Report:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or "findings" not in document:
        raise UsageError(f"{name} is not a gradaudit report: no format_version or no findings")
    require_version(version, FORMAT_VERSION, name)
    try:
        document = _with_each_text(document, without_placeholder)
        report = msgspec.convert({"origin": None} | document, Report)
        details = msgspec.convert(document.get(_DETAILS, []), list[UncheckedDetails])
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{name} is a damaged report: {error}") from None
    if len(details) == len(report.unchecked):  # else the report is older, or has been edited
        pairs = zip(report.unchecked, details, strict=True)
        report.unchecked = [UncheckedItem(text, **vars(each)) for text, each in pairs]
    for finding in report.findings:
        if any(len(set(map(len, boxes))) > 1 for boxes in finding.regions.values()):
            raise UsageError(f"{name} is a damaged report: a tensor's regions differ in rank")
    return report


def require_version(found: object, known: int, name: object) -> None:
    if found != known:
        raise UsageError(
            f"{name} has format version {found}, and this gradaudit reads version {known}; "
            "upgrade gradaudit"
        )


def require_writable(path: str | os.PathLike[str]) -> None:
    """Fail before the work, not after it."""
    target = Path(path)
    if target.is_dir():
        raise UsageError(f"cannot write {target}: it is a folder")
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {target}: the folder {target.parent} does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise UsageError(f"cannot write {target}: permission denied")


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device, or a name such as /dev/stdout, which may lead to a log."""
    is_special = os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113
    return (is_special and not path.is_dir()) or bool(_OWN_DESCRIPTOR.fullmatch(path.as_posix()))


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace a file in one step, so that an interruption never leaves half of one."""
    target = Path(path)
    if is_stream(target):
        with target.open("ab") as stream:
            stream.write(content)
        return
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        with suppress(OSError):  # the file is new, or its file system has no permissions
            shutil.copymode(target, draft)
        retry_while_busy(lambda: draft.replace(target))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
