"""The decoder for edges with types: an operator per relation, and a term for each end's degrees.

The operator mixes each coordinate with one other, as a complex number's product does, so (a, b)
and (b, a) differ. Without a direction it is a positive diagonal, which both ends can share.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from biggae.graph.roles import Roles
from biggae.graph.types import EdgeTypes
from biggae.nn.decoders.base import Decoder
from biggae.nn.decoders.cosine import TABLE_SHARES
from biggae.nn.losses import merged, noise_source, reparametrised
from biggae.ops.a_hat import Bags
from biggae.ops.bag_sums import bag_sums
from biggae.ops.kernels import unit
from biggae.ops.softmax import Choices, choice_loss
from biggae.ops.sparse import Csr, Groups, take
from biggae.ops.triples import TripleScorer
from biggae.sampling.batches import Batch

DEGREE_WEIGHTS = (1.0, 0.25, 0.5, 0.75, 1.5, 2.5, 4.0)
CONTRASTS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0)
PENALTY = 0.07  # on a query's squared length. Without it the table memorises the training edges
OFFSET = 8.0  # c in the last coordinate, c + term/c, whose products are about c² + both terms


def degree_term(slopes: Tensor, own: Tensor, opposite: Tensor, degrees: Tensor) -> Tensor:
    """From a node's edges at this end of the relation, at its other end, and in all."""
    first, second, third, fourth = slopes.unbind(-1)
    return (
        first * own.log1p()
        + second * own.clamp(max=1)
        + third * opposite.log1p()
        + fourth * degrees.log1p()
    )


@dataclass(frozen=True)
class DegreeCoordinate:
    slopes: Tensor  # a row per kind
    weight: float
    contrast: float
    roles: Roles
    degrees: np.ndarray

    def __call__(self, nodes: np.ndarray, kinds: Any) -> np.ndarray:
        mirrored = self.roles.types.mirror(kinds)
        counts = (
            self.roles.count(nodes, kinds),
            self.roles.count(nodes, mirrored),
            self.degrees[nodes],
        )
        own, opposite, degrees = (torch.from_numpy(count).float() for count in counts)
        term = degree_term(self.slopes[kinds], own, opposite, degrees)
        if self.contrast != 1:
            reverse = degree_term(self.slopes[mirrored], opposite, own, degrees)
            term = term + (self.contrast - 1) * (term - reverse) / 2
        return ((OFFSET + term / OFFSET) * self.weight**0.5).numpy()


class Asks(NamedTuple):
    """A batch's edges from both ends, in the order of the askers' kinds."""

    bags: Bags  # one each
    askers: Tensor
    wanted: Tensor
    twins: Tensor  # where the same edge is asked from its other end
    terms: Tensor  # the wanted node's degree term
    reverse_terms: Tensor  # and what it would be at the asker's end
    choices: Choices
    pool_weights: Tensor  # kinds × pool, with the degree terms


