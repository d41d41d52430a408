"""A seeded graph of any size, with communities, power-law degrees and features."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from biggae.config import SyntheticSettings
from biggae.io.spill import chunks
from biggae.io.vectors import to_arrow

INSIDE_SHARE = 0.8
DEGREE_EXPONENT = 2.5
FEATURE_NOISE = 2.0


class Communities:
    """A degree-corrected block model. Ids are shuffled, so that they give no locality away."""

    def __init__(self, settings: SyntheticSettings) -> None:
        self.settings = settings
        self.count = settings.communities or max(2, round(settings.nodes**0.5 / 4))
        self.count = min(self.count, settings.nodes)
        self.ids = self._rng(0).permutation(settings.nodes)

    def edges(self) -> Iterator[pa.Table]:
        rng, nodes = self._rng(1), self.settings.nodes
        for part in chunks(self.settings.edges or 8 * nodes):
            size = part.stop - part.start
            home, away = rng.integers(self.count, size=(2, size))
            away = np.where(rng.random(size) < INSIDE_SHARE, home, away)
            yield pa.table({"src": self._members(home, rng), "dst": self._members(away, rng)})

    def nodes(self) -> Iterator[pa.Table]:
        rng, width = self._rng(2), self.settings.features
        centres = rng.standard_normal((self.count, width), np.float32)
        for part in chunks(self.settings.nodes, max(1, (1 << 23) // max(width, 1))):
            community = np.arange(part.start, part.stop) % self.count
            columns = {"id": self.ids[part]}
            if width:
                noise = rng.standard_normal((len(community), width), np.float32)
                features = (centres[community] + FEATURE_NOISE * noise) / np.float32(width**0.5)
                columns["features"] = to_arrow(features)
            yield pa.table(columns | {"label": community})

    def _members(self, communities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One member of each community. The k-th has weight k^(-1 / (exponent - 1))."""
        sizes = (self.settings.nodes - communities + self.count - 1) // self.count
        power = (DEGREE_EXPONENT - 1) / (DEGREE_EXPONENT - 2)
        roots = 1 + rng.random(len(communities)) * ((sizes + 1) ** (1 / power) - 1)
        rank = np.minimum((roots**power).astype(np.int64) - 1, sizes - 1)
        return self.ids[rank * self.count + communities]

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, stream])
