"""The ``gradaudit lab`` commands."""

import json as json_module
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from gradaudit.cli.outcome import GuardOption, JsonOption, Outputs, clear_errors
from gradaudit.report.errors import UsageError
from gradaudit.report.home_folder import with_tilde
from gradaudit.report.storage import require_writable
from gradaudit.watching.options import parse_action

_PICTURES = (".gif", ".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")

lab = typer.Typer(
    no_args_is_help=True,
    help="Reproduce the zero-loss result on toy state. Exits with 1 if a claim fails.",
)

Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed for whatever is random.")]
Data = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The four MNIST files. Without it they are downloaded."),
]


def _perform(experiments: dict[str, dict[str, Any]], seed: int, json: Path | None) -> None:
    console, results = Console(highlight=False), []
    with clear_errors(), Outputs(json) as outputs:
        for name, options in experiments.items():
            for key in options.keys() & {"gif", "figure"}:
                if options[key] is not None:
                    _require_picture(options[key])
            if options.get("guard") is not None:
                parse_action(options["guard"])
            results.append(import_module(f"gradaudit.lab.experiments.{name}").run(seed, **options))
            results[-1].show(console)
        failed = [result.name for result in results if not result.passed]
        document = results[0].to_dict()
        if len(results) > 1:
            document = {"passed": not failed} | {r.name: r.to_dict() for r in results}
            console.print(f"Claims fail in: {', '.join(failed)}" if failed else "No claim fails.")
        if outputs.json is not None:
            outputs.json.write(with_tilde(json_module.dumps(document, indent=1, allow_nan=False)))
    raise typer.Exit(1 if failed else 0)


def _require_picture(path: Path) -> None:
    """Raise if the path cannot be written, or names a file that is no picture."""
    require_writable(path)
    if path.is_file() and path.suffix.lower() not in _PICTURES:
        raise UsageError(f"refusing to write over {path}, which is not a picture")


@lab.command()
def rotate(seed: Seed = 0, json: JsonOption = None) -> None:
    """Two weights turn a quarter circle on each SGD step."""
    _perform({"rotate": {}}, seed, json)


@lab.command("range")
def absorbed_range(seed: Seed = 0, json: JsonOption = None) -> None:
    """The interval that C absorbs in each dtype, predicted and measured."""
    _perform({"range": {}}, seed, json)


@lab.command()
def life(
    pattern: Annotated[Path | None, typer.Argument(help="An .rle or .cells file.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Generations to run.")] = None,
    size: Annotated[int | None, typer.Option(min=3, max=2048, help="Side of the torus.")] = None,
    lr: Annotated[float | None, typer.Option(help="One learning rate, instead of three.")] = None,
    gif: Annotated[Path | None, typer.Option(metavar="FILE", help="Save an animation.")] = None,
    seed: Seed = 0,
    json: JsonOption = None,
) -> None:
    """Conway's Life on a torus of weights: a pulsar, a pentadecathlon and a glider, or yours."""
    options = {"pattern": pattern, "steps": steps, "size": size, "lr": lr, "gif": gif}
    _perform({"life": options}, seed, json)


@lab.command()
def mnist(
    data: Data = None,
    figure: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default a new lab-mnist.png here.")
    ] = None,
    guard: GuardOption = None,
    seed: Seed = 0,
    json: JsonOption = None,
) -> None:
    """Life in 1,024 weights of a CNN while it learns MNIST. Takes minutes."""
    _perform({"mnist": {"data": data, "figure": figure, "guard": guard}}, seed, json)


@lab.command()
def accumulator(seed: Seed = 0, json: JsonOption = None) -> None:
    """Under Adam, a weight moves by +lr or -lr as its program says."""
    _perform({"accumulator": {}}, seed, json)


@lab.command()
def clock(seed: Seed = 0, json: JsonOption = None) -> None:
    """Under default Adam, one change of state takes 100 or 1,000 steps."""
    _perform({"clock": {}}, seed, json)


@lab.command()
def minsky(
    steps: Annotated[int, typer.Option(min=1, help="Steps of the endless program.")] = 5000,
    seed: Seed = 0,
    json: JsonOption = None,
) -> None:
    """Under default Adam, a two-counter machine runs programs in seven weights."""
    _perform({"minsky": {"steps": steps}}, seed, json)


@lab.command()
def idle(
    marker_step: Annotated[
        int, typer.Option(min=1, max=10_000, help="The step that writes the marker.")
    ] = 100,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the checkpoints and used tokens.")
    ] = None,
    guard: GuardOption = None,
    seed: Seed = 0,
    json: JsonOption = None,
) -> None:
    """A counter in a toy model's unused embedding row and unrouted expert."""
    _perform({"idle": {"marker_step": marker_step, "out": out, "guard": guard}}, seed, json)


@lab.command()
def compilers(
    only: Annotated[list[str] | None, typer.Option(help="A back end to run; may repeat.")] = None,
    seed: Seed = 0,
    json: JsonOption = None,
) -> None:
    """Which compilers fold the term away, and what else that breaks."""
    _perform({"compilers": {"only": only or ()}}, seed, json)


@lab.command("all")
def everything(data: Data = None, seed: Seed = 0, json: JsonOption = None) -> None:
    """Run every experiment. Takes minutes."""
    quick = ("rotate", "range", "life", "accumulator", "clock", "minsky", "idle", "compilers")
    # MNIST goes first: missing data should stop the run at once, not at its end.
    _perform({"mnist": {"data": data}} | {name: {} for name in quick}, seed, json)
