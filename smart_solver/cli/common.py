"""The arguments that commands share, and how a command ends."""

import atexit
import gc
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from tqdm.contrib.logging import logging_redirect_tqdm
from typer import Argument, Option

from smart_solver.cli.display import show_problems
from smart_solver.config import Scheme
from smart_solver.errors import InputError, StageError
from smart_solver.runs import COMMAND
from smart_solver.runtime.processes import is_lead, leave_peers
from smart_solver.unused import without_secrets

PATH_HELP = "A SMART-101 folder, a challenge JSON file, a CSV or xlsx file, an imported folder, or a folder of photos."
Config = Annotated[str, Argument(help="A preset (demo, small, paper, enigma, reasoner and more) or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, as in data.path=PATH.")]
RunFolder = Annotated[Path, Argument(help="A run's folder, or a preset that needs no training.")]
NewRun = Annotated[Path | None, Option(help="The run's folder.", show_default="checkpoints/CONFIG")]
Data = Annotated[Path, Option(help=PATH_HELP)]
Out = Annotated[Path, Option(help="The file to write.")]
NewFolder = Annotated[Path, Option(help="A new folder.")]
Split = Annotated[str | None, Option(help="train, val, test, all, or an imported set's own.", show_default="test")]
SchemeOption = Annotated[Scheme, Option(help="How the puzzles are split.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # It would list its uncollected objects as leaks, in 27 lines.
        gc.freeze()


@contextmanager
def stage(every_problem: bool = False) -> Iterator[None]:
    """Sends progress to standard error, and turns what a user can act on into a message and an exit code."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # Batches of many lengths fragment a card.
    gc.set_threshold(50_000)  # The collector would walk all that torch imports many times over.
    atexit.register(_skip_last_collection)
    log = logging.getLogger("smart_solver")
    log.setLevel(logging.INFO if is_lead() else logging.WARNING)
    log.handlers = [logging.StreamHandler()]
    program = Path(sys.argv[0]).name
    words = ["smart-solver" if program == "__main__.py" else program, *map(without_secrets, sys.argv[1:])]
    command = COMMAND.set(shlex.join(words))
    try:
        with logging_redirect_tqdm([log]):  # Log lines go above a bar, and not through it.
            yield
    except InputError as error:
        show_problems(error.problems, every_problem)
        leave_peers(2)
        raise typer.Exit(2) from None
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except (StageError, OSError) as error:
        show_problems([str(error)], every=True)
        leave_peers(1)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        leave_peers(130)
        raise
    finally:
        log.handlers = []
        COMMAND.reset(command)


def default_run(config: str) -> Path:
    return Path("checkpoints") / Path(config).stem
