"""A model beside what doing nothing clever gives, on the same held-out pairs."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from biggae.console import progress
from biggae.errors import UserError
from biggae.evaluation.baselines import heuristics
from biggae.evaluation.foreign import read_embeddings
from biggae.evaluation.typed import evaluate_typed
from biggae.graph.pairs import pack_unordered
from biggae.metrics.estimates import auc
from biggae.metrics.heldout import HeldOut
from biggae.metrics.labels import labelled_nodes, probe_labels
from biggae.metrics.protocols import Protocols
from biggae.ops.search import InnerProduct, Scorer
from biggae.runs.embedding import EmbeddingCache
from biggae.serving.model import TrainedModel

COSTLY_RANKED = 2000  # edges that meet the uniform nodes, where each pair takes microseconds


def evaluate_run(matrices: EmbeddingCache, ks: list[int], embeddings: Any = None) -> dict[str, Any]:
    graph = matrices.run.graph
    if (  # nothing to measure needs no embeddings
        embeddings is None
        and graph.distinct("all") == "train"
        and not len(labelled_nodes(graph)[0])
    ):
        counts = dict.fromkeys(["val_edges_left_out", "test_edges_left_out"], 0)
        nothing: dict[str, Any] = {
            "val": None,
            "test": None,
            "labels": None,
            "baselines": {},
            "loses_to": {},
        }
        return nothing | counts | {"decoder": matrices.run.plan.decoder}
    if matrices.run.types:
        result = evaluate_typed(matrices, ks, embeddings)
    else:
        with progress("evaluate", None, "rankings") as bar:
            result = _evaluate_plain(matrices, ks, embeddings, bar.update)
    losses = {
        name: _clearly_higher(found, result["test"]) for name, found in result["baselines"].items()
    }
    lost = {name: metrics for name, metrics in losses.items() if metrics}
    return result | {"loses_to": lost, "decoder": matrices.run.plan.decoder}


def _evaluate_plain(
    matrices: EmbeddingCache, ks: list[int], embeddings: Any, advance: Callable[[], object]
) -> dict[str, Any]:
    run, graph = matrices.run, matrices.run.graph
    own = embeddings is None
    scorer = matrices.scorer("train") if own else InnerProduct(read_embeddings(embeddings, graph))
    result: dict[str, Any] = {"val": None, "test": None, "baselines": {}}
    for split in ("val", "test"):
        held = HeldOut.of(graph, split, run.inherited)
        result[f"{split}_edges_left_out"] = held.left_out
        if not (len(held) or held.cold.edges.size):
            continue
        protocols = Protocols(
            graph, held, None if isinstance(scorer, InnerProduct) else COSTLY_RANKED
        )
        if split == "test":
            protocols.add_costly()
        described = {"edges": len(held), "negatives": protocols.describe()}
        result[split] = protocols.judge(scorer, ks) | described
        advance()
    if result["test"]:
        same = own and run.plan.decoder == "dot" and run.progress.kept_step == 0
        for name, baseline in baselines(matrices):
            if same and run.controls().get(name) == "0":  # it is the model itself
                result["baselines"][name] = {
                    k: v for k, v in result["test"].items() if k not in described
                }
            else:
                result["baselines"][name] = protocols.judge(baseline, ks)
            advance()
    return result | {"labels": probe_labels(graph, scorer.retriever.z)}


def baselines(matrices: EmbeddingCache) -> Iterator[tuple[str, Scorer]]:
    if matrices.run.plan.decoder == "pair":
        yield "inner_product", InnerProduct(matrices("train"))
    for name, weights in matrices.run.controls().items():
        yield name, InnerProduct(matrices("train", weights)).on(matrices.device)
    yield from heuristics(matrices.run.graph)


def auc_on_new_edges(model: TrainedModel, edges: np.ndarray) -> float:
    """Against as many uniform non-edges. Only nodes with a known edge take part in either."""
    known, rng = model.known, np.random.default_rng(0)
    warm = np.append(known.degrees > 0, False)  # and -1 is an unknown id
    edges = edges[:, warm[edges].all(axis=0)]
    sides = [
        np.flatnonzero(warm[side.start : side.stop]) + side.start for side in model.directory.ends
    ]
    drawn = np.stack([rng.choice(nodes, edges.shape[1]) for nodes in sides])
    drawn = drawn[:, ~np.isin(pack_unordered(*drawn), pack_unordered(*edges))]
    contest = [p[:, (p[0] != p[1]) & ~known.contains(*p)] for p in (edges, drawn)]
    if not all(pairs.size for pairs in contest):
        raise UserError("no edge to score is both new and between nodes that have a known one")
    return auc(*(model.scorer.pairs(*pairs) for pairs in contest)).value


def _clearly_higher(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """The metrics in which the first's whole interval lies above the second's."""
    return [key for key, (low, _) in first["ci95"].items() if low > second["ci95"][key][1]]
