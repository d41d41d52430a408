"""When work should be saved: on a signal, and by the clock."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

MIN_CHECKPOINT_SECONDS = 120
CHECKPOINT_SHARE = 0.02  # of the time, at most


class CheckpointClock:
    def __init__(self) -> None:
        self.spent = self.latest = 0.0  # seconds, on all checkpoints and on the last
        self._due = time.monotonic() + MIN_CHECKPOINT_SECONDS

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._due

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.latest = time.monotonic() - started
        self.spent += self.latest
        self._due = started + max(MIN_CHECKPOINT_SECONDS, self.latest / CHECKPOINT_SHARE)


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C, so that the step can finish and be saved."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
