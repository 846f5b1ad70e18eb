"""Progress bars on standard error."""

import logging
import sys
from typing import NoReturn

from tqdm import tqdm


def progress_bar(title: str, total: int, unit: str) -> "tqdm[NoReturn]":
    """A bar with the time left. In a log file it is redrawn only twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=title, total=total, unit=f" {unit}", mininterval=interval, maxinterval=60, smoothing=0.05)


class BarSafeHandler(logging.Handler):
    """Writes log lines above a bar rather than through it."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)
