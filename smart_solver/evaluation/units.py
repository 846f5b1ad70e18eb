"""Telling an amount from the unit after it. A word that would change the amount, such as `squared`, is no unit."""

import re
from typing import NamedTuple

from smart_solver.evaluation.numerals import BELOW_100, PARTS, SCALES

LONGEST = 3
"""Words of a unit."""
WORD = r"[^\W\d_]+"
POWER = r"(?: ?\^(?:\{-?\d\}|-?\d)|(?<=m)[23])?"
UNIT = re.compile(rf"%|° ?[CF]?|{WORD}\.?{POWER}(?:(?: ?/ ?| ?\\cdot | ){WORD}{POWER}){{0,{LONGEST - 1}}}")
STARTS = re.compile(r"(?<=[\d})])(?=[^\W\d_]|[%°])|(?<= )")
MANGLED = re.compile(r"(?<=[\d}])\{([a-z]{4,})\}$")
"""As in MATH-Vision's `69{degrees}`."""

SYMBOL = re.compile(
    r"[%°].*|[nμmcdk]?[mgslL]|[μmkMG]?(?:[NJWVAΩTF]|Hz|Pa|eV|Wh)|[hKC]|in|ft|yd|mi|lbs?|oz|min|hr|mph|mol|rad"
    r"|[ap]m|[AP]M|st|nd|rd|th|sq|[CMK]M|KG|[个元]|厘?米|度"
)
CHANGES_THE_AMOUNT = re.compile(
    rf"(?:{'|'.join([*BELOW_100, *SCALES, *PARTS])})s?"
    r"|(?:fif|six|seven|eigh|nin|ten|eleven|twelf|\w+teen|\w+tie|hundred|thousand|\w*illion)ths?"
    r"|\w*illions?|lakhs?|crores?|or|and|the|an|to|of|for|from|with|than|at|by|if|but|is|are|was|not?|n?ever|more|less|fewer"
    r"|plus|minus|over|under|above|below|negative"
    r"|max(?:imum)?|minimum|doubled?|twice|halved|factorial|root|power|sin|cos|tan|log|exp|maybe|perhaps|wrong|incorrect"
    r"|alpha|beta|gamma|delta|theta|lambda|sigma|omega|phi"
)
SPELLINGS = {
    r"^(?:square(?!s?$)|sq\.?) ?(.+)": r"\1^2",
    r"^cubic ?(.+)": r"\1^3",
    r" squared$": "^2",
    r" cubed$": "^3",
    r"(?<=m)([23])$": r"^\1",
    r"\bper ?cent\b": "%",
    r" per ": "/",
    r"\bcenti(?=met|lit)": "c",
    r"\bmilli(?=met|lit|gram|sec)": "m",
    r"\bkilo(?=met|gram)": "k",
    r"met(?:er|re)s?\b": "m",
    r"lit(?:er|re)s?\b": "l",
    r"grams?\b": "g",
    r"sec(?:ond)?s?\b": "s",
    r"\bmin(?:ute)?s?\b": "min",
    r"\b(?:hour|hr)s?\b": "h",
    r"\binch(?:es)?\b": "in",
    r"\bf(?:ee|oo)t\b": "ft",
    r"^deg(?:ree)?s?\b|^度": "°",
    r"^dollars?$": "$",
    r"^euros?$": "€",
    r"(?<=[a-z]{3})s\b|[ {}.]|\\cdot": "",
}
RESPELLINGS = [(re.compile(pattern, re.IGNORECASE), spelling) for pattern, spelling in SPELLINGS.items()]


class Unit(NamedTuple):
    """`name` is empty for none. One that `may_be_variable`, like the `m` of `5m`, cannot be left out."""

    name: str = ""
    may_be_variable: bool = False

    def is_same(self, other: "Unit") -> bool:
        """In any letter case, but for milli and mega."""
        is_other_prefix = {self.name[:1], other.name[:1]} == {"m", "M"} and self.name[1:] == other.name[1:] != ""
        return self.name.lower() == other.name.lower() and not is_other_prefix


def split_unit(latex: str) -> tuple[str, Unit]:
    """The amount, and the longest ending that is a unit."""
    latex = MANGLED.sub(r" \1", latex)
    for start in STARTS.finditer(latex):
        amount = latex[: start.start()]
        text = latex[start.start() :]
        unit = _unit(text, is_spaced=amount.endswith(" ")) if UNIT.fullmatch(text) else None
        if unit:
            return amount.strip(), unit
    return latex, Unit()


def _unit(text: str, is_spaced: bool) -> Unit | None:
    words = re.findall(WORD, text) if text[0] not in "%°" else [text]
    if words[0] in ("squared", "cubed") or any(CHANGES_THE_AMOUNT.fullmatch(word.lower()) for word in words):
        return None
    name = text
    for pattern, spelling in RESPELLINGS:
        name = pattern.sub(spelling, name)
    is_known = all(SYMBOL.fullmatch(word) or len(word) > (2 if is_spaced else 4) for word in words)
    is_lone_letter = bool(re.fullmatch("[A-Za-z]", "".join(words)))
    return Unit(name, may_be_variable=not is_known or (is_lone_letter and not is_spaced))
