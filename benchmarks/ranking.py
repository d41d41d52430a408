"""The public ranking protocols, with default flags but the decoder."""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import biggae
from benchmarks import checkins as protocol
from benchmarks.commands import alone, watched
from benchmarks.harness import WORK, Results, Row, data_folder, markdown_table, run_parts
from benchmarks.peers.paths import PathCounts
from benchmarks.runs import default_run, graph_of
from biggae.baselines import AdamicAdar
from biggae.config import PairSettings
from biggae.evaluation.evaluate import baselines
from biggae.graph.folder import Graph
from biggae.metrics.heldout import HeldOut
from biggae.metrics.protocols import Protocols
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.scoring.base import Scorer
from biggae.serving.edge_lists import read_pairs
from biggae.serving.model import TrainedModel

RESULTS = Results("ranking")
SEAL = {"seal-usair": 96.6, "seal-pb": 94.7, "seal-power": 87.6, "seal-router": 96.4}
HEART = {"heart-citeseer": "GAE 63.3, LPFormer 65.4", "heart-pubmed": "LPFormer 40.2, NBFNet 44.7"}
SMALL = "cora", "citeseer", "cora-directed", "collegemsg", "marvel-hero-comic", *SEAL, *HEART
LARGE = (
    "pubmed",
    "facebook-pages",
    "fb15k-237",
    "ogbl-ddi",
    "gowalla-checkins",
    "gowalla",
    "road-usa-ne",
)
Rows = list[Row]


def _seeds(count: int, measure: Callable[[int], Row], **key: Any) -> Rows:
    return [RESULTS.once(partial(measure, seed), **key, seed=seed) for seed in range(count)]


def _cell(rows: Rows, name: str, field: str, scale: float = 100, digits: int = 1) -> str:
    """The mean over seeds, and their standard deviation."""
    values = [scale * row[name][field] for row in rows if name in row and field in row[name]]
    spread = f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else ""
    return f"{statistics.mean(values):.{digits}f}{spread}" if values else ""


def _seconds(rows: Rows, name: str) -> str:
    values = [row[name]["seconds"] for row in rows if "seconds" in row.get(name, {})]
    return f"{statistics.mean(values):.0f} s" if values else ""


def _by_scorer(graph: Path, seed: int, edges: Any, judge: Callable[[Scorer, Callable], Row]) -> Row:
    """`judge` gets a scorer, and a function from a file of pairs to their nodes."""
    run, seconds = default_run(graph, seed, "pair")
    model = TrainedModel.of(EmbeddingCache(Run.open(run)), edges)
    scorers: dict[str, Scorer] = {"dot": model.scorer.first_stage, "pair": model.scorer}
    scorers["Adamic-Adar"] = AdamicAdar(model.known)
    nodes = partial(read_pairs, model.directory, settings=PairSettings())
    found = {name: judge(scorer, nodes) for name, scorer in scorers.items()}
    return found | {name: found[name] | {"seconds": took} for name, took in seconds.items()}


def _evaluator(name: str) -> Any:
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]  # or ogb asks PyPI for news
    from ogb.linkproppred import Evaluator

    return Evaluator(name)


