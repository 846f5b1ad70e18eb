"""The exact value of a number, in digits or in English words."""

import re
from fractions import Fraction

UNITS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
BELOW_100 = ["zero", *UNITS, *TEENS, *(word for ten in TENS for word in (ten, *(f"{ten}-{unit}" for unit in UNITS)))]
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"万": 10**4, "亿": 10**8}
PARTS = {"half": 2, "halves": 2, "third": 3, "thirds": 3, "quarter": 4, "quarters": 4, "fourth": 4, "fourths": 4}

DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d+)?|\.\d+"
EXPONENT = r"[eE]([-+]?\d{1,3})| ?(?:\\times|\\cdot|[x*]) ?10 ?\^(?:[{(] ?([-+]?\d{1,3}) ?[})]|([-+]?\d{1,3}))"
SCIENTIFIC = re.compile(rf"({DECIMAL})(?:{EXPONENT})?", re.ASCII)
FRACTION = re.compile(r"(?:(\d+) )?(\d+) ?/ ?(\d+)|(\d+)? ?\\frac\{(\d+)\}\{(\d+)\}", re.ASCII)
SUM = re.compile(r"\d+(?: ?\+ ?\d+)+", re.ASCII)
"""Weak models write these, and math-verify takes seconds to start."""
SIGN = re.compile(r"(-|minus |negative )?\+? ?")
SCALED = re.compile(rf"(.+?) ?({'|'.join(SCALES)})")
COMPOUND = re.compile(rf"\b({'|'.join(TENS)}) ({'|'.join(UNITS)})\b")


def exact_number(latex: str) -> Fraction | None:
    """If the whole text is one, as in `-1,250.5`, `3 1/4`, `1.6e-19`, `5 million` or `twenty-one`."""
    latex = latex.lower()
    sign = SIGN.match(latex)
    assert sign
    text = latex[sign.end() :]
    number = _in_digits(text)
    if scaled := SCALED.fullmatch(text):
        count = _in_digits(scaled[1])
        number = count and count * SCALES[scaled[2]]
    if number is None and text[:1].isalpha():
        number = _in_words(text)
    if sign[1] and SUM.fullmatch(text):
        return None
    return -number if number and sign[1] else number


def _in_digits(text: str) -> Fraction | None:
    if found := SCIENTIFIC.fullmatch(text):
        exponent = int(found[2] or found[3] or found[4] or 0)
        return Fraction(re.sub("[, ]", "", found[1])) * Fraction(10) ** exponent
    if found := FRACTION.fullmatch(text):
        whole, above, below = (int(each or 0) for each in (found.groups()[:3] if found[2] else found.groups()[3:]))
        return whole + Fraction(above, below) if below else None
    return Fraction(sum(map(int, text.split("+")))) if SUM.fullmatch(text) else None


def _in_words(text: str) -> Fraction | None:
    text = "one half" if text == "half" else re.sub("^a ", "one ", text)
    count, _, part = text.replace("-", " ").partition(" ")
    if count in UNITS and part in PARTS:
        return Fraction(UNITS.index(count) + 1, PARTS[part])
    total = group = 0
    follows_scale = True
    for word in COMPOUND.sub(r"\1-\2", text).split():
        if word in BELOW_100 and follows_scale:
            group += BELOW_100.index(word)
            follows_scale = False
        elif word in SCALES and group:
            group *= SCALES[word]
            follows_scale = True
            if SCALES[word] >= 1000:
                total += group
                group = 0
        elif not (word == "and" and follows_scale and total + group):
            return None
    return Fraction(total + group)
