"""Messages and progress bars, through the logger `biggae`. Under torchrun only rank 0 speaks."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any

from tqdm import tqdm

PLAIN_LINE_SECONDS = 10  # between the lines of a bar in a log file
_QUIET = ContextVar("quiet", default=False)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_speaker() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def quietly() -> Iterator[None]:
    """For inner work, whose messages would read as the command's own. Bars still show."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


def printable(text: str) -> str:
    """Escape control characters, so that a user's id cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def _prepare(record: logging.LogRecord) -> bool:
    record.msg = printable(record.msg)
    return is_speaker() and not _QUIET.get()


log = logging.getLogger("biggae")
log.addFilter(_prepare)


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = "warning: " * (record.levelno == logging.WARNING)
        write = tqdm.write if sys.stderr.isatty() else print
        write(warning + record.getMessage(), file=sys.stderr)


@contextmanager
def on_stderr() -> Iterator[None]:
    """Show messages as the command line does."""
    before = log.level, log.handlers, log.propagate
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_AboveBars()], False
    try:
        yield
    finally:
        log.setLevel(before[0])
        log.handlers, log.propagate = before[1:]


def listed(values: Iterable[Any], most: int = 8) -> str:
    """Quote the first few values for a message."""
    values = list(values)
    shown = ", ".join(repr(value)[:80] for value in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def nearest(typed: str, names: Iterable[str], most: int = 5, cutoff: float = 0.6) -> list[str]:
    """What a mistyped name may mean, in any letter case: the closest, then those that hold it."""
    typed, by_case = typed[:200].casefold(), {name.casefold(): name for name in names}
    holding = sorted((name for name in by_case if typed in name), key=len)
    close = [get_close_matches(typed, by_case, most, least) for least in (0.85, cutoff)]
    return [by_case[name] for name in dict.fromkeys(close[0] + holding + close[1])][:most]


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's watching thread would outlive the call

    @property
    def format_dict(self) -> dict[str, Any]:
        """1.2M for large counts only: tqdm would write 63 as 63.0."""
        return super().format_dict | {"unit_scale": (self.total or self.n) >= 100_000}


class _PlainLines(_Bar):
    """A bar for log files: one whole line per update."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        log.getChild("progress").info(str(self))
        return False


def progress(label: str, total: int | None, unit: str, initial: int = 0) -> tqdm:
    """A bar with rate and time left, which stays hidden for quick work."""
    options: dict[str, Any] = {
        "desc": label,
        "total": total,
        "initial": initial,
        "unit": f" {unit}",
        "disable": not (is_speaker() and log.isEnabledFor(logging.INFO)),
        "leave": False,
        "file": sys.stderr,
    }
    if sys.stderr.isatty():
        return _Bar(**options, delay=1, dynamic_ncols=True)
    return _PlainLines(
        **options, delay=PLAIN_LINE_SECONDS, mininterval=PLAIN_LINE_SECONDS, maxinterval=60, ncols=0
    )
