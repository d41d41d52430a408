"""A model beside what doing nothing clever gives, on the same held-out pairs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from biggae.console import progress
from biggae.errors import UserError
from biggae.evaluation.baselines import heuristics
from biggae.evaluation.foreign import foreign_scorer
from biggae.graph import EtypeDegrees
from biggae.metrics.estimates import auc
from biggae.metrics.heldout import SPLITS, Comparison, HeldOut
from biggae.metrics.labels import labelled_nodes, probe_labels
from biggae.metrics.protocols import Protocols
from biggae.runs.embedding import EmbeddingCache
from biggae.scoring import Scorer
from biggae.serving.model import TrainedModel


def evaluate_run(cache: EmbeddingCache, ks: list[int], embeddings: Any = None) -> dict[str, Any]:
    run, graph = cache.run, cache.run.graph
    foreign = None if embeddings is None else foreign_scorer(embeddings, graph)
    result: dict[str, Any] = {"val": None, "test": None, "baselines": {}, "labels": None}
    with progress("evaluate", None, "rankings") as bar:
        for split in SPLITS:
            held = HeldOut.of(graph, split, run.inherited)
            result[f"{split}_edges_left_out"] = held.left_out
            if held.all_edges.size:
                scorer = foreign or cache.scorer("train")
                protocols = Protocols(graph, held, scorer.costly)
                if split == "test":
                    protocols.add_costly()
                figures = protocols.judge(scorer, ks)
                result[split] = figures | protocols.describe()
                bar.update()
        if test := result["test"]:
            if (twins := graph.summary.get("test_edges_with_reverse_in_training")) is not None:
                test["edges_with_reverse_in_training"] = twins
            for name, baseline in baselines(cache):
                same = not scorer.costly and getattr(baseline, "z", None) is scorer.first_stage.z
                result["baselines"][name] = figures if same else protocols.judge(baseline, ks)
                bar.update()
    if len(labelled_nodes(graph)[0]):
        result["labels"] = probe_labels(graph, (foreign or cache.first_stage("train")).z)
    losses = {name: _clearly_higher(found, test) for name, found in result["baselines"].items()}
    lost = {name: metrics for name, metrics in losses.items() if metrics}
    return result | {"loses_to": lost, "decoder": run.preset.decoder}


def baselines(cache: EmbeddingCache) -> Iterator[tuple[str, Scorer]]:
    if cache.run.preset.decoder == "pair":
        yield "inner_product", cache.first_stage("train")
    for name, weights in cache.run.controls().items():
        yield name, cache.first_stage("train", weights).on(cache.device)
    yield from heuristics(cache.run.graph)


def auc_on_new_edges(model: TrainedModel, edges: np.ndarray) -> float:
    """Against as many non-edges of their types. Only warm nodes take part in either."""
    schema, known = model.schema, model.known
    degrees, edges = EtypeDegrees.of(schema, known), edges[:, (edges >= 0).all(axis=0)]
    edges = edges[:, degrees.are_warm(edges) & schema.are_edges(edges) & ~known.contains(*edges)]
    drawn = degrees.non_edges(edges, known, np.random.default_rng(0))
    given = np.isin(schema.pack(schema.stored(drawn)), schema.pack(schema.stored(edges)))
    if not (compared := Comparison(edges, drawn[:, ~given])):
        raise UserError("no edge to score is both new and between nodes that have a known one")
    return auc(*compared.scores(model.scorer)).value


def _clearly_higher(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """The metrics in which the first's whole interval lies above the second's."""
    return [key for key, (low, _) in first["ci95"].items() if low > second["ci95"][key][1]]
