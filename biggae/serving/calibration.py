"""From scores to probabilities."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np


class Calibration(NamedTuple):
    """Platt scaling, and the share of non-edges that it was fitted on."""

    slope: float
    intercept: float
    non_edge_share: float
    shifts: Sequence[float] = ()  # of the intercept, for each relation

    @classmethod
    def fit(
        cls,
        edges: np.ndarray,
        negatives: np.ndarray,
        score: Callable[[np.ndarray], np.ndarray],
        relations: int = 0,
    ) -> Self:
        """What scores must not have seen the held-out edges."""
        from scipy.sparse import csr_array, hstack
        from sklearn.linear_model import LogisticRegression

        pairs = np.hstack([edges, negatives])
        scores, is_edge = (
            score(pairs).astype(np.float64),
            np.arange(pairs.shape[1]) < edges.shape[1],
        )
        own = pairs[2] if relations else np.zeros(len(scores), int)
        counts = np.bincount(own, minlength=max(1, relations))
        centres = np.where(
            counts, np.bincount(own, scores, len(counts)) / counts.clip(min=1), scores.mean()
        )
        # At this scale the usual penalty is a light one.
        spread = ((scores := scores - centres[own]).std() or 1) / 10**0.5
        x: Any = scores[:, None] / spread
        if relations:
            x = hstack(
                [
                    x,
                    csr_array(
                        (np.ones(len(own)), (np.arange(len(own)), own)), (len(own), relations)
                    ),
                ]
            )
        fitted = LogisticRegression().fit(x, is_edge)
        slope, share = float(fitted.coef_[0, 0] / spread), 1 - float(is_edge.mean())
        intercepts = fitted.intercept_ - slope * centres + (fitted.coef_[0, 1:] if relations else 0)
        return cls(
            slope, float(intercepts[0]), share, (intercepts - intercepts[0])[:relations].tolist()
        )

    def probabilities(
        self, scores: np.ndarray, prior: float | None = None, relations: np.ndarray | None = None
    ) -> np.ndarray:
        """`prior` is the share of true links among the pairs asked about."""
        from scipy.special import expit, logit

        shift = 0 if prior is None else logit(prior) + logit(self.non_edge_share)
        if self.shifts:
            shift = shift + np.array(self.shifts)[relations]
        return expit(self.slope * scores.astype(np.float64) + self.intercept + shift)
