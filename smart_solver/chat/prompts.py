"""How a puzzle is put to a chat model."""

import re
from collections.abc import Sequence

from smart_solver.puzzle import Puzzle

TEMPLATE = "{caption}\n{context}\n{question}\n{options}\n{instruction}"
PLACEHOLDERS = ("caption", "context", "question", "options", "instruction")
PLACEHOLDER = re.compile(rf"\{{({'|'.join(PLACEHOLDERS)})\}}")


def instruction_for(puzzle: Puzzle, reasons: bool) -> str:
    """What to write: steps and then the answer, or the answer alone."""
    form = f"`Answer: {'LETTER' if puzzle.options else 'ANSWER'}`"
    if reasons:
        return f"Reason step by step. Then end with one last line of the form {form}."
    return f"Reply with only one line, of the form {form}."


def prompt_for(
    puzzle: Puzzle, labels: Sequence[str], instruction: str, caption: str = "", template: str | None = None
) -> str:
    """Fills the template once, so braces in a puzzle or in LaTeX stay text. A line that is left empty is dropped."""
    if puzzle.has_label_options:
        options = f"Choose one of {', '.join(sorted(puzzle.options))}."
    else:
        options = "\n".join(f"{label}. {option}" for label, option in zip(labels, puzzle.options, strict=False))
    parts = {
        "caption": caption and f"A description of the picture: {caption}",
        "context": puzzle.context,
        "question": puzzle.question,
        "options": options,
        "instruction": instruction,
    }
    lines = ((line, PLACEHOLDER.sub(lambda name: parts[name[1]], line)) for line in (template or TEMPLATE).split("\n"))
    return "\n".join(filled for line, filled in lines if filled or not line)
