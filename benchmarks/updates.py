"""Nodes that a run never saw: embedded by its weights, after an update, and after retraining."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
from torch.nn.functional import cosine_similarity

import biggae
from benchmarks.harness import WORK, Results, Row, data_files, markdown_table, run_parts, split_of
from biggae.graph.folder import Graph
from biggae.metrics.heldout import Comparison, HeldOut
from biggae.metrics.protocols import Protocols
from biggae.runs.embedding import Embeddings
from biggae.runs.folder import Run
from biggae.scoring.dot import DotScorer

RESULTS = Results("updates")
NEW_SHARE = 0.1
WAYS = ("embed --graph", "train --init-from", "train afresh")


def _measure(dataset: str) -> Row:
    graph, nodes = Graph.open(split_of(dataset, 0)), data_files(dataset)[1]
    ids = graph.ids(graph.sides[0]).to_numpy()
    new = np.random.default_rng(0).random(graph.num_nodes) < NEW_SHARE
    old_edges, old_val = (p[:, ~new[p].any(axis=0)] for p in map(graph.pairs, ("train", "val")))
    held = HeldOut.of(graph, "test")
    of_new = Comparison(*(pairs[:, new[pairs[:2]].any(axis=0)] for pairs in held.warm))
    protocols = Protocols(graph, replace(held, warm=of_new))
    table = pq.read_table(nodes).sort_by("id").filter(~new) if nodes else None
    with TemporaryDirectory(dir=WORK) as folder:
        earlier, first, updated, fresh = (Path(folder, name) for name in "gabc")
        biggae.prepare(ids[old_edges], earlier, nodes=table, val_edges=ids[old_val], test=0)
        biggae.train(earlier, first)
        seconds = [
            0,
            biggae.train(graph.path, updated, init_from=first)["seconds"],
            biggae.train(graph.path, fresh, seed=1)["seconds"],
        ]
        carried = Embeddings(Run.open(first), "train", graph).matrix()
        trained = [Embeddings(Run.open(run), "train").matrix() for run in (updated, fresh)]
    old, found = np.unique(old_edges), {}
    for way, z, took in zip(WAYS, [carried, *trained], seconds, strict=True):
        judged = protocols.judge(DotScorer(z), [10]).figures
        # Without the degree coordinate, which any two runs share.
        cosine = cosine_similarity(z[old, :-1], carried[old, :-1]).mean().item()
        found[way] = [judged["auc"], judged["mrr"], took, cosine]
    return found


def new_nodes() -> str:
    """Test AUC / MRR on the edges of a tenth of the nodes, which the first run's graph lacked."""
    lines = []
    for dataset in ("pubmed", "seal-pb"):
        row = RESULTS.once(partial(_measure, dataset), dataset=dataset)
        for way in WAYS:
            auc, mrr, seconds, cosine = row[way]
            quality = f"{100 * auc:.1f} / {mrr:.3f}"
            lines.append([dataset, f"`{way}`", quality, f"{seconds:.0f} s", f"{cosine:.2f}"])
    return markdown_table(["graph", "", "AUC / MRR", "training", "old nodes' cosine"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, new_nodes)
