"""A puzzle as T5's tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from smart_solver.errors import InputError
from smart_solver.features.captions import Caption
from smart_solver.puzzle import LETTERS, Detail, Puzzle
from smart_solver.solvers.t5.spelling import Speller

QFORMER_TOKENS = 512
MAX_PUZZLE_TOKENS = 4096
"""For a question with its options, which T5 always reads whole."""

Ids = list[int]


@dataclass(frozen=True)
class Example:
    """`prompt` is for T5 and `question` for a Q-Former. Of `answers`, one for each option, `target` is right."""

    puzzle: Puzzle
    prompt: Ids
    answers: list[Ids]
    target: int = 0
    question: Ids = field(default_factory=list)
    caption_tokens_cut: int = 0
    detail: Detail = Detail.CAPTION
    caption: Caption | None = None

    @property
    def caption_trace(self) -> dict[str, Any]:
        return self.caption.trace | {"caption_tokens_dropped": self.caption_tokens_cut} if self.caption else {}


class Prompter:
    def __init__(self, t5_tokenizer: Any, qformer_tokenizer: Any, prompt_tokens: int) -> None:
        self._t5, self._qformer, self._limit = t5_tokenizer, qformer_tokenizer, prompt_tokens
        self.spell = Speller(t5_tokenizer)
        self.end = [t5_tokenizer.eos_token_id]
        self.letters = [ids + self.end for ids in self.encode(LETTERS)]
        [self._caption_label] = self.encode(["Picture:"])

    def check(self, puzzles: Iterable[Puzzle]) -> None:
        """Refuses over-long puzzles before the work starts, tokenizing only those that could be."""
        for puzzle in puzzles:
            text = " ".join((puzzle.context, puzzle.question, *puzzle.options))
            might_be = len(text) > MAX_PUZZLE_TOKENS // 8 or not text.isascii()
            if might_be and len(self.encode([self.spell(text)])[0]) > MAX_PUZZLE_TOKENS:
                raise InputError(f"puzzle {puzzle.id}: its text is over the limit of {MAX_PUZZLE_TOKENS:,} tokens")

    def read_value(self, example: Example, generated: Ids) -> tuple[str, bool]:
        """The value, in the puzzle's own spelling if it is an option, and whether the token limit cut it."""
        cut = self.end[0] not in generated
        ids = generated if cut else generated[: generated.index(self.end[0]) + 1]
        if example.puzzle.options and ids in example.answers:
            return example.puzzle.options[example.answers.index(ids)], cut
        return self._t5.decode(ids, skip_special_tokens=True).strip(), cut

    def read_text(self, generated: Ids) -> tuple[str, bool]:
        """The text, and whether the token limit cut it."""
        return self._t5.decode(generated, skip_special_tokens=True).strip(), self.end[0] not in generated

    def framed(
        self,
        instruction: str,
        puzzles: Sequence[Puzzle],
        captions: Sequence[str],
        tails: list[Ids],
        answers: list[list[Ids]],
    ) -> list[Example]:
        """Instruction, caption, and then each of `tails`. To fit `solver.prompt_tokens`, only the caption is cut."""
        [head] = self.encode([instruction])
        examples = []
        described = self.encode([self.spell(caption) for caption in captions])
        for puzzle, caption, tail, own in zip(puzzles, described, tails, answers, strict=True):
            kept = caption[: max(0, self._limit - len(head) - len(self._caption_label) - len(tail) - 1)]
            prompt = head + (self._caption_label + kept if kept else []) + tail + self.end
            examples.append(
                Example(puzzle, prompt, own, puzzle.answer or 0, caption_tokens_cut=len(caption) - len(kept))
            )
        return examples

    def ask(self, puzzle: Puzzle, options: Sequence[str]) -> str:
        """The question, with these options after their letters."""
        listed = " ".join(f"({letter}) {option}" for letter, option in zip(LETTERS, options, strict=False))
        question = self.spell(f"{puzzle.context} {puzzle.question}")
        return f"Question: {question} Options: {listed}" if listed else f"Question: {question}"

    def options(self, puzzle: Puzzle) -> tuple[list[str], list[Ids]]:
        """The options as T5 reads and writes them. Two that differ never come to the same tokens."""
        texts = [self.spell(option) for option in puzzle.options]
        encoded = self.encode(texts) if texts else []
        for index, option in enumerate(puzzle.options):
            first = puzzle.options.index(option)
            if first < index:
                texts[index], encoded[index] = texts[first], encoded[first]
                continue
            while encoded[index] in encoded[:index]:
                texts[index] += f" ({LETTERS[index]})"
                [encoded[index]] = self.encode([texts[index]])
        return texts, [ids + self.end for ids in encoded]

    def questions(self, puzzles: Sequence[Puzzle]) -> list[Ids]:
        """For the Q-Former, within its limit."""
        texts = [self.spell(puzzle.question) for puzzle in puzzles]
        # Cut here, not by the tokenizer, whose truncation is a setting shared between threads.
        encoded = self._qformer(texts, split_special_tokens=True, verbose=False).input_ids
        return [ids[:-1][: QFORMER_TOKENS - 1] + ids[-1:] for ids in encoded]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """With no end token. A text from a user or a model must have been through `spell`."""
        encoded: list[Ids] = self._t5(list(texts), add_special_tokens=False, verbose=False).input_ids
        return encoded
