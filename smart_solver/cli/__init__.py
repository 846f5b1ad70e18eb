"""The command line. Each command takes its arguments, calls one function of `pipeline`, and prints the result."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from smart_solver.cli import data, jobs, results, sharing

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"smart-solver {version('smart-solver')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Solves SMART-101 picture puzzles. Try `smart-solver run demo`."""


COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Models": [jobs.run, jobs.rehearse, jobs.caption, jobs.train, jobs.export, jobs.submit, jobs.solve],
    "Results": [results.predict, results.score, results.report, results.compare, results.ablate],
    "Data": [
        *(data.check, data.import_, data.leaks, data.practice),
        *(sharing.export_messages, sharing.export_captions, sharing.import_captions),
    ],
}
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_").replace("_", "-"), rich_help_panel=panel)(command)
