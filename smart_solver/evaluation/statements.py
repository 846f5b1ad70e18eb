"""Finding the places where a reply states its answer, in the forms that chat models write."""

import re
from collections import deque
from typing import NamedTuple

LONGEST = 2000
"""Characters of one statement."""
MOST = 12
"""Statements of one form that are looked at. A model that loops writes thousands."""

COLON = "[:\N{FULLWIDTH COLON}]"
IS = r"(?:is|(?:would|should|must|will) be|(?:seems|appears) to be)"
HEADING = re.compile(
    rf"""(?:\banswer|答案)[*_"' ]*{COLON}|^[#* ]{{0,9}}(?:final )?answer[* ]*$|^#### (?=\S+\Z)""", re.I | re.M
)
PHRASE = re.compile(
    r"\b(?:answer(?: choice| option)?|(?:correct|right|best|closest|final|my) (?:option|choice))"
    rf"(?: to (?:the|this) \w+)? {IS}\b(?P<colon>\** ?{COLON})?|\b(?:the|correct) answers are\b{COLON}?"
    r"|\bI(?: will| would|'ll|'d)? (?:choose|select|pick|go with)\b"
    rf"|(?:(?:答案|正确的?选项)应?该?[是为选]|(?:故|所以|因此|我|(?<![不没])应该?)[,，]?应?选择?){COLON}?",  # noqa: RUF001
    re.I,
)
APPROVAL = re.compile(
    rf"([A-Z])\)?\** {IS} "
    r"(?:(?P<judges>correct(?:\.|$))|the (?:(?:correct|right|best|final) (?:answer|choice|option)|answer)\b(?! if|\?))",
    re.M,
)
BEFORE_APPROVED = re.compile(r"(?:\b(?:option|choice) \(?|\(|(?:^|\n|\. |\b(?:so|thus|hence|therefore),? )\**)\Z", re.I)
TAGS = re.compile(rf"<(?:answer|\|begin_of_box\|)>([^\0]{{0,{LONGEST}}}?)<(?:/answer|\|end_of_box\|)>", re.I)
BOX = re.compile(r"\\(?:boxed|fbox|framebox) ?\{")
FIRST_LINE = re.compile(rf"(?:(?:[*_\s$}}]|\\\[)*\n)?[ }}]*(.{{0,{LONGEST}}})")
STEP = re.compile(r"\W*1\. \W*[A-Z][a-z]+ ")
"""Under a heading, the first step of the working."""
LABEL = re.compile(r"\W*(?:[Oo]ption )?\(?[A-Z]\b")
SUPPOSING = re.compile(
    r"(?:\b(?:if|whether|suppose|assum\w+|unless)|(?:not|n't) (?:think|believe))\b[^.,;:\n]*$"
    r"|\b(?:wrong|incorrect|each|every|(?<!only )possible|candidate|neither) $"
    r"|\b[A-Z]\)?,? (?:n?or|and) (?:option )?\(?$",
    re.I,
)


class Statement(NamedTuple):
    """`text` is what is given as the answer. One that is not `certain` may be mere prose: "the answer is unique"."""

    start: int
    end: int
    text: str
    certain: bool = True


def find_statements(spoken: str) -> list[Statement]:
    """In the order in which they begin. A box may lie inside the statement before it."""
    found = [Statement(*match.span(1), match[1]) for match in deque(TAGS.finditer(spoken), MOST)]
    found += [_boxed(spoken, match.end()) for match in deque(BOX.finditer(spoken), MOST)]
    found += [_line_from(spoken, match.end(), certain=True) for match in _asserted(HEADING, spoken, within=10)]
    found += [_line_from(spoken, match.end(), certain=bool(match["colon"])) for match in _asserted(PHRASE, spoken)]
    approvals = [
        match
        for match in _asserted(APPROVAL, spoken)
        if BEFORE_APPROVED.search(spoken, max(0, match.start() - 20), match.start())
    ]
    found += [Statement(*match.span(1), match[1]) for match in approvals if not match["judges"]]
    found = [statement for statement in found if statement.text.strip(" .\n") and not STEP.match(statement.text)]
    # "A is correct" may only judge a statement, so it yields to any other choice, and several such choose nothing.
    judged = [match for match in approvals if match["judges"]]
    if judged and not any(statement.certain or LABEL.match(statement.text) for statement in found):
        found.append(Statement(*judged[-1].span(1), ", ".join(dict.fromkeys(match[1] for match in judged))))
    return sorted(found)


def _asserted(form: re.Pattern[str], spoken: str, within: int = 80) -> list[re.Match[str]]:
    """The last matches, but for those that the words `within` so many characters before them only suppose."""
    return [
        match
        for match in deque(form.finditer(spoken), MOST)
        if not SUPPOSING.search(spoken[max(0, match.start() - within) : match.start()])
    ]


def _line_from(spoken: str, start: int, certain: bool) -> Statement:
    """The rest of the line, or the next line that holds something."""
    line = FIRST_LINE.match(spoken, start)
    assert line
    return Statement(*line.span(1), line[1], certain)


def _boxed(spoken: str, start: int) -> Statement:
    """Up to the matching brace. Models do forget it, and the line's end then closes the box."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(spoken, start, start + LONGEST):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return Statement(start, brace.start(), spoken[start : brace.start()])
    return _line_from(spoken, start, certain=True)
