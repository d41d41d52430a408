"""The table of `outliers`: nodes from the most unusual down."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from biggae.config import EdgeSet, OutlierSettings
from biggae.errors import UserError
from biggae.scoring.outliers import surprisals
from biggae.serving.directory import Directory, Side
from biggae.serving.where import rows_where

if TYPE_CHECKING:
    from biggae.runs.embedding import EmbeddingCache


def surprisals_of(cache: "EmbeddingCache", edges: EdgeSet) -> np.ndarray:
    """With the graph's features even if the model ignores them."""
    graph, z = cache.graph, cache.first_stage(edges).without_degree(cache.run.preset.popularity)
    x = graph.features(graph.transform) if graph.transform else None
    return surprisals(z, graph.adjacency(edges), graph.schema, x, cache.run.checkpoints.scratch)


def outlier_table(
    found: np.ndarray,
    directory: Directory,
    columns: Mapping[str, pa.Table],
    settings: OutlierSettings,
) -> pa.Table:
    """`found` are the `surprisals`. A filter changes the ranks, and never a score."""
    if settings.side and not directory.schema.bipartite:
        raise UserError("--side needs a graph prepared with --bipartite")
    sides = directory.chosen(directory.by_type(), settings.side, settings.type)
    chosen = _chosen(sides, columns, settings)
    nodes, scores = np.concatenate(list(chosen.values())), found.sum(axis=1)
    nodes = nodes[np.argsort(-scores[nodes], kind="stable")[: settings.top]]
    by_side = (directory.vector_table(s, [*chosen], nodes[s.ntype.holds(nodes)]) for s in chosen)
    places = np.concatenate([np.flatnonzero(side.ntype.holds(nodes)) for side in chosen])
    labels = pa.concat_tables(by_side).take(places.argsort())
    whole = scores[nodes]
    of_features = np.divide(found[nodes, 1], whole, out=np.zeros_like(whole), where=whole > 0)
    figures = {"score": whole, "rank": np.arange(1, len(nodes) + 1)}
    figures |= {"link_share": 1 - of_features, "feature_share": of_features}
    return pa.table({"id": None} | figures | dict(zip(labels.column_names, labels, strict=True)))


def _chosen(
    sides: list[Side], columns: Mapping[str, pa.Table], settings: OutlierSettings
) -> dict[Side, np.ndarray]:
    if not settings.where:
        return {side: side.ntype.nodes for side in sides}
    rows = rows_where({side.ntype.name: columns[side.ntype.name] for side in sides}, settings.where)
    if not any(map(np.any, rows)):
        raise UserError(f"no node is left after --where {settings.where!r:.200}")
    return {side: side.ntype.nodes[kept] for side, kept in zip(sides, rows, strict=True)}
