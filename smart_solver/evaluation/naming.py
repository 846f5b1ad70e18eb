"""Which of a puzzle's options a statement names: by its label, its text, or both."""

import re
from collections.abc import Sequence
from enum import StrEnum

from smart_solver.evaluation.notation import plain
from smart_solver.evaluation.statements import LONGEST
from smart_solver.evaluation.values import matching_options, number_in, read_value, same_value

LABELLED = re.compile(
    r"(?:(?:most )?(?:likely|probably|therefore|thus),? )?(?:(?:the )?(?i:option|choice|letter):? |选项 ?)?"
    r"(?:[(\[【] ?([A-Za-z]) ?[)\]】]|([A-Za-z])(?:$|(?=\)))"
    r"|([A-Z])(?=[.):,;!。]|选?项| [-–—(\d\\]| = | (?:because|since|as|which)\b))(?:选?项)?(.*)"
)
"""A label, and what follows it. A capital before other words may be one itself: "A red star", "I cannot tell"."""
JOINER = r"[,;/&+、和或与]|\b(?:or|and)\b"
ANOTHER = re.compile(
    rf"\W*?(?:{JOINER})\W*(?:(?:or|and|also|maybe|perhaps|possibly|[Oo]ption) )*\(?(?![AI] (?!or |and )[a-z])([A-Z])\b"
    r"|[.:) ]*\(?([A-Z])(?:$|[.)](?!\w)(?! (?:is|has|would|does)\b))"
)
"""A second label: after a joining word, or set off like the first."""
LETTERS_ONLY = re.compile(rf"(?:(?i:either|both|options?) |{JOINER}|[A-Z]|[(). ])+")
RETRACTION = re.compile(
    r"\b(?:wait|oops|on second thought|scratch that|(?:I was|that is|that's) (?:wrong|not right)"
    r"|I mean|I miscounted)\b|\bno[,!](?![^.\n]{0,30}\b(?:no other|nothing else)\b)|\bactually,|(?-i:\bActually\b)",
    re.I,
)
RESTATED = re.compile(r"\b(?:[Ii]t is|[Ii]t's|should be|must be) \W{0,3}([A-Z])\W{0,3}(?:[.,]|$)", re.M)
REASONS = re.compile(r"(?<=[^A-Z])\. (?=[A-Z])|,? (?:because|since)\b")
YES_OR_NO = re.compile(r"(yes|no)[,.!] ", re.I)
INSIDE = re.compile(r"(?<!\S)\([A-Z]\)|\b(?i:option|choice) \(?[A-Z]\b")
DOUBT = re.compile(
    r"(?i:\b(?:not|cannot|never|nor|except|than|if|out|wrong|incorrect|eliminat\w+)\b|n't)"
    r"|\b[A-Z],? (?:or|and)\b"
)


class Unread(StrEnum):
    """Why a reply gives no answer."""

    NO_VERDICT = "no verdict"
    SEVERAL = "several options"
    NO_OPTION = "a value that is no option"
    TAKEN_BACK = "taken back"
    STILL_THINKING = "thoughts never closed"


