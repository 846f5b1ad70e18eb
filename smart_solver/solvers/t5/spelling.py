"""Text in the characters that T5 has. Adding tokens instead would overwrite Flan-T5's separate output head."""

import re
import unicodedata
from typing import Any

# `<` is always rewritten, which also keeps `</s>` and `<extra_id_0>` from becoming control tokens.
SYMBOLS = {
    "<": " less than ",
    "≤": " at most ",
    "≥": " at least ",
    "≠": " not equal to ",
    "~": " about ",
    "≈": " about ",
    "^": " to the power ",
    "{": "(",
    "}": ")",
    "\\": " ",
    "×": " times ",
    "÷": " divided by ",
    "−": "-",
    "⁄": "/",
    "√": " square root of ",
    "π": " pi ",
    "`": "'",
}
FRACTION = re.compile(r"\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}")
SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ]+")


class Speller(dict[int, str]):
    """A table for `str.translate` that asks the tokenizer about each character the first time it meets it."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__({ord(symbol): words for symbol, words in SYMBOLS.items()})
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> str:
        text = FRACTION.sub(lambda match: f" {_operand(match[1])}/{_operand(match[2])}", text)
        # The tokenizer's own normal form reads 2³ as 23.
        text = SUPERSCRIPTS.sub(lambda match: "^" + unicodedata.normalize("NFKC", match[0]), text)
        return " ".join(unicodedata.normalize("NFC", text).translate(self).split())

    def __missing__(self, code: int) -> str:
        self[code] = self._spell(chr(code))
        return self[code]

    def _spell(self, character: str) -> str:
        if character.isspace():
            return " "
        if unicodedata.category(character) == "Cs":  # Half an emoji, which JSON can hold and no tokenizer takes.
            return " unknown character "
        plain = unicodedata.normalize("NFKC", character)
        if plain != character:
            return (" " if "⁄" in plain else "") + plain.translate(self)  # 1½ is not 11/2.
        if self._tokenizer.unk_token_id not in self._tokenizer.encode(character, add_special_tokens=False):
            return character
        base = unicodedata.normalize("NFD", character)[0]
        if base.isascii() and base.isalpha():
            return base
        return f" {unicodedata.name(character, f'character {ord(character)}').lower()} "


def _operand(text: str) -> str:
    return text if text.isalnum() else f"({text})"
