"""The decoder for edges with types: the cosine, and a term for each end's degrees by that type."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn, where
from torch.nn.functional import hardtanh

from biggae.config import EdgeSet
from biggae.graph import Graph, Nodes, Schema
from biggae.kernels import Csr, Pairs, Segments, formula, order_of, pair_scores, take
from biggae.kernels.softmax import SoftmaxRows, sampled_softmax
from biggae.models.decoders.base import Decoder, Terms
from biggae.models.decoders.cosine import TABLE_SHARES
from biggae.models.decoders.softmax import Softmax
from biggae.models.encoders.base import Parts, as_parts
from biggae.sampling import EdgeBatch, NearNegatives, Pools
from biggae.scoring import LearnedDegrees, Operators, RelationalScorer, degree_term

DEGREE_WEIGHTS = (1.0, 0.25, 0.5, 0.75, 1.5, 2.5, 4.0)
FINER_DEGREE_WEIGHTS = (0.1, 0.65, 0.85, 1.2)


class Queries(NamedTuple):
    """A batch's edges from both ends, in the order of their etypes."""

    order: Tensor  # their places in cat([src, dst])
    segments: Segments  # one each
    nodes: Tensor
    targets: Tensor
    terms: Tensor  # the target's degree term
    opposite_terms: Tensor  # and what it would be at the query's end
    rows: SoftmaxRows
    pool: Tensor
    pool_weights: Tensor  # etypes × pool, with the degree terms
    pairs: Pairs  # the edges, and then any near negatives
    drawn: NearNegatives | None
    near: Tensor | None  # rows × queries: those negatives
    near_terms: Tensor | None  # their degree terms, or -inf for one that is not usable

    def losses(
        self, queries: Tensor, pooled: Tensor, scores: Tensor, near: Tensor | None
    ) -> Iterator[Tensor]:
        """Each must pick its target out of the pool and its near negatives, as in `Softmax`."""
        if near is not None and self.near_terms is not None:
            own, scores = scores, torch.cat([scores[None], near + self.near_terms]).logsumexp(dim=0)
            yield (self.rows.targets.values * (scores - own)).sum()
        yield sampled_softmax(queries, pooled, self.pool_weights, scores, self.rows)


