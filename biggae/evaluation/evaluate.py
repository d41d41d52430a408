"""A model beside what doing nothing clever gives, on the same held-out pairs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from biggae.baselines import heuristics
from biggae.console import progress
from biggae.errors import UserError
from biggae.evaluation.foreign import foreign_scorer
from biggae.graph import EtypeDegrees, Graph
from biggae.metrics.estimates import auc
from biggae.metrics.heldout import SPLITS, Comparison, HeldOut
from biggae.metrics.labels import Probe
from biggae.metrics.protocols import Protocols, retrieval_queries
from biggae.runs.embedding import EmbeddingCache
from biggae.scoring import Scorer
from biggae.serving.model import TrainedModel

QUERIES_PER_PASS, PASSES_TO_PROFILE = 500, 10


def evaluate_run(cache: EmbeddingCache, ks: list[int], embeddings: Any = None) -> dict[str, Any]:
    run, graph = cache.run, cache.run.graph
    cache.team.check_same("run", [run.manifest, run.progress.kept_step, ks])
    foreign = None if embeddings is None else foreign_scorer(embeddings, graph)
    result: dict[str, Any] = {"val": None, "test": None, "baselines": {}, "labels": None}
    gains: dict[str, Any] = {}
    with progress("evaluate", None, "rankings") as bar:
        for split in SPLITS:
            if split == "test":
                graph = (cache := cache.before_test()).graph
            held = HeldOut.of(graph, split, run.inherited)
            result[f"{split}_edges_left_out"] = held.left_out
            if held.all_edges.size:
                scorer = foreign or cache.scorer("train")
                protocols = Protocols(graph, held, scorer.costly, cache.team)
                if split == "test":
                    protocols.add_costly()
                judged = protocols.judge(scorer, ks)
                result[split] = judged.figures | protocols.describe()
                bar.update()
        if test := result["test"]:
            if (twins := graph.summary.get("test_edges_with_reverse_in_training")) is not None:
                test["edges_with_reverse_in_training"] = twins
            for name, baseline in baselines(cache):
                same = not scorer.costly and getattr(baseline, "z", None) is scorer.first_stage.z
                other = judged if same else protocols.judge(baseline, ks)
                result["baselines"][name], gains[name] = other.figures, judged.gain_over(other)
                bar.update()
    if probe := Probe.of(graph):
        others = {name: probe.judge(vectors) for name, vectors in _vectors_to_beat(cache)}
        found = probe.judge((foreign or cache.first_stage("train")).z.numpy())
        result["labels"] = found | probe.describe() | {"baselines": others}
    losses = {name: _losses(test, result["baselines"][name], gains[name]) for name in gains}
    lost = {name: metrics for name, metrics in losses.items() if metrics}
    trained_as = {"decoder": run.preset.decoder, "preset": run.preset.name}
    return result | {"gains": gains, "loses_to": lost} | trained_as


def passes_to_evaluate(graph: Graph, decoder: str) -> float:
    """Roughly, as a `Deadline` counts work: embedding twice, and searching with each scorer."""
    queries = min(retrieval_queries(graph.schema), graph.summary["test_edges"])
    return 3 + queries / QUERIES_PER_PASS + PASSES_TO_PROFILE * (decoder == "pair")


def baselines(cache: EmbeddingCache) -> Iterator[tuple[str, Scorer]]:
    if cache.run.preset.decoder == "pair":
        yield "inner_product", cache.first_stage("train")
    for name, weights in cache.run.controls().items():
        yield name, cache.first_stage("train", weights).on(cache.device)
    yield from heuristics(cache.graph)


def _vectors_to_beat(cache: EmbeddingCache) -> Iterator[tuple[str, Any]]:
    if transform := (graph := cache.run.graph).transform:
        yield "features", graph.features(transform)
    for name, weights in cache.run.controls().items():
        yield name, cache.first_stage("train", weights).z.numpy()


def auc_on_new_edges(model: TrainedModel, edges: np.ndarray) -> float:
    """Against as many non-edges of their types. Only warm nodes take part in either."""
    schema, known = model.schema, model.known
    degrees = EtypeDegrees.of(schema, known)
    edges = schema.forward(edges[:, (edges >= 0).all(axis=0)])
    edges = edges[:, degrees.are_warm(edges) & schema.are_edges(edges) & ~known.contains(*edges)]
    drawn = degrees.non_edges(edges, known, np.random.default_rng(0), model.groups)
    given = np.isin(schema.pack(schema.stored(drawn)), schema.pack(schema.stored(edges)))
    if not (compared := Comparison(edges, drawn[:, ~given])):
        raise UserError("no edge to score is both new and between nodes that have a known one")
    return auc(*compared.scores(model.scorer)).value


def _losses(model: dict[str, Any], baseline: dict[str, Any], gains: dict[str, Any]) -> list[str]:
    """Where the gain's whole interval is below zero, or the model's below the baseline's."""
    highs = {key: high - baseline["ci95"][key][0] for key, (_, high) in model["ci95"].items()}
    highs |= {key: high for key, (_, high) in gains["ci95"].items()}
    return [key for key, high in highs.items() if high < 0]
