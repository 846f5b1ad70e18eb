"""The splits as chat messages with pictures, in Parquet files that Hugging Face's datasets and TRL load."""

import io
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

from smart_solver.chat.conversation import Message, as_text
from smart_solver.config import Devices, Settings
from smart_solver.data.experiments import withheld
from smart_solver.errors import InputError
from smart_solver.pipeline.job import load_and_check_job, start_runner
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.files import atomic_folder, require_new_folder
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.runtime.progress import progress_bar

SPLITS = ("train", "validation", "test")
GROUP_ROWS = 100


def export_messages(settings: Settings, out: str | Path, devices: Devices = "configured") -> dict[str, int]:
    """Writes what a `finetune` preset would train on, and its held-out puzzles. Returns each split's size."""
    out = require_new_folder(out)
    if not find_spec("datasets"):
        raise InputError("writing messages needs its package: pip install datasets")
    job = load_and_check_job(settings, None, devices, will_answer=False)
    with start_runner(Run(out), job.settings, devices, job.keys, *job.splits) as runner:
        solver = runner.solver
        solver.conversations([], is_training=False)  # A solver that has none says so before any caption is written.
        solver.features.fill()
        splits = {name: withheld(own, settings.data.show) for name, own in zip(SPLITS, job.splits, strict=True) if own}
        found = {name: solver.conversations(puzzles, name == "train") for name, puzzles in splits.items()}
        if runner.ranks.is_lead:
            with atomic_folder(out) as folder:
                for name, puzzles in splits.items():
                    _write_split(folder / f"{name}.parquet", puzzles, found[name])
        runner.ranks.barrier()
    return {name: len(puzzles) for name, puzzles in splits.items()}


def _write_split(path: Path, puzzles: Sequence[Puzzle], conversations: Sequence[Sequence[Message]]) -> None:
    """The schema's metadata tells `datasets` that the bytes are images."""
    import pyarrow
    from datasets import Features, Image, List, Value
    from pyarrow.parquet import ParquetWriter

    text = Value("string")
    columns = {"id": text, "source": text, "images": List(Image()), "messages": List({"role": text, "content": text})}
    schema = Features(columns).arrow_schema
    rows = prefetch_map(_row, list(zip(puzzles, conversations, strict=True)))
    with ParquetWriter(path, schema) as file, progress_bar(f"Writing {path.name}", len(puzzles), "puzzles") as bar:
        for group in batched(rows, GROUP_ROWS):
            file.write_table(pyarrow.Table.from_pylist(group, schema))
            bar.update(len(group))


def _row(each: tuple[Puzzle, Sequence[Message]]) -> dict[str, Any]:
    """A picture is as the model is shown it. TRL puts it before the text of the user's message."""
    puzzle, messages = each
    images = []
    for picture in (said.picture for said in messages if said.picture):
        png = io.BytesIO()
        picture().save(png, "PNG")
        images.append({"bytes": png.getvalue(), "path": None})
    said = [{"role": message.role, "content": as_text(message.text)} for message in messages]
    return {"id": as_text(puzzle.id), "source": as_text(puzzle.source), "images": images, "messages": said}
