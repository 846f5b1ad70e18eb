"""The splits as chat messages with pictures, in the `imagefolder` layout of Hugging Face's datasets."""

import json
from collections.abc import Sequence
from pathlib import Path

from smart_solver.chat.conversation import Message, as_text
from smart_solver.config import Devices, Settings
from smart_solver.pipeline.job import prepare, start_solver
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.files import atomic_folder, require_new_folder, user_path, write_atomically
from smart_solver.runtime.prefetch import ahead
from smart_solver.runtime.progress import progress_bar

SPLITS = ("train", "validation", "test")


def export_messages(settings: Settings, out: str | Path, devices: Devices = "asked") -> dict[str, int]:
    """Writes what a `finetune` preset would train on, and its held-out puzzles. Returns each split's size."""
    require_new_folder(out := user_path(out))
    job = prepare(settings, None, devices, will_answer=False)
    with start_solver(Run(out), job.settings, devices, job.keys, *job.splits) as solver:
        solver.conversations([], is_training=False)  # A solver that has none says so before any caption is written.
        solver.features.fill()
        splits = {name: puzzles for name, puzzles in zip(SPLITS, job.splits, strict=True) if puzzles}
        found = {name: solver.conversations(puzzles, name == "train") for name, puzzles in splits.items()}
        if solver.machine.ranks.is_lead:
            with atomic_folder(out) as folder:
                for name, puzzles in splits.items():
                    _write_split(folder / name, puzzles, found[name])
        solver.machine.ranks.barrier()
    return {name: len(puzzles) for name, puzzles in splits.items()}


def _write_split(folder: Path, puzzles: Sequence[Puzzle], conversations: Sequence[Sequence[Message]]) -> None:
    """Each picture is saved once, as the model is shown it. `datasets` turns `file_names` into `images`."""
    folder.mkdir()
    pictures = {f"{said.picture_key}.png": said.picture for each in conversations for said in each if said.picture}
    with progress_bar(f"Writing the {folder.name} split", len(pictures), "pictures") as bar:
        for _ in ahead(lambda name: pictures[name]().save(folder / name), list(pictures)):
            bar.update()
    rows = [
        {
            "id": puzzle.id,
            "source": puzzle.source,
            "file_names": [f"{said.picture_key}.png" for said in messages if said.picture],
            "messages": [{"role": said.role, "content": as_text(said.text)} for said in messages],
        }
        for puzzle, messages in zip(puzzles, conversations, strict=True)
    ]
    write_atomically(folder / "metadata.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
