"""One spelling for the many ways in which a text is written: Markdown, LaTeX's fonts, and Unicode's forms."""

import re
import unicodedata
from functools import lru_cache

FONT = re.compile(r"\\(?:boxed|fbox|framebox|mbox|text(?:bf|it|rm|sf|tt)?|math(?:bf|it|rm|sf)|boldsymbol|bf|rm)\b")
SPACE = re.compile(r"\\[ ,;:]|\\q?quad\b|\\displaystyle|~")
MARKUP = re.compile(r"""(?<!\\)\\[()\[\]]|\\!|\\(?:left|right)\b|\\?[$`"“”]|\*\*|^[*_]+|[*_]+$""")
POWER = re.compile(r"(?<=[\d)])\*\*(?=[\d(])")
BEFORE_ARGUMENT = re.compile(r"(\\[dt]?frac|\\sqrt|[}^_]) +(?=\{)")
BEFORE_VARIABLE = re.compile(r"(?<=[\d}]) (?=[A-Za-z](?![A-Za-z]))")
"""In LaTeX's mathematics this space means nothing, while in text it sets off a unit."""
BRACES = re.compile(r"(?<![\w}^_\]\\])\{((?:[^{}]|\{[^{}]*\})*)\}")
"""Those that are no command's argument."""

SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁻ⁿ]+")
SUBSCRIPT = re.compile("[₀-₋]+")
FRACTION = re.compile("[¼-¾⅐-⅞]")
SYMBOLS = str.maketrans(
    {
        "π": r"\pi ",
        "×": r"\times ",
        "·": r"\cdot ",
        "÷": r"\div ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "−": "-",
        "\N{FRACTION SLASH}": "/",
    }
)
SPELLINGS = {
    r"\^ ?(?:\{ ?\\circ ?\}|\\circ\b)|\\degree\b": "°",
    r"\\[dt]frac": r"\\frac",
    r"\\%": "%",
    r"\\approx\b": "≈",
    r"\\(le|ge)q\b": r"\\\1",
    r"\\Omega\b": "Ω",
    r"\\mu ?": "μ",
    r"(?<![\\A-Za-z])pi\b": r"\\pi ",
    r"(?:√|(?<!\\)sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|[a-z]))": r"\\sqrt{\1\2\3}",
    r"\\frac ?(\d)": r"\\frac{\1}",
    r"(\\frac\{[^{}]*\}|\\sqrt) ?(\d)": r"\1{\2}",
    r"\^\{(\d)\}(?!\d)": r"^\1",
}
RESPELLINGS = [(re.compile(pattern), spelling) for pattern, spelling in SPELLINGS.items()]


@lru_cache(maxsize=2**12)
def plain(text: str) -> str:
    """Without Markdown, LaTeX's fonts and delimiters, full-width forms and a closing full stop."""
    if not text.isascii():
        text = _normalised(text)
    if text.isalnum():
        return text
    if text.startswith("$") and text.endswith("$"):
        text = BEFORE_VARIABLE.sub("", text)
    text = BEFORE_ARGUMENT.sub(r"\1", POWER.sub("^", text.strip()).replace("{,}", ","))
    text = MARKUP.sub("", SPACE.sub(" ", FONT.sub(" ", text)))
    if "{" in text:
        for _ in range(4):
            text = BRACES.sub(r"\1", text)
    if text.count("}") > text.count("{"):  # It began inside braces.
        text = text.rstrip("},. ")
    return " ".join(text.split()).lstrip("{ ").rstrip(".。*_ ").lstrip("*_")


def as_latex(text: str) -> str:
    """A `plain` text, with one spelling for each symbol."""
    text = text.translate(SYMBOLS)
    for pattern, spelling in RESPELLINGS:
        text = pattern.sub(spelling, text)
    return " ".join(text.split())


def _normalised(text: str) -> str:
    """NFKC by itself would make 23 of 2³, and 31/4 of 3¼."""
    text = SUPERSCRIPT.sub(r"^{\g<0>}", SUBSCRIPT.sub(r"_{\g<0>}", text))
    text = FRACTION.sub(_as_frac, text)
    return unicodedata.normalize("NFKC", text.replace("º", "°"))


def _as_frac(fraction: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", fraction[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{above}}}{{{below}}}"