def checkins() -> str:
    """gowalla-checkins: the top 20 of all places, for all users. Times include the search."""
    train, test = protocol.matrix_of("train"), protocol.matrix_of("test")

    def measure(seed: int) -> Row:
        run, seconds = default_run(graph_of("gowalla-checkins", 0), seed, "pair")
        model, found = TrainedModel.of(EmbeddingCache(Run.open(run))), {}
        users, places = model.nodes.values()
        scorers: dict[str, Scorer] = {"dot": model.scorer.first_stage, "pair": model.scorer}
        scorers |= {} if seed else {"three-step paths": PathCounts(model.known, "three-step paths")}
        for name, scorer in scorers.items():
            started = time.perf_counter() - seconds.get(name, 0)
            lists = scorer.top(users, places, model.known.neighbours, protocol.K).nodes - places[0]
            found[name] = protocol.judged(lists, test) | {"seconds": time.perf_counter() - started}
        started = time.perf_counter()
        lists = protocol.fitted_als(train, seed, torch.get_num_threads()).recommend(
            users, train, protocol.K
        )[0]
        return found | {
            "ALS": protocol.judged(lists, test) | {"seconds": time.perf_counter() - started}
        }

    rows = _seeds(2, measure, part="checkins")
    lines = [
        ["LightGCN, published", "0.1830", "0.1554", ""],
        ["BSPM, published", "0.1920", "0.1597", ""],
    ]
    lines += [
        [
            name,
            *(_cell(rows, name, field, 1, 4) for field in ("recall", "ndcg")),
            _seconds(rows, name),
        ]
        for name in ("ALS", "three-step paths", "dot", "pair")
    ]
    return markdown_table(["", "Recall@20", "NDCG@20", "time"], lines)


def ddi() -> str:
    """ogbl-ddi: Hits@20 by the Open Graph Benchmark's evaluator."""
    folder = data_folder("ogbl-ddi")

    def judge(scorer: Scorer, nodes: Callable) -> Row:
        found = {}
        for split in ("val", "test"):
            files = {"y_pred_pos": f"{split}.parquet", "y_pred_neg": f"{split}_negatives.parquet"}
            scores = {key: scorer.pairs(*nodes(folder / file)) for key, file in files.items()}
            found[split] = _evaluator("ogbl-ddi").eval(scores)["hits@20"]
        return found

    rows = _seeds(
        2, lambda seed: _by_scorer(graph_of("ogbl-ddi", 0), seed, "train", judge), part="ddi"
    )
    lines = [["GraphSAGE, published", "", "53.9", ""], ["NCN, published", "", "82.3", ""]]
    lines += [
        [name, _cell(rows, name, "val"), _cell(rows, name, "test"), _seconds(rows, name)]
        for name in ("Adamic-Adar", "dot", "pair")
    ]
    return markdown_table(["", "validation", "test", "training"], lines)


def heart() -> str:
    """HeaRT's splits: MRR against the shared negatives / against the hard ones."""

    def judge(folder: Path, scorer: Scorer, nodes: Callable) -> Row:
        def scores(kind: str) -> torch.Tensor:
            return torch.from_numpy(scorer.pairs(*nodes(folder / f"test{kind}.parquet")))

        edges = scores("")
        contests = {"shared": scores("_negatives").expand(len(edges), -1)}
        if (folder / "test_hard_negatives.parquet").exists():
            contests["hard"] = scores("_hard_negatives").view(len(edges), -1)
        mrr = _evaluator("ogbl-citation2")  # as HeaRT's own code has it
        return {
            name: float(mrr.eval({"y_pred_pos": edges, "y_pred_neg": negatives})["mrr_list"].mean())
            for name, negatives in contests.items()
        }

    lines, names = [], ("Adamic-Adar", "dot", "pair")
    for dataset, published in HEART.items():
        own = partial(judge, data_folder(dataset))
        measure = partial(_by_scorer, graph_of(dataset, 0), edges="train", judge=own)
        rows = _seeds(3, measure, part="heart", dataset=dataset)
        cells = (
            f"{_cell(rows, name, 'shared')} / {_cell(rows, name, 'hard') or '–'}" for name in names
        )
        lines.append([dataset, published, *cells, _seconds(rows, "pair")])
    return markdown_table(["", "published, shared", *names, "training `pair`"], lines)


