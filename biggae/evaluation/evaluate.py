"""A model beside what doing nothing clever gives, on the same held-out pairs."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from biggae.evaluation.baselines import heuristics
from biggae.evaluation.foreign import read_embeddings
from biggae.metrics.heldout import HeldOut
from biggae.metrics.labels import probe_labels
from biggae.metrics.protocols import Protocols
from biggae.ops.search import InnerProduct, Scorer
from biggae.runs.folder import Run
from biggae.serving.embedding import Embeddings


def evaluate_run(run: Run, ks: list[int], embeddings: Any = None) -> dict[str, Any]:
    z = (
        Embeddings(run, "train").matrix()
        if embeddings is None
        else read_embeddings(embeddings, run.graph)
    )
    return evaluate_embeddings(run, z, ks)


def evaluate_embeddings(run: Run, z: Tensor, ks: list[int]) -> dict[str, Any]:
    graph = run.graph
    result: dict[str, Any] = {"val": None, "test": None, "baselines": {}, "loses_to": {}}
    for split in ("val", "test"):
        held = HeldOut.of(graph, split, run.inherited)
        result[f"{split}_edges_left_out"] = held.left_out
        if not (len(held) or held.cold.edges.size):
            continue
        protocols = Protocols(graph, held)
        if split == "test":
            protocols.add_costly()
        described = {"edges": len(held), "negatives": protocols.describe()}
        result[split] = protocols.judge(InnerProduct(z), ks) | described
    if model := result["test"]:
        for name, scorer in baselines(run):
            found = result["baselines"][name] = protocols.judge(scorer, ks)
            if lost := _clearly_higher(found, model):
                result["loses_to"][name] = lost
    return result | {"labels": probe_labels(graph, z)}


def baselines(run: Run) -> Iterator[tuple[str, Scorer]]:
    for name, weights in run.controls().items():
        yield name, InnerProduct(Embeddings(run, "train", weights=weights).matrix())
    yield from heuristics(run.graph)


def _clearly_higher(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """The metrics in which the first's whole interval lies above the second's."""
    return [key for key, (low, _) in first["ci95"].items() if low > second["ci95"][key][1]]
