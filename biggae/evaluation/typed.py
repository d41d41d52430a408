"""`evaluate` for edges with types, beside baselines that know in- and out-degrees."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from biggae.console import progress
from biggae.errors import UserError
from biggae.evaluation.foreign import read_embeddings
from biggae.graph.folder import Graph
from biggae.graph.roles import Roles
from biggae.metrics.estimates import auc
from biggae.metrics.labels import probe_labels
from biggae.metrics.triples import HeldTriples, TripleProtocols, degree_baselines, within_relations
from biggae.ops.triples import TripleScorer
from biggae.runs.embedding import EmbeddingCache
from biggae.serving.typed import TypedModel


def evaluate_typed(matrices: EmbeddingCache, ks: list[int], embeddings: Any) -> dict[str, Any]:
    run, graph = matrices.run, matrices.run.graph
    scorer = matrices.triples("train") if embeddings is None else _foreign(embeddings, graph)
    result: dict[str, Any] = {"val": None, "test": None, "baselines": {}}
    protocols = {}
    for split in ("val", "test"):
        held = HeldTriples.of(graph, split, run.inherited)
        result[f"{split}_edges_left_out"] = held.left_out
        if held:
            protocols[split] = TripleProtocols(graph, held)
    work = sum(own.work for own in protocols.values())
    if test := protocols.get("test"):
        work += test.work * (len(run.controls()) + len(degree_baselines(graph.roles("train"))))
    with progress("evaluate", work, "scores") as bar:
        for split, own in protocols.items():
            described = {"edges": len(own.held), "negatives": own.describe()}
            result[split] = own.judge(scorer, ks, bar.update) | described
        if test:
            twins = graph.summary["test_edges_with_reverse_in_training"]
            result["test"]["edges_with_reverse_in_training"] = twins
            for name, baseline in typed_baselines(matrices):
                result["baselines"][name] = test.judge(baseline, ks, bar.update)
    return result | {"labels": probe_labels(graph, scorer.z)}


def typed_baselines(matrices: EmbeddingCache) -> Iterator[tuple[str, TripleScorer]]:
    for name, weights in matrices.run.controls().items():
        yield name, matrices.triples("train", weights)
    yield from degree_baselines(matrices.run.graph.roles("train")).items()


def _foreign(given: Any, graph: Graph) -> TripleScorer:
    """A src and a dst vector per node, side by side. A table without `side` has one for both."""
    if graph.relations:
        raise UserError(
            "--embeddings have one score per pair, so they take no graph with --relation"
        )
    z = torch.cat([read_embeddings(given, graph, end) for end in ("src", "dst")], dim=1)
    columns = torch.arange(z.shape[1])
    second = columns >= (half := z.shape[1] // 2)
    cross = torch.stack([second, ~second]).float()
    return TripleScorer(graph.types, z, torch.zeros_like(cross), cross, columns.roll(half), None)


def typed_auc(model: TypedModel, edges: np.ndarray) -> float:
    """Of edges that are new and warm, against non-edges that their relations could take."""
    edges = edges[:, (edges >= 0).all(axis=0)]
    roles: Roles = model.triples.last.roles  # type: ignore[union-attr]
    edges = edges[:, roles.are_warm(edges) & ~model.known.contains(*edges)]
    drawn = roles.non_edges(edges, model.known, np.random.default_rng(0))
    contest = edges, drawn[:, ~np.isin(roles.types.pack(drawn), roles.types.pack(edges))]
    if not all(own.size for own in contest):
        raise UserError("no edge to score is both new and between nodes that have a known one")
    return auc(*within_relations(list(map(model.scores, contest)), contest)).value