class RelationalDecoder(Decoder):
    """Its blend is the table's share of the score, the weight of the degree terms, and the
    contrast: the factor on what sets those terms apart from the reverse edge's.
    """

    unit_length = True

    def __init__(
        self, types: EdgeTypes, sizes: Sequence[int], widths: list[int], temperature: float
    ) -> None:
        """`widths` are those of the encoder's parts."""
        # With relations, the types of the two ends give most directions away.
        contrasts = CONTRASTS if types.directed and not types.relations else (1.0,)
        super().__init__([TABLE_SHARES if widths[1:] else (1.0,), DEGREE_WEIGHTS, contrasts])
        self.judges_direction = len(contrasts) > 1
        self.types, self.sizes, self.temperature = types, sizes, temperature
        self.columns = [slice(*ends) for ends in pairwise(np.cumsum([0, *widths]).tolist())]
        shape = max(1, types.relations), sum(widths)
        self.relation_diagonal = nn.Parameter(torch.ones(shape))
        self.relation_cross = nn.Parameter(torch.zeros(shape)) if types.oriented else None
        slopes = torch.tensor([1.0, 2.0 * bool(types.relations), 0, 0])
        self.relation_slopes = nn.Parameter(slopes.repeat(shape[0], 1 + types.oriented, 1))

    def operators(self, columns: slice) -> tuple[Tensor, Tensor]:
        """Of one part, a row per kind. The dst end has the transpose of the src end's."""
        diagonal = self.relation_diagonal[:, columns]
        if self.relation_cross is None:
            return diagonal.square(), torch.zeros_like(diagonal)
        cross = self.relation_cross[:, columns]
        both_ends = torch.stack([cross, cross.flip(1)], dim=1)
        return diagonal.repeat_interleave(2, dim=0), both_ends.flatten(0, 1)

    def loss(self, means: list[Tensor], logstds: list[Tensor], batch: Batch) -> Tensor:
        asks, noise, losses = self._asks(batch), noise_source(batch, means[0].device), []
        for index, (z, columns) in enumerate(zip(means, self.columns, strict=True)):
            if logstds:
                mu = z * math.sqrt(z.shape[1])  # as long as a draw from the prior
                drawn, kl, _ = reparametrised(mu, logstds[index], batch, [sum(self.sizes)], noise)
                z = unit(drawn)
                losses.append(kl)
            losses += self._losses(z, columns, asks, batch.pools[0])
        return torch.stack(losses).sum()

    def _losses(self, z: Tensor, columns: slice, asks: Asks, pool: Tensor) -> Iterator[Tensor]:
        """Each end of an edge must pick the other out of the pool."""
        rows = asks.askers, asks.wanted, pool
        own, others, pooled = take(z, torch.cat(rows)).split(list(map(len, rows)))
        diagonal, cross = (operator / self.temperature for operator in self.operators(columns))
        straight, flipped = bag_sums(own, asks.bags, diagonal), own.flip(1)
        queries = straight + bag_sums(flipped, asks.bags, cross)
        scores = (queries * others).sum(dim=1) + asks.terms
        yield choice_loss(queries, pooled, asks.pool_weights, scores, asks.choices)
        yield PENALTY * self.temperature * queries.square().sum(dim=1).mean()
        if self.types.keeps_loops:  # the asker itself is then a candidate, and a close one
            itself = (queries * own).sum(dim=1) + take(asks.reverse_terms, asks.twins)
            yield (softplus(itself - scores) * (asks.askers != asks.wanted)).mean()
        if self.judges_direction:  # and an edge must beat its reverse
            backward = ((straight + bag_sums(flipped, asks.bags, cross.flip(0))) * others).sum(
                dim=1
            )
            backward = backward + asks.reverse_terms + take(asks.reverse_terms, asks.twins)
            yield softplus(backward - scores - take(asks.terms, asks.twins)).mean()

    def _asks(self, batch: Batch) -> Asks:
        pairs, (pool,), typing, mirror = batch.pairs, batch.pools, batch.typing, self.types.mirror
        assert typing and batch.pool_weights
        by_kind = Groups.of(kinds := torch.cat([typing.kinds, mirror(typing.kinds)])).order
        ends = torch.cat([pairs.src, pairs.dst]), torch.cat([pairs.dst, pairs.src])
        kinds, askers, wanted, own, opposite = (
            take(column, by_kind) for column in (kinds, *ends, *typing.end_counts)
        )
        slopes, degrees = self.relation_slopes.flatten(0, 1), batch.seen.degrees.float()

        every = torch.arange(len(slopes), device=pool.device)
        counts = typing.pool_counts, take(typing.pool_counts, mirror(every)), take(degrees, pool)
        places, weights = merged(pool, batch.pool_weights[0], len(degrees))
        weights = weights * degree_term(slopes[:, None], *counts).clamp(max=30).exp()
        if self.types.bipartite:
            weights = weights * ((pool >= batch.src_rows) == (every[:, None] % 2 == 1))

        each = Csr.selecting(torch.arange(len(kinds), device=pool.device))
        shares = each.values if pairs.weights is None else take(pairs.weights.repeat(2), by_kind)
        barred = torch.stack([take(places, askers), take(places, wanted)], dim=1)
        return Asks(
            Bags(each.offsets, kinds),
            askers,
            wanted,
            take(by_kind.argsort().roll(len(pairs.src)), by_kind),
            degree_term(take(slopes, mirror(kinds)), own, opposite, take(degrees, wanted)),
            degree_term(take(slopes, kinds), opposite, own, take(degrees, wanted)),
            Choices(replace(each, values=shares / len(kinds)), mirror(kinds), barred),
            weights,
        )

    def part_weights(self, blend: Sequence[float]) -> list[float]:
        shares = (1 - blend[0], blend[0])[-len(self.columns) :]
        return [share / self.temperature for share in shares]

    def degree_coordinate(
        self, roles: Roles, degrees: np.ndarray, weight: float, contrast: float
    ) -> DegreeCoordinate:
        slopes = self.relation_slopes.detach().flatten(0, 1).cpu()
        return DegreeCoordinate(slopes, weight, contrast, roles, degrees)

    @torch.no_grad()
    def scorer(self, z: Tensor, roles: Roles, degrees: np.ndarray) -> TripleScorer:
        """On the host. The parts of `z` must have their weights already."""
        operators = map(self.operators, self.columns)
        diagonal, cross = (torch.cat(own, dim=1).cpu() for own in zip(*operators, strict=True))
        swap = torch.cat([torch.arange(own.start, own.stop).flip(0) for own in self.columns])
        last = self.degree_coordinate(roles, degrees, *self.blend.tolist()[1:])
        return TripleScorer(self.types, z, diagonal, cross, swap, last)

    def describe(self, blend: Sequence[float]) -> str:
        named = zip(
            ("table share", "degree weight", "contrast"), blend, self.blend_options, strict=True
        )
        return "".join(f"; {name} {value:g}" for name, value, options in named if options[1:])
