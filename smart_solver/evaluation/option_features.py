"""What can give the right option away: its place, length and repeats, and how its number lies among the others."""

import zlib
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from smart_solver.evaluation.intervals import Codes, Floats
from smart_solver.evaluation.values import number_in

GAPS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 22, 32, 64, 256])
"""The upper ends of the bins that distances fall into."""
LARGEST = Fraction(10**15)

Features = Iterator[tuple[str, Codes]]
"""Each feature's name, with its values [puzzles, options]. A value is a category, and 0 where it does not apply."""


def option_features(rows: Sequence[Sequence[str]], with_texts: bool) -> Features:
    """Every row has as many options. Only within a root is it worth knowing which texts tend to be right."""
    index: dict[str, int] = {}
    codes = np.array([[index.setdefault(option, len(index)) for option in row] for row in rows])
    numbers = np.array([_number(text) for text in index])[codes]
    is_numeric = np.isfinite(numbers).all(1, keepdims=True)

    for name, values in _number_features(np.where(is_numeric, numbers, 0)):
        yield name, np.where(is_numeric, values, 0)
    positions = np.broadcast_to(np.arange(1, codes.shape[1] + 1), codes.shape)
    yield "position", np.where(is_numeric, 0, positions)
    yield "position among numbers", np.where(is_numeric, positions, 0)
    lengths = np.array(list(map(len, index)))[codes]
    yield "shorter and longer", np.where(is_numeric, 0, _pair(_below(lengths), _below(-lengths)))
    is_same = codes[:, :, None] == codes[:, None, :]
    yield "repeats before and after", _pair(np.tril(is_same, -1).sum(2), np.triu(is_same, 1).sum(2))
    yield "number among texts", (np.isfinite(numbers) & ~is_numeric).astype(int)
    if with_texts:
        yield "text", np.array([zlib.crc32(text.encode(errors="replace")) for text in index])[codes]


def _number_features(numbers: Floats) -> Features:
    """Wrong options that were drawn around the right one leave it where they are densest."""
    rank = 1 + _below(numbers)
    yield "rank", rank
    offsets = numbers[:, None, :] - numbers[:, :, None]
    distances = np.sort(abs(offsets), axis=2)[:, :, 1:]  # [puzzles, options, others], the nearest first
    gaps = 1 + np.searchsorted(GAPS, distances)
    for nth in range(min(4, gaps.shape[2])):
        yield f"distance {nth + 1} and farthest", _pair(gaps[:, :, nth], gaps[:, :, -1])
        yield f"distance {nth + 1} and nearest", _pair(gaps[:, :, nth], gaps[:, :, 0])
    below, above = (np.where(side > 0, side, np.inf).min(2) for side in (-offsets, offsets))
    yield "gaps below and above", _pair(1 + np.searchsorted(GAPS, below), np.searchsorted(GAPS, above))
    yield "rank and rank by distances", _pair(rank, _below(np.log1p(distances).sum(2)))
    yield "rank and rank by farthest", _pair(rank, _below(distances[:, :, -1]))
    yield "rank and size", _pair(rank, np.searchsorted(GAPS, numbers))
    yield "parity", _pair(np.where(numbers % 2 == 1, 2, 1), (offsets % 2 == 0).sum(2))


def _number(text: str) -> float:
    """NaN for any other text."""
    number = number_in(text)
    return np.nan if number is None else float(max(-LARGEST, min(number, LARGEST)))


def _below(values: Floats | Codes) -> Codes:
    """For each of [puzzles, options], how many of its row are smaller."""
    return np.asarray((values[:, None, :] < values[:, :, None]).sum(2))


def _pair(first: Codes, second: Codes) -> Codes:
    return 100 * first + second
