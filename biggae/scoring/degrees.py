"""Scores from the two ends' degrees by etype: the relational decoder's term, and baselines."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, clamp_max, log1p

from biggae.graph import EtypeDegrees, Etypes, Nodes, locate, sorted_set
from biggae.kernels import CPU, as_tensor, formula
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
    if slopes.device == CPU:
        terms = map(torch.mul, slopes.unbind(-1), _features(along, against, total))
        return reduce(torch.add, terms)
    counts = torch.broadcast_tensors(along, against, total)  # on a GPU, in fewer launches
    features = torch.stack(_features(*(count.flatten() for count in counts)))
    with torch.autocast(total.device.type, enabled=False):
        return torch.einsum("...k,k...->...", slopes, features.view(-1, *counts[0].shape))


@formula(*[torch.float32] * 4, each=3)
def _features(along: Tensor, against: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    return log1p(along), clamp_max(along, 1.0), log1p(against), log1p(total)


@dataclass(eq=False)
class LearnedDegrees(DegreeProduct):
    slopes: Tensor  # a row per etype
    weight: float
    contrast: float  # the factor on what sets a term apart from that of the opposite edge
    nodes: np.ndarray | None = None  # the node of each row that it is asked for, if not itself

    def coordinate(self, nodes: Nodes, etypes: Etypes) -> np.ndarray:
        degrees, reverses = self.degrees, self.degrees.schema.reverse(etypes)
        nodes = self._nodes_at(nodes)
        in_all = degrees.adjacency.degrees_of(nodes)
        counts = degrees(nodes, etypes), degrees(nodes, reverses), in_all
        return self._from_counts(np.array(etypes), nodes, *map(torch.from_numpy, counts)).numpy()

    def add_to(self, scores: Tensor, queries: Nodes, candidates: Nodes, etypes: Etypes) -> Tensor:
        """A GPU takes all the queries' etypes at once."""
        if scores.device == CPU:
            return super().add_to(scores, queries, candidates, etypes)
        degrees, nodes = self.degrees, self._nodes_at(candidates)
        placed = partial(as_tensor, device=scores.device)
        reverses = degrees.schema.reverse(etypes := np.broadcast_to(etypes, len(queries)))
        both = sorted_set(np.append(etypes, reverses))
        along = scores.new_zeros(len(both), len(nodes))
        along.view(-1).scatter_(0, *map(placed, degrees.cells(both, nodes)))
        against = along[placed(locate(both, degrees.schema.reverse(both)))]
        total = placed(degrees.adjacency.degrees_of(nodes))
        others = self._from_counts(both[:, None], nodes, along, against, total)
        own = placed(self.coordinate(queries, etypes))
        return scores.addcmul_(own[:, None], others[placed(locate(both, reverses))])

    def _nodes_at(self, rows: Nodes) -> Nodes:
        return rows if self.nodes is None else self.nodes[rows]

    def _from_counts(self, etypes: np.ndarray, nodes: Nodes, *counts: Tensor) -> Tensor:
        along, against, total = (count.float() for count in counts)
        term = degree_term(self.slopes[etypes].to(along.device), along, against, total)
        if self.contrast != 1:
            slopes = self.slopes[self.degrees.schema.reverse(etypes)].to(along.device)
            opposite = degree_term(slopes, against, along, total)
            term = term + (self.contrast - 1) * (term - opposite) / 2
        if (trends := self.degrees.adjacency.trends) is not None:
            term = term + as_tensor(trends[nodes], term.device)
        return (OFFSET + term / OFFSET) * self.weight**0.5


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
