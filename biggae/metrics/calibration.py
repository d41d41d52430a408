"""From scores to probabilities."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from biggae.graph import Schema
from biggae.metrics.heldout import Comparison
from biggae.scoring import Scorer


class Calibration(NamedTuple):
    """Platt scaling, and the share of non-edges that it was fitted on."""

    slope: float
    intercept: float
    non_edge_share: float
    shifts: Sequence[float] = ()  # of the intercept, for each relation

    @classmethod
    def fit(cls, compared: Comparison, scorer: Scorer, schema: Schema) -> Self:
        """The scorer must not have seen these edges."""
        from scipy.sparse import csr_array, hstack
        from sklearn.linear_model import LogisticRegression

        pairs, relations = np.hstack(compared), len(schema.relations)
        scores, types = scorer.pairs(*pairs).astype(np.float64), schema.edge_type(pairs[2])
        is_edge = np.arange(len(scores)) < compared.edges.shape[1]
        counts = np.bincount(types, minlength=len(schema.edge_types))
        means = np.bincount(types, scores, len(counts)) / counts.clip(min=1)
        centres = np.where(counts, means, scores.mean())
        # At this scale the usual penalty is a light one.
        spread = ((scores := scores - centres[types]).std() or 1) / 10**0.5
        x: Any = scores[:, None] / spread
        if relations:
            one_hot = np.ones(len(types)), (np.arange(len(types)), types)
            x = hstack([x, csr_array(one_hot, (len(types), relations))])
        fitted = LogisticRegression().fit(x, is_edge)
        slope, share = float(fitted.coef_[0, 0] / spread), 1 - float(is_edge.mean())
        intercepts = fitted.intercept_ - slope * centres + (fitted.coef_[0, 1:] if relations else 0)
        return cls(
            slope, float(intercepts[0]), share, (intercepts - intercepts[0])[:relations].tolist()
        )

    def carried(self, relations: list[Any], later: list[Any]) -> Self:
        """To a later graph's relations. A new one gets the mean shift."""
        shifts = dict(zip(relations, self.shifts, strict=True))
        usual = float(np.mean(self.shifts or 0))
        return self._replace(shifts=[shifts.get(name, usual) for name in later])

    def probabilities(
        self, scores: np.ndarray, prior: float | None = None, relations: np.ndarray | None = None
    ) -> np.ndarray:
        """`prior` is the share of true links among the pairs asked about."""
        from scipy.special import expit, logit

        shift = 0 if prior is None else logit(prior) + logit(self.non_edge_share)
        if self.shifts:
            shift = shift + np.array(self.shifts)[relations]
        return expit(self.slope * scores.astype(np.float64) + self.intercept + shift)
