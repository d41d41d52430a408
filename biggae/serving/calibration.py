"""From scores to probabilities."""

from typing import NamedTuple, Self

import numpy as np

from biggae.metrics.heldout import HeldOut
from biggae.ops.search import Scorer


class Calibration(NamedTuple):
    """Platt scaling, and the share of non-edges that it was fitted on."""

    slope: float
    intercept: float
    non_edge_share: float

    @classmethod
    def fit(cls, scorer: Scorer, held: HeldOut) -> Self:
        """The scorer must not have seen the held-out pairs."""
        from sklearn.linear_model import LogisticRegression

        scores = scorer.pairs(*np.hstack([held.edges, held.negatives])).astype(np.float64)
        is_edge = np.arange(len(scores)) < len(held)
        # At this scale the usual penalty is a light one.
        centre, spread = scores.mean(), (scores.std() or 1) / 10**0.5
        fitted = LogisticRegression().fit((scores[:, None] - centre) / spread, is_edge)
        slope = float(fitted.coef_.item() / spread)
        intercept = float(fitted.intercept_.item() - slope * centre)
        return cls(slope, intercept, 1 - float(is_edge.mean()))

    def probabilities(self, scores: np.ndarray, prior: float | None = None) -> np.ndarray:
        """`prior` is the share of true links among the pairs asked about."""
        from scipy.special import expit, logit

        shift = 0 if prior is None else logit(prior) + logit(self.non_edge_share)
        return expit(self.slope * scores.astype(np.float64) + self.intercept + shift)
