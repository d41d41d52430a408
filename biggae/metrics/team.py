"""Processes that divide a measurement's queries among them, and all learn its result."""

from typing import Any

import numpy as np


class Team:
    """This one has a single member."""

    world = 1

    def check_same(self, what: str, value: Any) -> None:
        """Refuse members that differ in it."""

    def share(self, count: int) -> slice:
        """This member's consecutive part of range(count)."""
        return slice(0, count)

    def joined(self, rows: np.ndarray) -> np.ndarray:
        """Every member's, one after another."""
        return rows


ALONE = Team()