class EtypeDecoder(Decoder):
    unit_length = True
    reverses: Tensor  # of each etype

    def __init__(
        self,
        schema: Schema,
        widths: list[int],
        softmax: Softmax,
        contrasts: Sequence[float] = (1.0,),
        first_slopes: Sequence[float] = (),
    ) -> None:
        """`widths` are those of the encoder's parts. The slopes stand in for `softmax`'s prior."""
        super().__init__(
            table_share=TABLE_SHARES if widths[1:] else (1.0,),
            degree_weight=DEGREE_WEIGHTS + FINER_DEGREE_WEIGHTS * schema.has_ntypes,
            contrast=contrasts,
        )
        self.schema, self.softmax, self.temperature = schema, softmax, softmax.temperature
        self.columns = [slice(*ends) for ends in pairwise(np.cumsum([0, *widths]).tolist())]
        reverses = schema.reverse(np.arange(schema.num_etypes))
        self.register_buffer("reverses", torch.from_numpy(reverses), persistent=False)
        slopes = torch.tensor(first_slopes or [1.0, 2.0 * bool(schema.relations), 0, 0])
        shape = len(schema.edge_types), 2 - schema.symmetric, 1
        self.relation_slopes = nn.Parameter(slopes.repeat(shape))

    def operators(self, columns: slice) -> tuple[Tensor, Tensor]:
        """Of one part, as in `Operators`. Here they change nothing."""
        ones = torch.ones(self.schema.num_etypes, columns.stop - columns.start)
        return ones, torch.zeros_like(ones)

    def loss(self, z: Parts, edges: EdgeBatch, negatives: Pools, mu: Tensor | None) -> Tensor:
        queries = self._queries(edges, negatives)
        parts = zip(as_parts(z), self.columns, strict=True)
        return torch.stack([loss for part in parts for loss in self._losses(*part, queries)]).sum()

    def _losses(self, z: Tensor, columns: slice, batch: Queries) -> Iterator[Tensor]:
        count = len(batch.order) // 2
        products, pooled, queries = pair_scores(z, batch.pairs, batch.pool, batch.nodes)
        # A column per end. The first row is its target, and any others are its near negatives.
        temperature = self.softmax.temperature_for(products[count:].detach(), batch.drawn)
        logits = torch.cat([products[:count], products]).view(-1, 2 * count) / temperature
        logits = logits.index_select(1, batch.order)
        return batch.losses(queries, pooled / temperature, logits[0] + batch.terms, logits[1:])

    def _queries(self, edges: EdgeBatch, negatives: Pools) -> Queries:
        (pool,), of_pool, near = negatives.rows, negatives.degrees, negatives.near
        assert edges.etype_degrees is not None and of_pool is not None and negatives.weights
        order, ends = order_of(edges.etypes), (edges.etypes, *edges, edges.degrees)
        etypes, reverses, nodes, targets, degrees = _ends(order, *ends)
        slopes, along = self.relation_slopes.flatten(0, 1), edges.etype_degrees[:, order]
        both_ways = take(slopes, torch.cat([reverses, etypes])).view(2, len(order), -1)
        terms, opposite_terms = degree_term(both_ways, along, along.flip(0), degrees)

        near_rows = near_terms = None
        if near and near.degrees is not None:
            near_rows, (along, against) = near.rows[:, order], near.degrees[..., order]
            near_terms = degree_term(both_ways[0], along, against, edges.degrees[near_rows])
            near_terms = near.with_worth(where(near.usable[:, order], near_terms, -math.inf))

        counts = of_pool, take(of_pool, self.reverses), take(edges.degrees, pool)
        places, weights = edges.merged(pool, negatives.weights[0])
        weights = weights * hardtanh(degree_term(slopes[:, None], *counts), -math.inf, 30).exp()
        if negatives.takes is not None:
            weights = weights * take(negatives.takes, self.reverses)

        each = torch.arange(len(order) + 1, device=pool.device)
        shares = take(self.softmax.shares(edges), order)
        excluded = places[torch.stack([nodes, targets], dim=1)]
        groups = edges.groups_of(nodes, pool)
        rows = SoftmaxRows(Csr(each, each[:-1], shares), reverses, excluded, groups)
        of_ends = order, Segments(each, etypes), nodes, targets, terms, opposite_terms
        pairs = near.pairs if near else edges
        return Queries(*of_ends, rows, pool, weights, pairs, near, near_rows, near_terms)

    def part_weights(self, weights: Sequence[float]) -> list[float]:
        shares = (1 - weights[0], weights[0])[-len(self.columns) :]
        return [share / self.temperature for share in shares]

    def scorer(
        self, z: Tensor, graph: Graph, split: EdgeSet, nodes: np.ndarray | None = None
    ) -> RelationalScorer:
        degrees = self._degrees(graph, split, nodes, *self.score_weights.tolist()[1:])
        return RelationalScorer(z, self._on_host(self.columns), degrees)

    def terms(self, parts: list[Tensor], graph: Graph, nodes: Nodes) -> Terms:
        products = [
            RelationalScorer(part, self._on_host([columns]), None)
            for part, columns in zip(parts, self.columns, strict=True)
        ]
        degrees = cache(partial(self._degrees, graph, "train", nodes, 1))
        return lambda weights: [
            *zip(self.part_weights(weights), products, strict=True),
            (weights[1], degrees(weights[2])),
        ]

    def _degrees(
        self, graph: Graph, split: EdgeSet, nodes: Nodes | None, weight: float, contrast: float
    ) -> LearnedDegrees:
        slopes = self.relation_slopes.detach().flatten(0, 1).cpu()
        return LearnedDegrees(graph.etype_degrees(split), slopes, weight, contrast, nodes)

    @torch.no_grad()
    def _on_host(self, parts: list[slice]) -> Operators:
        by_part = zip(*map(self.operators, parts), strict=True)
        diagonal, cross = (torch.cat(matrices, dim=1).cpu() for matrices in by_part)
        swap = torch.cat([torch.arange(part.start, part.stop).flip(0) for part in parts])
        return Operators(diagonal, cross, swap - parts[0].start)


@formula(*[torch.int64] * 5)
def _ends(
    end: Tensor, etypes: Tensor, src: Tensor, dst: Tensor, degrees: Tensor
) -> tuple[Tensor, ...]:
    """At places in cat([src, dst]): the etype, its reverse, the end, the other and its degree."""
    first, second = take(src, end % len(src)), take(dst, end % len(src))
    own, other = where(end < len(src), first, second), where(end < len(src), second, first)
    reverse = take(etypes, (end + len(src)) % len(etypes))
    return take(etypes, end), reverse, own, other, take(degrees, other)
