"""Coverage by simulation: 1,000 trials put a true 95% within 93.6 to 96.4."""

import numpy as np
import pytest

from smart_solver.evaluation import intervals
from smart_solver.evaluation.comparison import verdict
from smart_solver.evaluation.intervals import difference, share

TRIALS = 1000


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 400)


def marks(values):
    return [(root, 1, value) for root, row in enumerate(values.tolist()) for value in row]


@pytest.mark.parametrize(
    ("roots", "instances", "likeness"), [(21, 30, 4), (21, 6, 1), (80, 3, 4), (100, 1, 1), (5, 30, 4)]
)
def test_a_scores_interval_holds_the_truth_95_times_in_100(roots, instances, likeness):
    rng, covered, ignoring_roots = np.random.default_rng(0), 0, 0
    for _ in range(TRIALS):
        right = rng.random((roots, instances)) < rng.beta(0.3 * likeness, 0.7 * likeness, (roots, 1))
        low, high = share(marks(right)).interval
        covered += low <= 30 <= high
        ignoring_roots += abs(right.mean() - 0.3) <= 1.96 * right.std() / right.size**0.5
    print(f"{roots} roots of {instances}: {covered / 10}%, and {ignoring_roots / 10}% ignoring roots")
    assert 930 <= covered <= 985
    assert instances < 30 or ignoring_roots < 700


@pytest.mark.parametrize(("roots", "instances", "gain"), [(21, 30, 0), (21, 30, 0.1), (80, 3, 0)])
def test_a_paired_gains_interval_does_too(roots, instances, gain):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        ease = rng.uniform(0.15, 0.6, (roots, 1))
        first, second = (
            rng.random((roots, instances)) < ease + shift for shift in (0, gain + rng.uniform(-0.15, 0.15, (roots, 1)))
        )
        low, high = difference(marks(second.astype(int) - first)).interval
        covered += low <= 100 * gain <= high
    print(f"{roots} roots of {instances}, paired: {covered / 10}%")
    assert 930 <= covered <= 985


def test_the_edges():
    assert share([]) is share([("root", 0, 1)]) is None
    assert share([("root", 1, 1), ("root", 3, 0)]) == (25, None)
    low, high = share((root, 1, 1) for root in range(20)).interval
    assert 75 < low < 90 and high == pytest.approx(100)
    assert verdict(difference((root, 1, root == 0) for root in range(236))) == "noise"
    assert verdict(difference((root, 1, -(root < 30)) for root in range(236))) == "worse"
    assert verdict(difference((root, 1, 1) for root in range(2))) != "better"
    assert verdict(difference([("root", 1, 1)] * 50)) == "too few roots to tell"
