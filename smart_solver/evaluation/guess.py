"""A guess from the options alone. It sees neither question nor picture.

It is a conditional logit: each of an option's features has a weight, and a softmax over the options' sums gives their
probabilities. One set of weights serves every puzzle, and a root with enough training puzzles adds its own.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import msgspec
import numpy as np

from smart_solver.data.experiments import answer_pools, redrawn
from smart_solver.data.splits import by_root
from smart_solver.errors import StageError
from smart_solver.evaluation.intervals import Codes, Floats
from smart_solver.evaluation.values import number_in
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runtime.cache import Store, digest

Weights = Mapping[str, float]
"""By a feature's name and value, as in `rank 1 of 5`."""
Guesser = Mapping[str, Weights]
"""By root, and under SHARED for all. An empty one picks the first option."""
Features = Iterator[tuple[str, Codes]]
"""Each feature's name, with its values [puzzles, options]. A value is a category, and 0 where it does not apply."""

VERSION = 1
"""Raise it when the features or the fit change, so that cached weights are fitted again."""
SHARED = ""
FEWEST_FOR_A_ROOT = 20
MOST_SHARED = 40_000
"""The puzzles that the shared weights are fitted on. More would only take longer."""
PENALTY = 4.0
"""Of L2: the inverse of a weight's prior variance."""
ITERATIONS = 40
CACHED_FROM = 10_000
"""Fewer puzzles are fitted in about a second."""
GAPS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 22, 32, 64, 256])
"""The upper ends of the bins that distances fall into."""
LARGEST = Fraction(10**15)


def shared_weights(puzzles: Sequence[Puzzle]) -> Weights:
    """For puzzles of any root, from those that have a right option."""
    puzzles = [puzzle for puzzle in puzzles if puzzle.answer is not None]
    return _fit(puzzles[:: 1 + len(puzzles) // MOST_SHARED], {}, with_texts=False)


def fit_guesser(puzzles: Sequence[Puzzle]) -> Guesser:
    """The shared weights, and each root's own."""
    shared = shared_weights(puzzles)
    if not shared:
        return {}
    guesser = {SHARED: shared}
    for root, own in by_root(puzzle for puzzle in puzzles if puzzle.answer is not None).items():
        if len(own) >= FEWEST_FOR_A_ROOT:
            guesser[_root_name(root)] = _fit(own, shared, with_texts=True)
    return guesser


def cached_guesser(puzzles: Sequence[Puzzle], cache_dir: str | Path, redraws: bool = False) -> Guesser:
    """`fit_guesser`, done once for a large training split. It `redraws` the options first, to guess among such."""

    def fit() -> Guesser:
        return fit_guesser(redrawn(puzzles, answer_pools(puzzles), seed=0) if redraws else puzzles)

    if len(puzzles) < CACHED_FROM:
        return fit()
    cache = Store(cache_dir, "guesser", {"version": VERSION, "redrawn": redraws})
    key = digest(msgspec.json.encode([(puzzle.root, puzzle.options, puzzle.answer) for puzzle in puzzles]))
    if key in cache:
        return msgspec.json.decode(cache.read([key])[0], type=dict[str, dict[str, float]])
    guesser = fit()
    with suppress(OSError, StageError), cache.writer() as add:  # Scoring needs no cache that it can write in.
        add({key: msgspec.json.encode(guesser)})
    return guesser


def guess(guesser: Guesser, puzzles: Sequence[Puzzle]) -> list[Prediction]:
    """The likeliest option of each puzzle, the first on a tie."""
    shared = guesser.get(SHARED, {})
    found: list[tuple[float, ...]] = [()] * len(puzzles)
    for (root, _), positions in _alike(puzzles, by_roots=len(guesser) > 1).items():
        own = guesser.get(_root_name(root), {})
        names, columns = _design([puzzles[at] for at in positions], with_texts=bool(own))
        weights = np.array([shared.get(name, 0) + own.get(name, 0) for name in names], float)
        for at, row in zip(positions, _softmax(weights[columns].sum(0)).tolist(), strict=True):
            found[at] = tuple(row)
    return [
        Prediction(
            source=puzzle.source,
            id=puzzle.id,
            choice=row.index(max(row)) if row else None,
            probabilities=row,
            trace={"rule": "guess"},
        )
        for puzzle, row in zip(puzzles, found, strict=True)
    ]


def _fit(puzzles: Sequence[Puzzle], prior: Weights, with_texts: bool) -> dict[str, float]:
    """The weights to add to `prior`. Each number of options has features of its own, and is fitted apart."""
    weights: dict[str, float] = {}
    for positions in _alike(puzzles, by_roots=False).values():
        alike = [puzzles[at] for at in positions]
        names, columns = _design(alike, with_texts)
        offsets = np.array([prior.get(name, 0) for name in names], float)[columns].sum(0)
        fitted = _maximise(columns, offsets, np.array([puzzle.answer for puzzle in alike]))
        weights.update(zip(names, fitted.round(3).tolist(), strict=True))
    return weights


def _maximise(columns: Codes, offsets: Floats, answers: Codes) -> Floats:
    """The weights [names] of highest penalised likelihood. `offsets` [puzzles, options] are added to the scores."""
    from scipy.optimize import minimize
    from scipy.sparse import csr_array

    indices = columns.reshape(len(columns), -1).T.ravel()
    # L-BFGS needs far fewer steps if common and rare features curve the loss alike.
    scales = (np.bincount(indices) / 8 + PENALTY) ** -0.5
    design = csr_array((scales[indices], indices, np.arange(0, len(indices) + 1, len(columns))))
    is_right = np.eye(offsets.shape[1], dtype=bool)[answers]

    def loss(scaled: Floats) -> tuple[float, Floats]:
        weights = scales * scaled
        probabilities = _softmax(offsets + (design @ scaled).reshape(offsets.shape))
        value = PENALTY / 2 * (weights**2).sum() - np.log(probabilities[is_right] + 1e-300).sum()
        return value, PENALTY * scales * weights + design.T @ (probabilities - is_right).ravel()

    found = minimize(
        loss, np.zeros_like(scales), jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS, "ftol": 1e-4}
    )
    return np.asarray(scales * found.x)


def _design(puzzles: Sequence[Puzzle], with_texts: bool) -> tuple[list[str], Codes]:
    """The names of the features' values, and [features, puzzles, options]: each option's indexes into those."""
    names: list[str] = []
    columns = []
    for feature, values in _option_features([puzzle.options for puzzle in puzzles], with_texts):
        distinct, codes = np.unique(values, return_inverse=True)
        columns.append(len(names) + codes.reshape(values.shape))
        names += [f"{feature} {value} of {values.shape[1]}" for value in distinct.tolist()]
    return names, np.stack(columns)


def _alike(puzzles: Sequence[Puzzle], by_roots: bool) -> dict[tuple[str | None, int], list[int]]:
    """The positions of the puzzles, by root and number of options. Open questions are left out."""
    groups = defaultdict(list)
    for position, puzzle in enumerate(puzzles):
        if puzzle.options:
            groups[puzzle.root if by_roots else None, len(puzzle.options)].append(position)
    return groups


def _root_name(root: str | None) -> str:
    return "no root" if root is None else f"root {root}"


def _softmax(scores: Floats) -> Floats:
    """Over the options of [puzzles, options]."""
    odds = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(odds / odds.sum(1, keepdims=True))


def _option_features(rows: Sequence[Sequence[str]], with_texts: bool) -> Features:
    """What can give the right option away. Every row has as many options.

    Only within a root is it worth knowing which texts tend to be right.
    """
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
