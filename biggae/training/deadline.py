"""--time-limit: when training must end, for all that follows it to be done in time."""

import math
import time
from dataclasses import dataclass, field

MOST_AFTER = 0.5  # of the limit, so that a short one still buys some training


@dataclass
class Deadline:
    limit: float = math.inf  # seconds, since `began`
    passes_after: float = 0.0  # the work that follows training, in passes over all nodes
    share: float = 1.0  # of the time before that, which the encoder may take
    began: float = field(default_factory=lambda: time.monotonic())

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    def left(self, pass_seconds: float = 0) -> float:
        """Seconds, for the encoder."""
        after = min(self.passes_after * pass_seconds, MOST_AFTER * self.limit)
        return self.share * (self.limit - after) - self.spent

    def spend(self, seconds: float) -> None:
        """Those of an earlier job: the limit is on the whole run, however often it was stopped."""
        self.began -= seconds


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
