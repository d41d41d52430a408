"""The encoder's last layer, kept beside the embeddings: a sum over a node's neighbours.

Summing over other edges gives a history's vector, and the largest terms are the reasons of an
answer that no path leads to.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from biggae.graph import Adjacency
from biggae.graph.adjacency import ranges
from biggae.kernels import in_two_roles
from biggae.kernels.rows import TINY_NORM
from biggae.rerank.reasons import REASONS
from biggae.scoring import Histories

if TYPE_CHECKING:
    from biggae.runs.embedding import Embeddings


@dataclass(frozen=True)
class NeighbourSums:
    messages: np.ndarray  # what each node adds to its neighbours' parts
    widths: list[int]  # of the parts' sums
    weights: list[float]  # of the parts in a score
    unit_length: bool  # whether each part is scaled to it
    etype_scales: np.ndarray | None = None  # what each etype multiplies a message by
    self_weight: float = 0.0  # in the last part, of a node's own row of the table
    lengths: np.ndarray | None = None  # nodes × parts, before they were scaled to unit length
    in_order: bool = False  # whether the last part is a table's, summed in the order of time
    role_widths: list[int] | None = None  # of the encoder's parts, if each has two roles

    @classmethod
    def of(cls, layers: "Embeddings") -> "NeighbourSums":
        decoder, encoder = layers.decoder, layers.encoder
        weights = decoder.part_weights(decoder.score_weights.tolist())[: len(layers.widths)]
        scales = encoder.message_scales()
        reads_table = layers.table is not None and encoder.table_layer == encoder.depth - 1
        two_roles = encoder.roles == 2
        return cls(
            layers.messages().numpy(),
            [width // (1 + two_roles) for width in layers.widths],
            weights,
            decoder.unit_length,
            None if scales is None else scales.detach().cpu().numpy(),
            encoder.self_weight * reads_table,
            layers.lengths(),
            reads_table and layers.in_order,
            layers.widths if two_roles else None,
        )

    def fold_in(
        self,
        graph: Adjacency,
        added: Adjacency,
        whole: Adjacency,
        ids: np.ndarray,
        known: np.ndarray,
    ) -> Histories:
        """`added` are their new edges, and `whole` those with the graph's.

        `known` has the parts of the graph's nodes. A known node starts from those, so that with no
        new edge it keeps its vector.
        """
        graph, added = graph.propagating(), added.propagating()
        parts = np.zeros((len(ids), sum(self.widths)), np.float32)
        own, roots = self.messages[ids] * (ids >= 0)[:, None], whole.propagating().strength
        roots = np.sqrt(roots + 1)
        for row, (node, root) in enumerate(zip(ids, roots, strict=True)):
            nodes, terms = self._terms(graph, added, row)
            parts[row] = terms.sum(axis=0) / root
            if node >= 0:
                parts[row] += self._known_part(graph, node, root, known[node, self._columns])
            elif (self.self_weight or self.in_order) and len(nodes):
                table = slice(-self.widths[-1], None)  # it gets the row that --graph would give it
                own[row, table] = self.messages[nodes, table].mean(axis=0)
                parts[row, table] += own[row, table] * (1 / root**2 + self.self_weight)
        parts = self._unit(parts) if self.unit_length else parts
        if self.role_widths:
            halves = (torch.from_numpy(half).split(self.widths, 1) for half in (parts, own))
            parts = torch.hstack(list(map(in_two_roles, *halves, self.role_widths))).numpy()
        scales = np.sqrt(self.weights, dtype=np.float32).repeat(self.part_widths)
        return Histories(whole, ids, torch.from_numpy(parts), torch.from_numpy(parts * scales))

    def reasons(
        self, graph: Adjacency, edges: Adjacency, row: int, answers: np.ndarray
    ) -> np.ndarray:
        """For each answer's vector, the row's neighbours that add most to its score, or -1."""
        nodes, terms = self._terms(graph.propagating(), edges.propagating(), row)
        scales = self._scales / (self._lengths(terms.sum(axis=0)) if self.unit_length else 1)
        shares = (answers[:, self._columns] * scales) @ terms.T
        best = np.argsort(-shares, axis=1, kind="stable")[:, :REASONS]
        found = np.full((len(answers), REASONS), -1)
        found[:, : best.shape[1]] = np.where(
            np.take_along_axis(shares, best, 1) > 0, nodes[best], -1
        )
        return found

    def _known_part(
        self, graph: Adjacency, node: int, root: float, known: np.ndarray
    ) -> np.ndarray:
        """What a node has without its new edges, once they have made √(its degree + 1) `root`."""
        neighbours, loop = self._terms(graph, graph, node)[1].sum(axis=0), self.messages[node]
        before = (graph.strength[node] + 1) ** 0.5
        summed = neighbours / before + loop / before**2
        if self.unit_length:
            known = self._unit(known) * (
                self._lengths(summed + self.self_weight * loop)
                if self.lengths is None
                else self.lengths[node].repeat(self.widths)
            )
        return known - summed + neighbours / root + loop / root**2

    def _terms(self, graph: Adjacency, edges: Adjacency, row: int) -> tuple[np.ndarray, np.ndarray]:
        """A row's neighbours and their terms of ÂM, but for the row's own factor."""
        eids = slice(*edges.indptr[row : row + 2])
        nodes, weights = edges.indices[eids], 1 if edges.weights is None else edges.weights[eids]
        terms = self.messages[nodes] * (weights / (graph.strength[nodes] + 1) ** 0.5)[:, None]
        if edges.etypes is None:
            return nodes, terms
        if self.etype_scales is not None:
            terms *= self.etype_scales[edges.etypes[eids]]
        nodes, places = np.unique(nodes, return_inverse=True)  # one may be linked in several ways
        np.add.at(sums := np.zeros((len(nodes), terms.shape[1]), np.float32), places, terms)
        return nodes, sums

    @property
    def part_widths(self) -> list[int]:
        return self.role_widths or self.widths

    @property
    def _columns(self) -> np.ndarray:
        """Of an embedding, that hold the sums."""
        starts = np.cumsum([0, *self.part_widths[:-1]])
        return ranges(starts, np.array(self.widths))[1]

    @property
    def _scales(self) -> np.ndarray:
        return np.sqrt(self.weights, dtype=np.float32).repeat(self.widths)

    def _lengths(self, parts: np.ndarray) -> np.ndarray:
        """For each coordinate, the length of its part."""
        squares = np.add.reduceat(parts * parts, np.cumsum([0, *self.widths[:-1]]), axis=-1)
        return np.sqrt(squares).clip(min=TINY_NORM).repeat(self.widths, axis=-1)

    def _unit(self, parts: np.ndarray) -> np.ndarray:
        return parts / self._lengths(parts)
