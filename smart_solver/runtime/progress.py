"""Progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from tqdm import tqdm

from smart_solver.runtime.processes import is_lead
from smart_solver.runtime.timing import timed


@dataclass(frozen=True)
class Progress:
    _bar: "tqdm[NoReturn]"
    _count: Callable[[int, int], None]

    def update(self, items: int = 1, cached_bytes: int = 0) -> None:
        """This many more are done."""
        self._bar.update(items)
        self._count(items, cached_bytes)

    def show(self, figures: Mapping[str, object]) -> None:
        """Figures to draw beside the bar."""
        self._bar.set_postfix(dict(figures), refresh=False)


@contextmanager
def progress_bar(
    title: str, total: int | None, unit: str, done: int = 0, in_batches: bool = False
) -> Iterator[Progress]:
    """A `timed` stage with a bar. In a log file it is redrawn only twice a minute. Only the lead rank draws it."""
    bar = tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=f" {unit}",
        disable=not is_lead(),
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        smoothing=0.05,
    )
    with bar, timed(title, in_batches) as count:
        yield Progress(bar, count)
