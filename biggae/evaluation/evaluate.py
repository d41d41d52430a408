"""A model beside what doing nothing clever gives, on the same held-out pairs."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from biggae.evaluation.foreign import read_embeddings
from biggae.evaluation.scorers import AdamicAdar, InnerProduct, Scorer, preferential_attachment
from biggae.graph.folder import Graph
from biggae.metrics.heldout import HeldOut
from biggae.metrics.labels import probe_labels
from biggae.metrics.protocols import Protocols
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
        if not len(held):
            continue
        protocols = Protocols(graph, held, split)
        if split == "test":
            protocols.add_costly()
        described = {"edges": len(held), "negatives": protocols.describe()}
        result[split] = protocols.judge(InnerProduct(z), ks) | described
    if model := result["test"]:
        for name, scorer in baselines(run):
            found = result["baselines"][name] = protocols.judge(scorer, ks)
            if lost := [metric for metric in found["ci95"] if found[metric] > model[metric]]:
                result["loses_to"][name] = lost
    return result | {"labels": probe_labels(graph, z)}


def baselines(run: Run) -> Iterator[tuple[str, Scorer]]:
    yield "untrained", InnerProduct(Embeddings(run, "train", step=0).matrix())
    yield from heuristics(run.graph)


def heuristics(graph: Graph) -> Iterator[tuple[str, Scorer]]:
    if not graph.bipartite:  # nodes of two sides share no neighbour
        yield "adamic_adar", AdamicAdar(graph.adjacency("train"))
    yield "preferential_attachment", preferential_attachment(graph.adjacency("train"))