class OptionMatcher:
    """A puzzle's options, with the `labels` that the model was shown. A method gives None if no option is named."""

    def __init__(self, options: Sequence[str], labels: Sequence[str]) -> None:
        self._texts = list(map(said_in, options))
        self._labels = dict(zip(labels, range(len(options)), strict=False))

    def named(self, text: str) -> int | Unread | None:
        """By an option's whole text, or by a label that nothing after it contradicts."""
        said = said_in(text)
        alone = self.alone(said)
        if alone is not None:
            return alone
        found = LABELLED.fullmatch(said)
        choice = self._choice(found)
        if not found or choice is None:
            return self._unlabelled(said)
        rest = _after_label(found)
        if self.retracts(rest, choice):
            return Unread.TAKEN_BACK
        if self._names_another(found[4], choice) or self._names_another(rest.removeprefix(self._texts[choice]), choice):
            return Unread.SEVERAL
        others = self._having(rest)
        if others and choice not in others:
            return Unread.SEVERAL
        # After "(B)" a number only glosses the choice. After "B." it may be a new answer.
        first_word = rest.partition(" ")[0]
        number = None if found[1] else number_in(first_word if found[4][1:2].isdigit() else rest)
        return choice if number is None or others or first_word in self._texts[choice] else Unread.NO_OPTION

    def alone(self, said: str) -> int | Unread | None:
        """By a label, a value, or a label with its own value, and no more. A capital is a label before it is a text."""
        label = said.strip("()")
        if label in self._labels:
            return self._labels[label]
        if said in self._texts and said:
            return self._texts.index(said)
        found = LABELLED.fullmatch(said)
        if found and self._choice(found) is not None:
            spelled = [read_value(text).text for text in self._texts]
            if found[4] and read_value(said).text in spelled:  # As for an option that reads "B, C and D".
                return spelled.index(read_value(said).text)
            return self.labelled(said)
        having = self._having(said)
        return Unread.SEVERAL if len(having) > 1 else next(iter(having), None)

    def whole(self, text: str) -> int | None:
        """By an option's very text, which may run over several lines."""
        said = said_in(text).casefold()
        return next((index for index, own in enumerate(self._texts) if own.casefold() == said != ""), None)

    def labelled(self, said: str) -> int | None:
        """By a label alone, or with that option's own text."""
        found = LABELLED.fullmatch(said)
        choice = self._choice(found)
        rest = _after_label(found) if found else ""
        if choice is None or not rest.strip("() "):
            return choice
        own = self._texts[choice]
        return choice if same_value(rest.strip("() "), own.strip("() ")) or same_value(rest, own) else None

    def ending(self, sentence: str) -> int | None:
        """By a label that ends a sentence, as in "This is option C", unless the sentence doubts it or has another."""
        found = INSIDE.search(sentence)
        if not found or DOUBT.search(sentence[: found.start()].rpartition(", which")[2]):
            return None
        return self.labelled(sentence[found.start() :])

    def retracts(self, later: str, choice: int) -> bool:
        """Whether the words after a statement take it back."""
        restated = {self._labels.get(label, choice) for label in RESTATED.findall(later)}
        return bool(RETRACTION.search(later) or restated - {choice})

    def _choice(self, labelled: re.Match[str] | None) -> int | None:
        """The option that has the label in a match of LABELLED."""
        return self._labels.get((labelled[1] or labelled[2] or labelled[3]).upper()) if labelled else None

    def _having(self, value: str) -> list[int]:
        return matching_options(value, self._texts) if value else []

    def _names_another(self, rest: str, choice: int) -> bool:
        """The same label again is harmless, unless more follows it."""
        is_joined = False
        while found := ANOTHER.match(rest):
            other = self._labels.get(found[1] or found[2])
            if other is None:
                break
            if other != choice:
                return True
            rest = rest[found.end() :]
            is_joined = bool(found[1])
        return is_joined and bool(rest.strip(").,"))

    def _unlabelled(self, said: str) -> int | Unread | None:
        reply = YES_OR_NO.match(said)
        choice = self.whole(reply[1]) if reply else None
        if reply and choice is not None:
            return Unread.TAKEN_BACK if RETRACTION.search(said, reply.end()) else choice
        if RETRACTION.search(said):
            return Unread.TAKEN_BACK
        value = REASONS.split(said)[0]
        for found in (self.alone(value) if value != said else None, self.ending(said)):
            if found is not None:
                return found
        if LETTERS_ONLY.fullmatch(value):
            letters = set(re.findall("[A-Z]", re.sub("(?i)either|both|options?", "", value)))
            if len(letters) > 1 and letters <= self._labels.keys():
                return Unread.SEVERAL
        named = {part.strip() for part in re.split(r"\b(?:or|and)\b", value)} & {*self._texts, *self._labels}
        return Unread.SEVERAL if len(named) > 1 else None


def said_in(text: str) -> str:
    """As much of a statement as is read, in its plain spelling."""
    return plain(text[:LONGEST])


def _after_label(found: re.Match[str]) -> str:
    return re.sub(r"^(?:[):,;!。= ]|\.(?!\d)|^\.)*(?:[-–—] )?", "", found[4])