def seal() -> str:
    """SEAL's graphs: AUC of all test edges on 90/10 splits. Validation edges are of the 90."""

    def measure(dataset: str, seed: int) -> Row:
        split, observed = Graph.open(graph_of(dataset, seed)), WORK / f"{dataset}-observed-{seed}"
        ids = split.ids(split.sides[0]).to_numpy()
        train, val, test, negatives = (
            ids[split.pairs(n)] for n in ("train", "val", "test", "test_negatives")
        )
        biggae.prepare(train, observed, nodes={"id": ids}, val_edges=val, test=0)

        def judge(scorer: Scorer, nodes: Callable) -> Row:
            scores = scorer.pairs(*nodes(np.hstack([test, negatives])))
            return {"auc": roc_auc_score(np.arange(len(scores)) < test.shape[1], scores)}

        return _by_scorer(observed, seed, "all", judge)

    lines, names, gaps = [], ("Adamic-Adar", "dot", "pair"), []
    for dataset, published in SEAL.items():
        rows = _seeds(5, partial(measure, dataset), part="seal", dataset=dataset)
        lines.append(
            [dataset, published, *(_cell(rows, n, "auc") for n in names), _seconds(rows, "pair")]
        )
        gaps.append(
            [100 * statistics.mean(row[n]["auc"] for row in rows) - published for n in names]
        )
    lines.append(["mean, less SEAL's", "", *(f"{gap:+.1f}" for gap in np.mean(gaps, axis=0)), ""])
    return markdown_table(["", "SEAL, published", *names, "training `pair`"], lines)


def _recall(datasets: tuple[str, ...]) -> str:
    def measure(dataset: str) -> Row:
        run, seconds = default_run(graph_of(dataset, 0), 0, "pair")
        matrices = EmbeddingCache(Run.open(run))
        graph = matrices.graph
        held = HeldOut.of(graph, "test" if graph.summary["test_edges"] else "val")
        protocols = Protocols(graph, held)
        protocols.add_costly()
        scorers = {"pair": matrices.scorer("train"), **dict(baselines(matrices))}
        scorers |= {kind: PathCounts(graph.adjacency("train"), kind) for kind in PathCounts.KINDS}
        found = {name: protocols.recall(scorer, 10) for name, scorer in scorers.items()}
        return {"recall": found, "seconds": seconds}

    lines = []
    for dataset in datasets:
        row = RESULTS.once(partial(measure, dataset), part="recall", dataset=dataset)
        found = dict(row["recall"])
        pair, dot = found.pop("pair"), found.pop("inner_product")
        best = max(found, key=found.__getitem__)
        times = ", ".join(f"{took:.0f} s" for took in row["seconds"].values())
        cells = f"{found[best]:.3f} ({best.replace('_', ' ')})", f"{dot:.3f}", f"{pair:.3f}"
        lines.append([dataset, *cells, times])
    return markdown_table(["", "best untrained", "dot", "pair", "training"], lines)


def small() -> str:
    """Recall@10 among all nodes on the small graphs, beside the best of the untrained baselines."""
    return _recall(SMALL)


def large() -> str:
    """The same on the large graphs."""
    return _recall(LARGE)


def search() -> str:
    """`recommend` for every node of gowalla. The first `pair` command also builds the profiles."""

    def measure() -> Row:
        run, found = default_run(graph_of("gowalla", 0), 0, "pair")[0], {}
        with TemporaryDirectory(dir=WORK) as folder:
            shutil.rmtree(graph_of("gowalla", 0) / "derived/paths-all", ignore_errors=True)
            dot = shutil.copytree(run, run.with_name("dot"), dirs_exist_ok=True)
            (copied := Run.open(dot)).set_preset(replace(copied.preset, decoder="dot"))
            for name, own in {"dot": dot, "pair": run}.items():
                found[name] = watched(alone("recommend", own, "-o", f"{folder}/links.parquet"))
        return found

    row = RESULTS.once(measure, part="search")
    lines = [
        [name, f"{own['seconds']:.0f} s ({own['seconds'] / row['dot']['seconds']:.1f}×)",
         f"{own['peak_gib']:.2f}", f"{own['result']['recall']:.3f}"]
        for name, own in ((name, row[name]) for name in ("dot", "pair"))
    ]  # fmt: skip
    return markdown_table(["", "time", "peak GiB", "FAISS's recall"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, checkins, ddi, heart, seal, small, large, search)
