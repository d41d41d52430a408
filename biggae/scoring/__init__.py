"""Scorers: the score of pairs, and the best K for queries, under an edge type."""

from biggae.scoring.approximate import ApproximateSearch
from biggae.scoring.base import Excluded, Histories, ModelScorer, Scorer, Top, prefixed, unprefixed
from biggae.scoring.degrees import LearnedDegrees, degree_baselines, degree_term
from biggae.scoring.dot import DotScorer
from biggae.scoring.embeddings import EmbeddingScorer
from biggae.scoring.relational import Latest, Operators, RelationalScorer
