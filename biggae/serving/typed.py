"""A trained model whose edges have types. For one relation it is a plain model again.

With a direction that one has two sides: every node as a source, and every node as a target.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from biggae.config import EdgeSet, PairSettings, TableSettings
from biggae.errors import UserError
from biggae.graph.adjacency import Adjacency
from biggae.graph.split import sorted_set
from biggae.metrics.triples import HeldTriples
from biggae.ops.common_neighbours import sum_over_common
from biggae.ops.search import InnerProduct
from biggae.ops.triples import TripleScorer
from biggae.runs.embedding import EmbeddingCache
from biggae.serving.calibration import Calibration
from biggae.serving.history import History
from biggae.serving.model import TrainedModel
from biggae.serving.naming import Directory, EdgeList
from biggae.serving.sums import NeighbourSums

KEPT_RELATIONS = 4  # each holds vectors for all nodes


@dataclass(repr=False, eq=False, kw_only=True)
class TypedModel(TrainedModel):
    """Its own `z` is what all relations start from."""

    triples: TripleScorer
    _kept: dict[int, "RelationModel"] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        matrices: EmbeddingCache,
        edges: EdgeSet = "all",
        calibrated: bool = False,
        detailed: bool = False,
    ) -> Self:
        run, graph, triples = matrices.run, matrices.graph, matrices.triples(edges)
        scorer, dropped = InnerProduct(triples.z).on(matrices.device), graph.summary["light_rows"]
        model = cls(
            Directory.of(graph), scorer, graph.adjacency(edges), False, dropped, triples=triples
        )
        if detailed:
            model.sums = NeighbourSums.of(matrices.layers(edges))
            model.columns = {side.name: graph.columns(side) for side in graph.sides}
        if (
            calibrated
            and (held := HeldTriples.of(run.graph, "val", run.inherited)).negatives.size
            and held.warm.size
        ):
            own = matrices if graph is run.graph else EmbeddingCache(run)
            fitted = Calibration.fit(
                held.warm, held.negatives, own.triples("train").scores, run.types.relations
            )
            shifts = dict(zip(run.graph.relations, fitted.shifts, strict=True))
            usual = float(np.mean(fitted.shifts or 0))
            model.calibration = fitted._replace(
                shifts=[shifts.get(name, usual) for name in graph.relations]
            )
        return model

    def about(self, relation: Any) -> "RelationModel":
        number, kept = self.directory.relation(relation), self._kept
        found = kept.get(number) or RelationModel.within(self, number)
        self._kept = dict(
            [*(kept | {number: found}).items()][-KEPT_RELATIONS:]
        )  # whole, for threads
        return found

    def edges_in(self, pairs: Any, settings: PairSettings, all_known: bool = True) -> np.ndarray:
        edges = self.directory.edge_list(pairs, settings, (all_known,) * 2)
        asked = settings.relation
        relations, column = edges.relations, self.directory.reading.relation
        if (relations < 0).any():
            if asked is None and self.directory.relations[1:]:
                raise UserError(
                    f"the pairs need a column {column!r}, or give --relation for them all"
                )
            relations = np.full_like(relations, self.directory.relation(asked))
        elif asked not in (None, column) and (relations != self.directory.relation(asked)).any():
            raise UserError(
                f"the pairs have other relations than --relation {asked!r}; drop the flag"
            )
        return np.vstack([edges.nodes, relations])

    def scores(self, edges: np.ndarray) -> np.ndarray:
        return self.triples.scores(edges)

    def match(self) -> pa.Table:
        if self.triples.types.directed or self.directory.relations[1:]:
            raise UserError(
                "match pairs nodes off by one score, so it takes no --directed and no --relation"
            )
        return self.about(None).match()


@dataclass(repr=False, eq=False, kw_only=True)
class RelationModel(TrainedModel):
    whole: TypedModel
    relation: int

    @classmethod
    def within(cls, whole: TypedModel, relation: int) -> Self:
        triples, directory, columns = whole.triples, whole.directory, whole.columns
        if triples.types.directed:
            directory, columns = (
                directory.doubled(),
                dict.fromkeys(["src", "dst"], columns.get("node")),
            )
        ends = enumerate(directory.sides)
        z = torch.cat(
            [
                triples.vectors(np.arange(side.start, side.stop) % len(triples.z), relation, end)
                for end, side in ends
            ]
        )
        scorer, known = InnerProduct(z).on(whole.scorer.device), _of_relation(whole.known, relation)
        return cls(
            directory,
            scorer,
            known,
            True,
            whole.dropped_rows,
            columns=columns,
            whole=whole,
            relation=relation,
        )

    @property
    def is_doubled(self) -> bool:
        return self.whole.triples.types.directed

    def rows_about(self, edges: EdgeList) -> np.ndarray:
        return np.isin(edges.relations, [-1, self.relation])

    def history(self, given: Any, reading: TableSettings, end: int) -> History:
        return RelationHistory(self, given, reading, end)

    def shared_neighbours(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """By any relation and in either direction, each once."""
        count = len(self.whole.z)
        ends = sorted_set(np.append(src, dst) % count)
        rows, nodes = self.whole.known.neighbours(ends)
        pairs = np.stack([ends[rows], nodes])
        plain = Adjacency.of(count, *pairs[:, pairs[0] != pairs[1]])
        return sum_over_common(plain, np.ones(count, np.float32), src % count, dst % count)

    def reasons(self, edges: Adjacency | None, row: int, answers: np.ndarray) -> np.ndarray:
        """A reason is a neighbour by any relation, in either direction."""
        whole, triples, count = self.whole, self.whole.triples, len(self.whole.z)
        assert whole.sums
        end = int(answers[0] >= self.directory.sides[0].stop)
        seen_from = triples.queries(answers % count, triples.types.kind(self.relation, end)).numpy()
        row = row if edges else row % count
        found = whole.sums.reasons(whole.known, edges or whole.known, row, seen_from)
        return np.where(found < 0, -1, found + self.is_doubled * end * count)


class RelationHistory(History):
    """Its rows may be of any relation. One without a column of them is of the relation asked."""

    def _visit(self, model: Any, edges: EdgeList, rows: np.ndarray, end: int) -> None:
        whole, count, about = model.whole, len(self.ids), model.rows_about(edges)
        graph, triples, types = whole.known, whole.triples, whole.triples.types
        ids, known = (
            np.where(self.ids < 0, -1, self.ids % types.nodes),
            np.flatnonzero(self.ids >= 0),
        )
        nodes = np.where(edges.nodes < 0, -1, edges.nodes % types.nodes)
        relations = np.where(about, model.relation, edges.relations)
        fresh = (edges.weights > 0) & (
            (nodes[end] < 0) | ~graph.contains(*nodes.clip(min=0), relations)
        )
        weights = np.ones(len(rows)) if graph.weights is None else edges.weights
        new = [own[fresh] for own in (rows, nodes[1 - end], types.kind(relations, end), weights)]
        places, slots = graph.slots(ids[known])
        weights = np.ones(len(slots)) if graph.weights is None else graph.weights[slots]
        old = known[places], graph.indices[slots], graph.kinds[slots], weights
        joined = map(np.concatenate, zip(old, new, strict=True))
        added, every = (_typed_rows(count, *own) for own in (new, joined))

        visitors = whole.sums.visitors(graph, added, every, ids, whole.z, whole.parts)
        side, kind = model.directory.ends[end], types.kind(model.relation, end)
        last = model.z[side.start : side.stop, -1]
        last = torch.where(torch.from_numpy(ids >= 0), model.z[self.ids, -1], last.median())
        z = replace(triples, z=visitors.z).operated(np.arange(count), kind)
        self.visitors = visitors._replace(z=torch.column_stack([z, last]))
        entries = [
            (rows[about], edges.nodes[1 - end, about]),
            model.known.neighbours(self.ids[known]),
        ]
        entries += [] if types.oriented else [(known, ids[known])]
        self.barred = Adjacency.of(count, *np.hstack(entries))

    def usual_popularity(self, model: TrainedModel) -> np.ndarray:
        return np.ones(len(self.ids), np.float32)  # the degree terms say what a relation can take


def _typed_rows(
    count: int, rows: np.ndarray, nodes: np.ndarray, kinds: np.ndarray, weights: np.ndarray
) -> Adjacency:
    (rows, kinds, nodes), firsts = np.unique([rows, kinds, nodes], axis=1, return_index=True)
    weights = weights[firsts].astype(np.float32)
    strength = np.bincount(rows, weights, count).astype(np.float32)
    return Adjacency(rows.searchsorted(np.arange(count + 1)), nodes, strength, weights, kinds)


def _of_relation(edges: Adjacency, relation: int) -> Adjacency:
    """With a direction, the sources' rows and then the targets'."""
    types, offsets, neighbours = edges.types, [np.zeros(1, np.int64)], []
    assert edges.kinds is not None
    for end in range(1 + types.directed):
        kinds = [types.kind(relation, own) for own in ([end] if types.directed else [0, 1])]
        slots = np.flatnonzero((edges.kinds == kinds[0]) | (edges.kinds == kinds[-1]))
        offsets.append(slots.searchsorted(edges.indptr[1:]) + offsets[-1][-1])
        neighbours.append(edges.indices[slots] + types.nodes * (types.directed and not end))
    indptr = np.concatenate(offsets)
    return Adjacency(indptr, np.concatenate(neighbours), np.diff(indptr).astype(np.float32))


def model_of(matrices: EmbeddingCache, *arguments: Any, **options: Any) -> TrainedModel:
    return (TypedModel if matrices.graph.types else TrainedModel).of(
        matrices, *arguments, **options
    )
