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
    before: Annotated[
        str, typer.Argument(help="A weights file, a model folder, an adapter or a Hub name.")
    ],
    after: Annotated[str, typer.Argument(help="The same model after training.")],
    used_tokens: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The token ids that training used.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Training data: text, JSON, CSV or Parquet. May repeat."),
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
    inputs = [used_tokens, Path(before), Path(after), *(data or ())]
    with clear_errors(), Outputs(json, html, inputs, sarif) as outputs:
        from gradaudit.diffing.comparison import compare
        from gradaudit.diffing.tokens import gather_tokens

        result = compare(before, after, gather_tokens(used_tokens, data or [], tokenizer))
        outputs.deliver(result)
    raise typer.Exit(exit_status(result, strict))
