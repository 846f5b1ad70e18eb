"""Reading a chat model's choice, or its open answer, from its words. Nothing here guesses."""

import re
from collections.abc import Sequence

from smart_solver.evaluation.naming import LABELLED, REASONS, RETRACTION, OptionMatcher, Unread, said_in
from smart_solver.evaluation.notation import POWER
from smart_solver.evaluation.statements import Statement, find_statements
from smart_solver.evaluation.thoughts import split_thoughts
from smart_solver.evaluation.values import number_in, same_value
from smart_solver.puzzle import LETTERS, Puzzle

JOINED = re.compile(r"[\W_]*(?:(?:text|mathrm|q?quad|or|and|或|和)[\W_]+)*(?:boxed|fbox)\W*")
"""What lies between two boxes that are given as one answer."""
OR_ANOTHER = re.compile(r"\W*(?:text\W*)?(?:or|and)\W+[A-Z]\W*$")
NOT_PROSE = re.compile(r"[-+(\[]?\.?\d|\\|\(?[A-Z]\b|(?i:not|none|n?either|unclear|unknown|uncertain)\b")
DENIAL = re.compile(r"(?i:not|none|neither|unclear|unknown|uncertain|I (?:can|do|am))")
CONTROL_TOKEN = re.compile(r"</?s>|<(?:eos|pad|end_of_\w+)>|<[|\uff5c](?!\w+_of_box)[\w▁]+[|\uff5c]>")
"""Some tools leave these in a reply. GLM's box tokens mark its answer, so they stay."""
PLACEHOLDERS = ("", "ANSWER", "LETTER")
"""A weak model repeats the prompt's."""


def labels_of(puzzle: Puzzle) -> Sequence[str]:
    """Options that are letters label themselves. Where only some are, the labels keep clear of those letters."""
    if puzzle.has_label_options:
        return puzzle.options
    has_letter = any(re.fullmatch("[A-Z]", option) for option in puzzle.options)
    taken = set(re.findall(r"\b[A-Z]\b", " ".join(puzzle.options))) if has_letter else set()
    clear = [letter for letter in ("PQRSTUVWXYZ" if has_letter else LETTERS) if letter not in taken]
    return (clear if len(clear) >= len(puzzle.options) else LETTERS)[: len(puzzle.options)]


def read_choice(
    reply: str, puzzle: Puzzle, pattern: str | None = None, labels: Sequence[str] | None = None
) -> int | Unread:
    """The option that the reply's last statement names, by its label or its text; or why that is in doubt.

    With a `pattern`, the statement is its last match, or that match's first group. `labels` are those that the model
    was shown: by default `labels_of` the puzzle, while others' prompts have `LETTERS`.
    """
    spoken, left_open = _spoken(reply)
    options = OptionMatcher(puzzle.options, labels or labels_of(puzzle))
    if pattern:
        statement = _last_match(pattern, spoken)
        choice = _first(options.named(statement), Unread.NO_OPTION) if statement else Unread.NO_VERDICT
    else:
        choice = _choice_in(spoken, options)
    return Unread.STILL_THINKING if left_open and choice is Unread.NO_VERDICT else choice


def read_open_answer(reply: str, pattern: str | None = None) -> tuple[str | None, Unread | None]:
    """The text of the reply's last statement, or of a reply that is only a value; or else why there is none."""
    spoken, left_open = _spoken(reply)
    if pattern:
        text = _last_match(pattern, spoken)
    elif statements := [each for each in find_statements(spoken) if _is_meant(each) or _is_value(each.text)]:
        text = REASONS.split(statements[-1].text)[0]
        if RETRACTION.search(spoken, statements[-1].start + len(text)):
            return None, Unread.TAKEN_BACK
        if _are_joined(statements, spoken) and not same_value(statements[-2].text, text):
            return None, Unread.SEVERAL
    else:
        text = spoken if _is_value(spoken) else ""
    answer = _trimmed(text)
    if answer in PLACEHOLDERS:
        return None, Unread.STILL_THINKING if left_open else Unread.NO_VERDICT
    return answer, None


def deciding_token(tokens: Sequence[str], labels: Sequence[str]) -> int | None:
    """Which of a reply's tokens is the label that it chose: the one whose change would change the choice."""
    puzzle = Puzzle(source="", id="", group="", question="", options=tuple(labels))
    choice = read_choice("".join(tokens), puzzle)
    if isinstance(choice, Unread):
        return None
    label = labels[choice]
    other = labels[choice - 1]
    positions = [at for at, token in enumerate(tokens) if label_in(token) == label]
    for at in reversed(positions[-3:]):
        changed = "".join([*tokens[:at], tokens[at].replace(label, other), *tokens[at + 1 :]])
        if read_choice(changed, puzzle) == labels.index(other):
            return at
    return None


def label_in(token: str) -> str:
    """A token without the spaces and punctuation that a tokenizer may join to a letter."""
    return re.sub(r"^[\W_]+|[\W_]+$", "", token)


def _spoken(reply: str) -> tuple[str, bool]:
    """What is said outside the thoughts, and whether those are left open."""
    spoken, _, left_open = split_thoughts(reply)
    return CONTROL_TOKEN.sub("", spoken).strip(), left_open


