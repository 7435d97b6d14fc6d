"""The command that compares two checkpoints."""

from pathlib import Path
from typing import Annotated

import typer

from gradaudit.cli.outcome import (
    HtmlOption,
    JsonOption,
    Outputs,
    SarifOption,
    StrictOption,
    clear_errors,
    exit_status,
)


def diff(
    before: Annotated[Path, typer.Argument(help="A weights file, a model folder or an adapter.")],
    after: Annotated[Path, typer.Argument(help="The same model after training.")],
    used_tokens: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The token ids that training used.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Training data: text, JSON Lines or CSV. May repeat."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Hugging Face name or folder.")
    ] = None,
    json: JsonOption = None,
    html: HtmlOption = None,
    sarif: SarifOption = None,
    strict: StrictOption = False,
) -> None:
    """Show what moved between two checkpoints, and flag rows that moved without data."""
    with clear_errors():
        inside = [
            file for folder in (before, after) if folder.is_dir() for file in folder.iterdir()
        ]
        models = [file for file in inside if "config" in file.name or "index" in file.name]
        outputs = Outputs(json, html, [before, after, used_tokens, *models, *(data or ())], sarif)
        from gradaudit.diffing.comparison import compare
        from gradaudit.diffing.tokens import gather_tokens

        result = compare(before, after, gather_tokens(used_tokens, data or [], tokenizer))
        outputs.deliver(result)
    raise typer.Exit(exit_status(result, strict))
