"""From the timings of a sample to the time of the whole job."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median_low
from typing import TYPE_CHECKING

from smart_solver.runtime.timing import Timing

if TYPE_CHECKING:
    from smart_solver.features.captions import Caption

ONCE = "Starting, loading and saving"
EXTRA = "Only in a rehearsal"
"""The title of work that the real job does not do."""
SHOWN_CAPTIONS = 3


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    ok: bool = True


Prices = tuple[float, float]
"""Of a million prompt tokens and a million completion tokens, in any currency."""


@dataclass(frozen=True)
class Usage:
    """What servers are asked. `cost` is None without prices, and where a server counts no tokens."""

    requests: int
    prompt_tokens: int
    completion_tokens: int
    cost: float | None

    @classmethod
    def of(cls, counts: Counter[str], prices: Prices | None) -> "Usage":
        requests, prompt, completion = (counts[name] for name in ("requests", "prompt_tokens", "completion_tokens"))
        is_counted = prompt or not requests
        cost = (prompt * prices[0] + completion * prices[1]) / 1e6 if prices and is_counted else None
        return cls(requests, prompt, completion, cost)


@dataclass(frozen=True)
class StageForecast:
    """`items` are left to do, at `rate` a second over all ranks. `peak_bytes` is one device's.

    `rate` is None for what happens once, and where the sample gave the stage nothing to do.
    """

    name: str
    items: int
    rate: float | None
    seconds: float
    peak_bytes: int
    disk_bytes: int
    usage: Usage


@dataclass(frozen=True)
class CaptionSample:
    """Of `count` captions, the shares from 0 to 1 that the limit cut, and that came after three answered questions."""

    count: int
    cut: float
    three_pairs: float
    examples: list[dict[str, str]]

    @classmethod
    def of(cls, tried: Sequence["Caption | None"]) -> "CaptionSample | None":
        captions = [caption for caption in tried if caption]
        if not captions:
            return None
        return cls(
            count=len(captions),
            cut=fmean(caption.cut for caption in captions),
            three_pairs=fmean(count_pairs(caption.pairs) >= 3 for caption in captions),
            examples=[{"pairs": caption.pairs, "caption": caption.text} for caption in captions[:SHOWN_CAPTIONS]],
        )


@dataclass(frozen=True)
class Rehearsal:
    """`seconds` and `usage` are the forecast for `run`. The rehearsal itself `took` so long, and `spent` so much."""

    seconds: float
    stages: list[StageForecast]
    took: float
    usage: Usage
    spent: Usage
    checks: list[Check] = field(default_factory=list)
    captions: CaptionSample | None = None


def forecast(
    ranks: Sequence[Mapping[str, Timing]],
    counts: Mapping[str, int],
    trained: Mapping[str, int],
    took: float,
    prices: Prices | None = None,
) -> Rehearsal:
    """From each rank's timings by title, in a rehearsal that `took` so many seconds.

    `counts` has the items of the stages that can be counted, and the others are projected from the sample. `trained`
    has the stages that train a model, with the bytes that they save. Whatever the sample's items do not account for
    happens once, and takes as long in the real job.
    """
    stages = []
    once = took
    once_peak = 0
    total = Counter[str]()
    spent = Counter[str]()
    for title in dict.fromkeys([*ranks[0], *counts]):
        timings = [rank.get(title, Timing()) for rank in ranks]
        rates = list(map(rate_of, timings))
        rate = rates[0] if title in trained else sum(rates)  # In training, every rank counts all the items.
        if title.startswith(EXTRA):
            once -= timings[0].seconds
        elif rates[0]:
            once -= timings[0].items / rates[0]
        tried = max(1, sum(timing.items for timing in timings))
        cached = sum(timing.cached_bytes for timing in timings)
        peak = max(timing.peak_bytes for timing in timings)
        asked = sum((timing.usage for timing in timings), Counter[str]())
        spent += asked
        items = counts.get(title, round(sum(timing.projected for timing in timings)))
        if cached:  # What the sample has cached is done.
            items -= tried
        if items <= 0:
            once_peak = max(once_peak, peak)
            continue
        usage = Counter({name: round(count * items / tried) for name, count in asked.items()})
        total += usage
        disk = trained.get(title, cached * items // tried)
        seconds = items / rate if rate else 0
        stages.append(StageForecast(title, items, rate or None, seconds, peak, disk, Usage.of(usage, prices)))
    stages.append(StageForecast(ONCE, 1, None, max(0, once), once_peak, 0, Usage.of(Counter(), None)))
    seconds = sum(stage.seconds for stage in stages)
    return Rehearsal(seconds, stages, took, Usage.of(total, prices), Usage.of(spent, prices))


def rate_of(timing: Timing) -> float:
    """Items a second. Among several full batches the median one counts, which leaves out warming up."""
    size = max((items for items, _ in timing.batches), default=0)
    full = [seconds for items, seconds in timing.batches if items == size]
    if size > 1 and len(full) > 1:
        return size / median_low(full)
    return timing.items / timing.seconds if timing.items else 0


def count_pairs(text: str) -> int:
    """The questions that are followed by something other than a question."""
    unnumbered = re.sub(r"(?<![\w:] )(?<!\w)\d+[.)] +(?=[^.?\n]*\?)", "", text)
    sentences = [part.strip(" *_") for part in re.split(r"(?<=[.?!])\s+|\n", unnumbered) if re.search(r"\w", part)]
    return sum(one.endswith("?") and "?" not in other for one, other in pairwise(sentences))
