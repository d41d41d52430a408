"""The decoder for relations that the types of their ends do not tell apart: an operator for each.

The operator mixes each coordinate with one other, as a complex number's product does, so (a, b)
and (b, a) differ. Without a direction it is a positive diagonal, which both ends can share.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from biggae.graph import Schema
from biggae.kernels import take
from biggae.kernels.logistic import cross_entropy
from biggae.kernels.segments import etype_sums
from biggae.models.decoders.by_etype import EtypeDecoder, Queries
from biggae.models.decoders.softmax import Softmax

CONTRASTS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 6.0, 8.0, 12.0)
PENALTY = 0.07  # on a query's squared length. Without it the table memorises the training edges


class RelationalDecoder(EtypeDecoder):
    def __init__(
        self, schema: Schema, widths: list[int], temperature: float, roles: int = 1
    ) -> None:
        """With two `roles`, it starts by matching the src's past with the dst itself."""
        # With relations, the types of the two ends give most directions away.
        direction_alone = schema.directed and not schema.relations and roles == 1
        contrasts = CONTRASTS if direction_alone else (1.0,)
        super().__init__(schema, widths, Softmax(temperature), contrasts)
        self.judges_direction, shape = direction_alone, (len(schema.edge_types), sum(widths))
        self.relation_diagonal = nn.Parameter(torch.ones(shape))
        self.relation_cross = None if schema.symmetric else nn.Parameter(torch.zeros(shape))
        if roles == 2 and self.relation_cross is not None:
            one_way = slice(schema.paired // 2)
            self.relation_diagonal.data[one_way] = 0
            for part in self.columns:
                self.relation_cross.data[one_way, (part.start + part.stop) // 2 : part.stop] = 2

    def operators(self, columns: slice) -> tuple[Tensor, Tensor]:
        """Of one part, a row per etype. A reverse has the transpose of its edge type's."""
        diagonal = self.relation_diagonal[:, columns]
        if self.relation_cross is None:
            return diagonal.square(), torch.zeros_like(diagonal)
        cross, paired = self.relation_cross[:, columns], self.schema.paired // 2
        if paired < len(cross):  # the others are symmetric
            diagonal = torch.cat([diagonal[:paired], diagonal[paired:].square()])
            cross = pad(cross[:paired], (0, 0, 0, len(cross) - paired))
        both_ends = torch.stack([cross, cross.flip(1)], dim=1)
        return diagonal.repeat_interleave(2, dim=0), both_ends.flatten(0, 1)

    def _losses(self, z: Tensor, columns: slice, batch: Queries) -> Iterator[Tensor]:
        rows = batch.nodes, batch.targets, batch.pool, *([] if batch.near is None else batch.near)
        sources, targets, pooled, *near = take(z, torch.cat(rows)).split(list(map(len, rows)))
        diagonal, cross = (operator / self.temperature for operator in self.operators(columns))
        straight, flipped = etype_sums(sources, batch.segments, diagonal), sources.flip(1)
        queries = straight + etype_sums(flipped, batch.segments, cross)
        scores = (queries * targets).sum(dim=1) + batch.terms
        of_near = torch.stack([(queries * rows).sum(dim=1) for rows in near]) if near else None
        yield from batch.losses(queries, pooled, scores, of_near)
        yield (queries * queries).sum() * (PENALTY * self.temperature / len(queries))
        if not (self.schema.keeps_loops or self.judges_direction):
            return
        # Where the same edge is, from its other end.
        reverses = take(batch.order.argsort().roll(len(queries) // 2), batch.order)
        if self.schema.keeps_loops:  # the query itself is then a candidate, and a close one
            itself = (queries * sources).sum(dim=1) + take(batch.opposite_terms, reverses)
            yield cross_entropy(scores - itself, as_edge=1, weights=batch.nodes != batch.targets)
        if self.judges_direction:
            transposed = straight + etype_sums(flipped, batch.segments, cross.flip(0))
            opposite = (transposed * targets).sum(dim=1) + batch.opposite_terms
            opposite = opposite + take(batch.opposite_terms, reverses)
            yield cross_entropy(scores + take(batch.terms, reverses) - opposite, as_edge=1)