def _choice_in(spoken: str, options: OptionMatcher) -> int | Unread:
    whole = None if "\n" in spoken else options.alone(said_in(spoken))
    if isinstance(whole, int):
        return whole
    statements = find_statements(spoken)
    while statements:
        is_joined = _are_joined(statements, spoken)
        statement = statements.pop()
        choice = options.named(statement.text)
        later = spoken[statement.end :]
        if is_joined and options.named(statements[-1].text) != choice:
            return Unread.SEVERAL
        if OR_ANOTHER.match(later.partition("\n")[0][:80]):
            return Unread.SEVERAL
        if isinstance(choice, int):
            if _starts_a_list(statement, later, options):
                return _first(_from_last_line(statement.text + later, options), Unread.SEVERAL)
            corrected = _from_last_line(later, options, bare=True)
            return _first(corrected, Unread.TAKEN_BACK if options.retracts(later, choice) else choice)
        if statements and _shares_sentence(statements[-1], statement, spoken):
            continue
        if choice is Unread.SEVERAL or _is_meant(statement):
            return _first(
                _from_last_line(later, options), choice or _why_not(statement.text, has_earlier=bool(statements))
            )
    return _without_statement(spoken, options)


def _without_statement(spoken: str, options: OptionMatcher) -> int | Unread:
    only = options.whole(spoken) if "\n" in spoken else options.named(spoken)
    if isinstance(only, int) or only is Unread.SEVERAL:
        return only
    last = _from_last_line(spoken, options)
    if last is not None:
        return last
    if len(list(filter(LABELLED.match, _last_lines(spoken)))) > 1:
        return Unread.SEVERAL
    said = said_in(spoken)
    is_value = number_in(said) is not None or said in LETTERS
    return Unread.NO_OPTION if is_value or only is Unread.NO_OPTION else Unread.NO_VERDICT


def _why_not(text: str, has_earlier: bool) -> Unread:
    """For a statement that names no option."""
    said = said_in(text)
    if said.startswith("not ") and has_earlier:
        return Unread.TAKEN_BACK
    return Unread.NO_VERDICT if said in PLACEHOLDERS or DENIAL.match(said) else Unread.NO_OPTION


def _starts_a_list(statement: Statement, later: str, options: OptionMatcher) -> bool:
    """Whether the next line goes on with another option in the same form, as where the options are restated."""
    rest, _, following = later.partition("\n")
    line = said_in(following.lstrip().partition("\n")[0]).removeprefix("- ")
    first = LABELLED.fullmatch(said_in(statement.text))
    second = LABELLED.fullmatch(line)
    if rest.strip() or not (first and second) or options.named(line) in (None, options.named(statement.text)):
        return False
    return options.labelled(line) is not None or (options.labelled(first[0]) is None and first[4][:1] == second[4][:1])


def _from_last_line(spoken: str, options: OptionMatcher, bare: bool = False) -> int | None:
    """A last line that is only a choice or, unless `bare`, that ends in one. The end of a list is neither."""
    lines = _last_lines(spoken)
    if not lines or any(map(LABELLED.match, lines[-3:-1])):
        return None
    choice = options.labelled(lines[-1])
    return choice if bare or choice is not None else options.ending(lines[-1].rpartition(". ")[2])


def _last_lines(spoken: str) -> list[str]:
    return [line.removeprefix("- ") for line in map(said_in, spoken.splitlines()[-6:]) if line]


def _first(choice: int | Unread | None, otherwise: int | Unread) -> int | Unread:
    return otherwise if choice is None else choice


def _is_meant(statement: Statement) -> bool:
    return statement.certain or bool(NOT_PROSE.match(said_in(statement.text)))


def _is_value(text: str) -> bool:
    """One line, with no more words than a value and its unit have."""
    if "\n" in text:
        return False
    said = said_in(text)
    return len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}|\bI\b", said)) <= 2 or number_in(said) is not None


def _are_joined(statements: Sequence[Statement], spoken: str) -> bool:
    """Whether the last two are like "\\boxed{A} or \\boxed{B}"."""
    between = spoken[statements[-2].end : statements[-1].start] if len(statements) > 1 else ""
    is_apart = re.search("[=\n]", between) and not re.search(r"\b(?:or|and)\b", between)
    return len(between) < 80 and not is_apart and bool(JOINED.fullmatch(between))


def _shares_sentence(outer: Statement, inner: Statement, spoken: str) -> bool:
    """As in "the answer is (B) \\boxed{17}"."""
    return inner.start <= outer.end and not re.search(r"\w\w\. ", spoken[outer.start : inner.start])


def _last_match(pattern: str, spoken: str) -> str:
    matches = list(re.finditer(pattern, spoken))
    return (matches[-1][min(1, matches[-1].re.groups)] or "") if matches else ""


def _trimmed(text: str) -> str:
    """Without the Markdown, delimiters and full stop around it. LaTeX is left as it is."""
    text = re.sub(r"""\*\*|(?<!\\)\\[()\[\]]|(?<!\\)\$|[`"]""", "", POWER.sub("^", text))
    text = text.strip("*_ \t\n").removesuffix(".")
    if text.count("}") > text.count("{"):
        text = text.rstrip("},. ")
    return text.strip()
