"""--time-limit: when training must end, for all that follows it to be done in time."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Self

MOST_AFTER = 0.5  # of the limit, so that a short one still buys some training


@dataclass
class Deadline:
    limit: float = math.inf  # seconds, since `began`
    passes_after: float = 0.0  # the work that follows training, in passes over all nodes
    share: float = 1.0  # of the time before that, which the encoder may take
    began: float = field(default_factory=lambda: time.monotonic())

    def left(self, pass_seconds: float = 0) -> float:
        """Seconds, for the encoder."""
        after = min(self.passes_after * pass_seconds, MOST_AFTER * self.limit)
        return self.share * (self.limit - after) - (time.monotonic() - self.began)

    def part(self, share: float) -> Self:
        """For a first stage, which may take this share of what is left."""
        return replace(self, limit=share * max(0, self.left()), share=1, began=time.monotonic())


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
