"""How a chat model is asked for its choice, and how that is read from its words. Nothing here guesses."""

import re
from collections.abc import Sequence

from smart_solver.evaluation.values import same_value
from smart_solver.puzzle import LETTERS, Puzzle

REASON = "Reason step by step. Then end with one last line of the form `Answer: LETTER`."
DIRECT = "Reply with only one line, of the form `Answer: LETTER`."
ASK_AGAIN = f"Which option is your final choice? {DIRECT}"

THOUGHTS = re.compile(r"^.*</think>|<think>.*$", re.DOTALL)
ANSWER_LINE = re.compile(r"\banswer[*_ ]*(?::|\N{FULLWIDTH COLON}|is\b:?)[*_\s]*(.*)", re.IGNORECASE)
DRESSING = re.compile(r"\\(?:boxed|text|textbf|mathrm)\{([^{}]*)\}")
LABELLED = re.compile(r"(?:[Oo]ption )?(?:\(([A-Z])\)|([A-Z])(?:[.):]|$| (?=[(-])))\s*(.*)")


def labels_of(puzzle: Puzzle) -> Sequence[str]:
    """Options that are letters label themselves. A second set of letters, in another order, would be misread."""
    return puzzle.options if puzzle.has_label_options else LETTERS[: len(puzzle.options)]


def question_for(puzzle: Puzzle, caption: str, instruction: str) -> str:
    if puzzle.has_label_options:
        options = f"Choose one of {', '.join(sorted(puzzle.options))}."
    else:
        options = "\n".join(f"{label}. {option}" for label, option in zip(LETTERS, puzzle.options, strict=False))
    described = caption and f"A description of the picture: {caption}"
    return "\n".join(filter(None, (described, puzzle.context, puzzle.question, options, instruction)))


def read_choice(reply: str, puzzle: Puzzle) -> int | None:
    """From the last `Answer:` outside the model's thoughts, or from a reply that is nothing but a choice."""
    spoken = THOUGHTS.sub("", reply).strip()
    said = spoken
    while found := ANSWER_LINE.search(spoken):
        said, spoken = found[1], spoken[found.start(1) :]
    while DRESSING.search(said):
        said = DRESSING.sub(r"\1", said)
    said, labels = _bare(said), labels_of(puzzle)
    by_value = _by_value(said, puzzle.options)
    if said in labels:
        # `B` beside the options `A`, `x` and `B` could be the second by its letter, or the third by its text.
        is_clear = said not in puzzle.options or puzzle.options.index(said) == labels.index(said)
        return labels.index(said) if is_clear else None
    if by_value is not None:
        return by_value
    if (found := LABELLED.fullmatch(said.upper() if len(said.strip("()")) == 1 else said)) and (found[1] or found[2]) in labels:
        choice, rest = labels.index(found[1] or found[2]), _bare(found[3].strip("-() "))
        named = _by_value(rest, puzzle.options) if rest else None
        is_hedged = re.match(r"(?:or|and|,|/)\s*\(?[A-Z]\b", rest)
        return None if is_hedged or (named is not None and puzzle.options[named] != puzzle.options[choice]) else choice
    return None


def _by_value(said: str, options: Sequence[str]) -> int | None:
    """A repeated option counts as its first."""
    matches = [option for option in options if said and same_value(said, _bare(option))]
    matches = [option for option in matches if _bare(option) == said] or matches
    return options.index(matches[0]) if len(set(matches)) == 1 else None


def _bare(text: str) -> str:
    return text.strip("*_`$ \t").removesuffix(".").strip("*_`$ \t")
