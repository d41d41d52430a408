"""The decoder for edges with types: an operator per relation, and a term for each end's degrees.

The operator mixes each coordinate with one other, as a complex number's product does, so (a, b)
and (b, a) differ. Without a direction it is a positive diagonal, which both ends can share.
"""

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
from biggae.kernels import Csr, Segments, formula, order_of, take
from biggae.kernels.logistic import cross_entropy
from biggae.kernels.segments import etype_sums
from biggae.kernels.softmax import SoftmaxRows, merge_repeats, sampled_softmax
from biggae.models.decoders.base import Decoder, Terms
from biggae.models.decoders.cosine import TABLE_SHARES
from biggae.models.encoders.base import Parts, as_parts
from biggae.sampling import EdgeBatch, Pools
from biggae.scoring import LearnedDegrees, Operators, RelationalScorer, degree_term

DEGREE_WEIGHTS = (1.0, 0.25, 0.5, 0.75, 1.5, 2.5, 4.0)
CONTRASTS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 6.0, 8.0, 12.0)
PENALTY = 0.07  # on a query's squared length. Without it the table memorises the training edges


class Queries(NamedTuple):
    """A batch's edges from both ends, in the order of their etypes."""

    segments: Segments  # one each
    nodes: Tensor
    targets: Tensor
    reverses: Tensor  # where the same edge is, from its other end
    terms: Tensor  # the target's degree term
    opposite_terms: Tensor  # and what it would be at the query's end
    rows: SoftmaxRows
    pool_weights: Tensor  # etypes × pool, with the degree terms


class RelationalDecoder(Decoder):
    unit_length = True

    def __init__(self, schema: Schema, widths: list[int], temperature: float) -> None:
        """`widths` are those of the encoder's parts."""
        # With relations, the types of the two ends give most directions away.
        direction_alone = schema.directed and not schema.relations
        super().__init__(
            table_share=TABLE_SHARES if widths[1:] else (1.0,),
            degree_weight=DEGREE_WEIGHTS,
            contrast=CONTRASTS if direction_alone else (1.0,),
        )
        self.schema, self.temperature, self.judges_direction = schema, temperature, direction_alone
        self.columns = [slice(*ends) for ends in pairwise(np.cumsum([0, *widths]).tolist())]
        shape = len(schema.edge_types), sum(widths)
        self.relation_diagonal = nn.Parameter(torch.ones(shape))
        self.relation_cross = None if schema.symmetric else nn.Parameter(torch.zeros(shape))
        slopes = torch.tensor([1.0, 2.0 * bool(schema.relations), 0, 0])
        self.relation_slopes = nn.Parameter(slopes.repeat(shape[0], 2 - schema.symmetric, 1))

    def operators(self, columns: slice) -> tuple[Tensor, Tensor]:
        """Of one part, a row per etype. A reverse has the transpose of its edge type's."""
        diagonal = self.relation_diagonal[:, columns]
        if self.relation_cross is None:
            return diagonal.square(), torch.zeros_like(diagonal)
        cross = self.relation_cross[:, columns]
        both_ends = torch.stack([cross, cross.flip(1)], dim=1)
        return diagonal.repeat_interleave(2, dim=0), both_ends.flatten(0, 1)

    def loss(self, z: Parts, edges: EdgeBatch, negatives: Pools, mu: Tensor | None) -> Tensor:
        queries = self._queries(edges, negatives)
        parts = zip(as_parts(z), self.columns, strict=True)
        (pool,) = negatives.rows
        losses = [loss for part in parts for loss in self._losses(*part, queries, pool)]
        return torch.stack(losses).sum()

    def _losses(self, z: Tensor, columns: slice, batch: Queries, pool: Tensor) -> Iterator[Tensor]:
        """Each end of an edge must pick the other out of the pool."""
        rows = batch.nodes, batch.targets, pool
        sources, targets, pooled = take(z, torch.cat(rows)).split(list(map(len, rows)))
        diagonal, cross = (operator / self.temperature for operator in self.operators(columns))
        straight, flipped = etype_sums(sources, batch.segments, diagonal), sources.flip(1)
        queries = straight + etype_sums(flipped, batch.segments, cross)
        scores = (queries * targets).sum(dim=1) + batch.terms
        yield sampled_softmax(queries, pooled, batch.pool_weights, scores, batch.rows)
        yield (queries * queries).sum() * (PENALTY * self.temperature / len(queries))
        if self.schema.keeps_loops:  # the query itself is then a candidate, and a close one
            itself = (queries * sources).sum(dim=1) + take(batch.opposite_terms, batch.reverses)
            yield cross_entropy(scores - itself, as_edge=1, weights=batch.nodes != batch.targets)
        if self.judges_direction:
            transposed = straight + etype_sums(flipped, batch.segments, cross.flip(0))
            opposite = (transposed * targets).sum(dim=1) + batch.opposite_terms
            opposite = opposite + take(batch.opposite_terms, batch.reverses)
            yield cross_entropy(scores + take(batch.terms, batch.reverses) - opposite, as_edge=1)

    def _queries(self, edges: EdgeBatch, negatives: Pools) -> Queries:
        (pool,), of_pool, reverse = negatives.rows, negatives.degrees, self.schema.reverse
        assert edges.etype_degrees is not None and of_pool is not None and negatives.weights
        order = order_of(etypes := torch.cat([edges.etypes, reverse(edges.etypes)]))
        etypes, reverses, nodes, targets, degrees = _ends(order, etypes, *edges, edges.degrees)
        slopes, along = self.relation_slopes.flatten(0, 1), edges.etype_degrees[:, order]
        both_ways = take(slopes, torch.cat([reverses, etypes])).view(2, len(order), -1)
        terms, opposite_terms = degree_term(both_ways, along, along.flip(0), degrees)

        against = of_pool.unflatten(0, self.relation_slopes.shape[:2]).flip(1).flatten(0, 1)
        counts = of_pool, against, take(edges.degrees, pool)
        places, weights = merge_repeats(pool, negatives.weights[0], len(edges.degrees))
        weights = weights * hardtanh(degree_term(slopes[:, None], *counts), -math.inf, 30).exp()
        if self.schema.bipartite:
            is_dst = take(edges.seeds, pool) >= self.schema.src.stop
            every = torch.arange(len(slopes), device=pool.device)
            weights = weights * (is_dst == self.schema.is_reverse(every[:, None]))

        each = torch.arange(len(order) + 1, device=pool.device)
        shares = slopes.new_full(order.shape, 1 / len(order))
        if edges.weights is not None:
            shares *= take(edges.weights.repeat(2), order)
        ends = torch.stack([nodes, targets], dim=1)
        return Queries(
            Segments(each, etypes),
            nodes,
            targets,
            take(order.argsort().roll(len(edges.src)), order),
            terms,
            opposite_terms,
            SoftmaxRows(Csr(each, each[:-1], shares), reverses, places[ends]),
            weights,
        )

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
