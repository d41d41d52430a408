"""How well the default predicts links: on real graphs, on other shapes, and with parts removed."""

import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import biggae
from benchmarks.harness import (
    WORK,
    Results,
    Row,
    data_files,
    markdown_table,
    percent,
    run_parts,
    split_of,
)
from benchmarks.pipelines import quality, whole_job
from benchmarks.shapes import SHAPES
from biggae.config import TrainSettings
from biggae.evaluation.evaluate import baselines
from biggae.graph.folder import Graph
from biggae.ops.search import InnerProduct
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.training.train import train_run

RESULTS = Results("quality")
SPLITS = {
    "cora": 10,
    "citeseer": 10,
    "pubmed": 10,
    "facebook-pages": 3,
    "gowalla": 3,
    "road-usa-ne": 3,
}
ABLATED = {"cora": 3, "citeseer": 3, "pubmed": 1, "gowalla": 1, "forest": 3, "weak_features": 3}
ABLATIONS: dict[str, dict[str, Any]] = {  # flags, and under "plan" changes that have no flag
    "the default": {},
    "without the degree term": {"plan": {"popularity": False}},
    "without hiding a batch's edges": {"plan": {"hide_targets": False}},
    "the table started from plain noise": {"plan": {"smoothing": 0}},
    "temperature 0.3": {"plan": {"temperature": 0.3}},
    "VGAE": {"model": "vgae"},
    "without the table": {"no_table": True},
    "features over one hop": {"plan": {"fanouts": (20,)}},
}


def _trained(
    path: Path, split: str, controls: bool, plan: dict[str, Any] | None = None, **flags: Any
) -> Row:
    graph = Graph.open(path)
    with TemporaryDirectory(dir=WORK) as folder:
        seconds = train_run(graph, Path(folder), TrainSettings(**flags), changes=plan)["seconds"]
        matrices = EmbeddingCache(Run.open(folder))
        found = quality(graph, InnerProduct(matrices("train")), split)
        for name, scorer in baselines(matrices) if controls else ():
            found |= {
                f"{name}_{key}": value for key, value in quality(graph, scorer, split).items()
            }
    return found | {"seconds": seconds}


def _graph(name: str, split: int) -> Path:
    """An 85/5/10 split of a real graph, or of a generated one."""
    if name not in SHAPES:
        return split_of(name, split)
    path = WORK / f"{name}-{split}"
    if not path.exists():
        edges, features = SHAPES[name](np.random.default_rng(split))
        biggae.prepare(edges, path, nodes=features, val=0.05, test=0.10)
    return path


def _cell(prefix: str = "", **key: Any) -> str:
    return _both(RESULTS.rows(**key), prefix)


def _both(rows: list[Row], prefix: str = "") -> str:
    aucs, mrrs = ([row[prefix + metric] for row in rows] for metric in ("auc", "mrr"))
    return f"{percent(aucs)} / {statistics.mean(mrrs):.3f}" if aucs else "–"


def real() -> str:
    """Test AUC / MRR on 85/5/10 splits, with default flags."""
    lines = []
    for dataset, splits in SPLITS.items():
        for split in range(splits):
            measure = partial(_trained, split_of(dataset, split), "test", True, seed=split)
            RESULTS.once(measure, part="real", dataset=dataset, split=split)
        key = {"part": "real", "dataset": dataset}
        prefixes = "", "untrained_", "adamic_adar_", "preferential_attachment_"
        cleora = "–"
        if data_files(dataset)[1] is None:
            rows = [whole_job(dataset, split, "pycleora") for split in range(splits)]
            cleora = _both(rows)
        lines.append([dataset, *(_cell(prefix, **key) for prefix in prefixes), cleora])
    return markdown_table(
        ["graph", "default", "untrained", "Adamic-Adar", "pref. attachment", "pycleora"],
        lines,
    )


def shapes() -> str:
    """Test AUC / MRR on generated graphs of other shapes."""
    lines = []
    for name in SHAPES:
        for seed in range(3):
            graph = _graph(name, seed)
            for preset in ("default", "paper"):
                measure = partial(
                    _trained, graph, "test", preset == "default", preset=preset, seed=seed
                )
                RESULTS.once(measure, part="shapes", shape=name, preset=preset, split=seed)
        cell = partial(_cell, part="shapes", shape=name)
        controls = (cell(prefix, preset="default") for prefix in ("", "untrained_", "adamic_adar_"))
        lines.append([name.replace("_", " "), *controls, cell(preset="paper")])
    return markdown_table(["graph", "default", "untrained", "Adamic-Adar", "`paper` preset"], lines)


def ablation() -> str:
    """Validation AUC / MRR with one thing changed."""
    lines = []
    for name, flags in ABLATIONS.items():
        for dataset, splits in ABLATED.items():
            for split in range(splits):
                graph = _graph(dataset, split)
                if Graph.open(graph).transform or not (flags.get("no_table") or "features" in name):
                    measure = partial(_trained, graph, "val", False, seed=split, **flags)
                    RESULTS.once(
                        measure, part="ablation", change=name, dataset=dataset, split=split
                    )
        lines.append([name, *(_cell(part="ablation", change=name, dataset=d) for d in ABLATED)])
    return markdown_table(["", *(name.replace("_", " ") for name in ABLATED)], lines)


def two_sides() -> str:
    """Recall@20 of comics for heroes."""

    def measure(split: int) -> Row:
        with TemporaryDirectory(dir=WORK) as folder:
            biggae.train(split_of("marvel-hero-comic", split, bipartite=True), folder, seed=split)
            found = biggae.evaluate(folder, k=20)
        scorers = {"default": found["test"], "untrained": found["baselines"]["untrained"]}
        scorers["most popular"] = found["baselines"]["preferential_attachment"]
        return {name: result["recall@20_all"] for name, result in scorers.items()}

    rows = [
        RESULTS.once(partial(measure, split), part="two_sides", split=split) for split in range(3)
    ]
    names = "default", "untrained", "most popular"
    return markdown_table(
        names, [[f"{statistics.mean(row[name] for row in rows):.3f}" for name in names]]
    )


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, real, shapes, ablation, two_sides)
