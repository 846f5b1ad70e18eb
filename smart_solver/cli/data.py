"""The commands that only read or write puzzles."""

import json
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, Option

from smart_solver import pipeline
from smart_solver.cli.common import PATH_HELP, AsJson, NewFolder, SchemeOption, stage
from smart_solver.cli.display import figure, say, show_table
from smart_solver.data.folder import LEFT_OUT
from smart_solver.data.importers.importer import NAMES, Account
from smart_solver.data.importers.items import Verdict
from smart_solver.data.importers.table import FIELDS
from smart_solver.data.keys import AnswerForm
from smart_solver.errors import InputError
from smart_solver.evaluation.option_leak import OptionLeak

DataPath = Annotated[Path, Argument(help=PATH_HELP)]
FIELD_HELP = f"A table's column for one of {', '.join(FIELDS)}. Give it once for each."


@stage(every_problem=True)
def check(
    path: DataPath,
    scheme: SchemeOption = "puzzle",
    skip_pictures: Annotated[bool, Option("--skip-pictures", help="Do not open the pictures.")] = False,
    as_json: AsJson = False,
    as_list: Annotated[bool, Option("--list", help="Print a line of JSON for each puzzle.")] = False,
) -> None:
    """Read the data and name every problem."""
    if as_json and as_list:
        raise InputError("choose --json or --list, not both")
    puzzles, splits = pipeline.check(path, scheme, pictures=not skip_pictures)
    counts = {"puzzles": len(puzzles)} | {name: len(part) for name, part in splits._asdict().items()}
    if as_list:
        shown = ("id", "question", "options", "answer", "skill", "weight")
        for puzzle in puzzles:
            print(json.dumps({name: getattr(puzzle, name) for name in shown}))
        return
    leak = pipeline.check_options(puzzles)
    if as_json:
        print(json.dumps(counts | ({"option_leak": asdict(leak)} if leak else {})))
        return
    say(f"{len(puzzles):,} puzzles, no problems{' (pictures not opened)' if skip_pictures else ''}.")
    say("The {} scheme: {train:,} train, {val:,} validation, {test:,} test.".format(scheme, **counts))
    roots = {puzzle.root for puzzle in puzzles} - {None}
    tags = {tag for puzzle in puzzles for tag in puzzle.tags}
    if roots or tags:
        say(f"Groups: {len(roots):,}. Tags: {len(tags):,}.")
    if leak:
        show_option_leak(leak)


@stage()
def import_(
    name: Annotated[str, Argument(help=f"One of {', '.join(NAMES)}.")],
    out: NewFolder,
    source: Annotated[str | None, Argument(help="A hub id, a folder or one file.", show_default="its hub id")] = None,
    skip_pictures: Annotated[bool, Option("--skip-pictures", help="Import the text alone.")] = False,
    skip_open: Annotated[bool, Option("--skip-open", help="Leave out the questions that have no options.")] = False,
    field: Annotated[list[str] | None, Option(metavar="OURS=THEIRS", help=FIELD_HELP)] = None,
    answer_form: Annotated[
        AnswerForm | None, Option(help="How a table's answers name an option.", show_default="what fits them")
    ] = None,
    picture_folder: Annotated[
        Path | None, Option(help="Where the pictures' paths start.", show_default="the file's folder")
    ] = None,
) -> None:
    """Turn a known data set, or any table of your own, into a puzzle folder."""
    account = pipeline.import_set(
        name,
        source,
        out,
        not skip_pictures,
        fields=field or (),
        answer_form=answer_form,
        picture_folder=picture_folder,
        open_questions=not skip_open,
    )
    show_import(account, out)


@stage()
def leaks(
    path: DataPath,
    against: Annotated[Path, Option(help="The data whose validation and test puzzles must stay unseen.")],
    scheme: SchemeOption = "puzzle",
    as_json: AsJson = False,
) -> None:
    """List the puzzles that are near-duplicates of held-out ones."""
    found = pipeline.leaks(path, against, scheme)
    if as_json:
        print(json.dumps([{"id": leak.id, "twin": leak.twin, "similarity": leak.similarity} for leak in found]))
        return
    if found:
        rows = [[leak.id, leak.twin, figure(leak.similarity)] for leak in found]
        show_table(["Puzzle", "Near-duplicate of", "Similarity"], rows)
    say(f"{len(found):,} near-duplicates of validation or test puzzles.")


@stage()
def practice(
    out: NewFolder,
    instances: Annotated[int, Option(min=1, max=20_000, help="Puzzles of each skill.")] = 100,
    seed: Annotated[int | None, Option(show_default="a new one")] = None,
) -> None:
    """Draw fresh practice puzzles for the eight skills, with worked solutions."""
    if seed is None:
        seed = secrets.randbits(31)
    pipeline.practice(out, instances, seed)
    say(f"Wrote {instances:,} puzzles of each skill to {out}, with seed {seed}.")
    say("To answer them all, use --split all; to train on them, data.scheme=instance.")


def show_option_leak(leak: OptionLeak) -> None:
    """With the roots that give most away first."""
    say(
        f"\nThe options give answers away. With neither question nor picture, a guess gets {leak.accuracy:.1f}% "
        f"of {leak.puzzles:,} held-out puzzles, where chance is {leak.chance:.1f}%."
    )
    if leak.roots:
        named = ", ".join(f"{root} ({accuracy:.0f}%)" for root, accuracy in leak.roots.items())
        say(f"It is well above chance in {len(leak.roots):,} of the groups: {named}.")
    say("`report RUN --redraw` shows whether a model leans on this, and data.redraw gives fair options.")


def show_import(account: Account, out: Path) -> None:
    """What became of every row."""
    say(f"Licence of {account.source}: {account.licence}")
    verdicts = ["kept", *get_args(Verdict)]
    show_table(["Rows", f"{account.rows.total():,}"], [[name, f"{account.rows[name]:,}"] for name in verdicts])
    for fault in account.faults:
        say(f"Faulty: {fault}")
    splits = ", ".join(f"{count:,} {name}" for name, count in account.splits.items())
    say(f"Wrote {out}{'' if account.pictures else ', without pictures'}: {splits}. {LEFT_OUT} there lists the rest.")
    if account.open_questions:
        say(f"{account.open_questions:,} are open questions, with no options; --skip-open leaves them out.")
    if account.without_answer:
        say(f"{account.without_answer:,} have no answer, so they cannot be scored; see --field answer=COLUMN.")
