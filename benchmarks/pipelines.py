"""Whole jobs, from an edge file to parquet, and the one evaluator that judges their output."""

import importlib
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import biggae
from benchmarks.harness import WORK, Results, Row, data_files, in_process, peak_mebibytes, split_of
from biggae.graph.folder import Graph

WIDTH = 64
PEERS = {"pycleora": "cleora", "torchbiggraph": "biggraph"}  # package: module in peers/
# biggae's own thresholds, through the environment so that the peer need not import torch.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(256 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}


def training_file(graph: Graph) -> Path:
    ends = [graph.ids(graph.sides[0]).take(nodes) for nodes in graph.pairs("train")]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
    pyarrow.csv.write_csv(pa.table(ends, ["src", "dst"]), WORK / "train.txt", options)
    return WORK / "train.txt"


def whole_job(dataset: str, split: int, tool: str, **flags: Any) -> Row:
    """`timed_job`, once for all the benchmarks that show it."""
    measure = partial(timed_job, dataset, split, tool, **flags)
    return Results("pipelines").once(measure, dataset=dataset, split=split, tool=tool)


def timed_job(dataset: str, split: int, tool: str, **flags: Any) -> Row:
    """Time one tool in a process of its own, start-up included, and judge it."""
    graph, output = Graph.open(split_of(dataset, split)), WORK / "embeddings.parquet"
    output.unlink(missing_ok=True)
    arguments: Row
    if tool in PEERS:
        edges = training_file(graph)
        job, env, arguments = "run_peer", ALLOCATOR, {"peer": tool}
    else:
        edges = data_files(dataset)[0]
        job, env, arguments = "run_biggae", {}, {"split": split, **flags}
    started = time.perf_counter()
    found = in_process(
        f"benchmarks.pipelines:{job}", env=env, edges=edges, output=output, **arguments
    )
    return found | {"seconds": time.perf_counter() - started} | judge(graph, output)


def run_peer(edges: str, output: str, peer: str) -> Row:
    ids, z = importlib.import_module(f"benchmarks.peers.{PEERS[peer]}").embed(Path(edges), WIDTH)
    z /= np.linalg.norm(z, axis=1, keepdims=True).clip(min=1e-12)  # both score by cosine
    table = pa.table({"id": ids, "embedding": pa.FixedSizeListArray.from_arrays(z.ravel(), WIDTH)})
    pq.write_table(table, output, compression="none", use_dictionary=False)
    return {"peak_mib": peak_mebibytes()}


def run_biggae(edges: str, output: str, split: int, **flags: Any) -> Row:
    with TemporaryDirectory(dir=WORK) as folder:
        biggae.prepare(edges, f"{folder}/graph", val=0.05, test=0.10, split_seed=split)
        trained = biggae.train(f"{folder}/graph", f"{folder}/run", seed=split, **flags)
        biggae.embed(f"{folder}/run", output, edges="train")
    return {
        "peak_mib": peak_mebibytes(),
        "steps": trained["steps"],
        "kept_step": trained["kept_step"],
    }


def judge(graph: Graph, embeddings: Path) -> Row:
    from biggae.evaluation.foreign import read_embeddings
    from biggae.scoring.dot import DotScorer

    return quality(graph, DotScorer(read_embeddings(embeddings, graph)))


def quality(graph: Graph, scorer: Any, split: str = "test") -> Row:
    from biggae.metrics.heldout import HeldOut
    from biggae.metrics.protocols import Protocols

    found = Protocols(graph, HeldOut.of(graph, split)).judge(scorer, [10]).figures
    return {"auc": found["auc"], "mrr": found["mrr"]}
