"""Scores from the two ends' degrees by etype: the relational decoder's term, and baselines."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from biggae.graph import EtypeDegrees, Etypes, Nodes
from biggae.scoring.base import Scorer

OFFSET = 8.0  # c in the coordinate c + term/c, whose products are about c² + both ends' terms


@dataclass(eq=False)
class DegreeProduct(Scorer):
    degrees: EtypeDegrees

    @abstractmethod
    def coordinate(self, nodes: Nodes, etypes: Etypes) -> np.ndarray:
        """A node's factor in the score of an edge that leaves it with this etype."""

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        reverses = self.degrees.schema.reverse(etypes)
        return self.coordinate(src, etypes) * self.coordinate(dst, reverses)

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        return self.add_to(torch.zeros(len(queries), len(candidates)), queries, candidates, etypes)

    def add_to(self, scores: Tensor, queries: Nodes, candidates: Nodes, etypes: Etypes) -> Tensor:
        """It is quickest if the queries are sorted by etype."""
        etypes = np.broadcast_to(etypes, len(queries))
        of_queries = torch.from_numpy(self.coordinate(queries, etypes)).to(scores.device)
        for start, stop in pairwise([*np.flatnonzero(np.diff(etypes, prepend=-1)), len(etypes)]):
            found = self.coordinate(candidates, self.degrees.schema.reverse(etypes[start]))
            others = torch.from_numpy(found).to(scores.device)
            scores[start:stop].addr_(of_queries[start:stop], others)
        return scores


def degree_term(slopes: Tensor, along: Tensor, against: Tensor, total: Tensor) -> Tensor:
    """From a node's degree by an etype, by its reverse, and in all."""
    first, second, third, fourth = slopes.unbind(-1)
    term = first * along.log1p() + second * along.clamp(max=1)
    return term + third * against.log1p() + fourth * total.log1p()


@dataclass(eq=False)
class LearnedDegrees(DegreeProduct):
    slopes: Tensor  # a row per etype
    weight: float
    contrast: float  # the factor on what sets a term apart from that of the opposite edge
    nodes: np.ndarray | None = None  # the node of each row that it is asked for, if not itself

    def coordinate(self, nodes: Nodes, etypes: Etypes) -> np.ndarray:
        degrees, reverses = self.degrees, self.degrees.schema.reverse(etypes)
        nodes = nodes if self.nodes is None else self.nodes[nodes]
        in_all = degrees.adjacency.degrees_of(nodes)
        counts = degrees(nodes, etypes), degrees(nodes, reverses), in_all
        along, against, total = (torch.from_numpy(count).float() for count in counts)
        term = degree_term(self.slopes[np.array(etypes)], along, against, total)
        if self.contrast != 1:
            opposite = degree_term(self.slopes[reverses], against, along, total)
            term = term + (self.contrast - 1) * (term - opposite) / 2
        return ((OFFSET + term / OFFSET) * self.weight**0.5).numpy()


@dataclass(eq=False)
class Attachment(DegreeProduct):
    with_src: bool

    def coordinate(self, nodes: Nodes, etypes: Etypes) -> np.ndarray:
        counted = self.with_src | self.degrees.schema.is_reverse(etypes)
        return np.where(counted, self.degrees(nodes, etypes) + 0.5, 1).astype(np.float32)


def degree_baselines(degrees: EtypeDegrees) -> dict[str, Scorer]:
    """Out-degree × in-degree within a relation, and for a direction alone also the in-degree."""
    found: dict[str, Scorer] = {"preferential_attachment": Attachment(degrees, True)}
    return found if degrees.schema.relations else found | {"in_degree": Attachment(degrees, False)}
