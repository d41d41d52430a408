"""How well the default predicts links: on real graphs, on other shapes, and with parts removed."""

import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import biggae
from benchmarks.harness import WORK, Results, Row, markdown_table, percent, run_parts, split_of
from benchmarks.pipelines import quality
from benchmarks.runs import default_run
from benchmarks.shapes import SHAPES
from biggae.config import TrainSettings
from biggae.evaluation.evaluate import baselines
from biggae.graph.folder import Graph
from biggae.metrics.estimates import auc
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.training.train import train_run

RESULTS = Results("quality")
SPLITS = {
    "cora": 10,
    "citeseer": 10,
    "pubmed": 5,
    "facebook-pages": 1,
    "gowalla": 1,
    "road-usa-ne": 1,
}
ABLATED = {"cora": 3, "citeseer": 3, "seal-pb": 3, "seal-power": 3, "weak_features": 1}
ABLATIONS: dict[str, dict[str, Any]] = {  # flags, and under "changes" what has no flag
    "the default": {},
    "without the degree term": {"changes": {"popularity": False}},
    "without hiding a batch's edges": {"changes": {"hide_targets": False}},
    "without near negatives": {"changes": {"near_negatives": False}},
    "the table started from plain noise": {"changes": {"smoothing": 0}},
    "the table's temperature at 0.1": {"changes": {"table_temperature": 0.1}},
    "without the self weight": {"changes": {"self_weight": 0}},
    "VGAE": {"model": "vgae"},
    "without the table": {"no_table": True},
}


def _trained(
    path: Path, split: str, controls: bool, changes: dict[str, Any] | None = None, **flags: Any
) -> Row:
    with TemporaryDirectory(dir=WORK) as folder:
        train_run(Graph.open(path), Path(folder), TrainSettings(**flags), changes=changes)
        return _judged(Path(folder), split, controls)


def _judged(run: Path, split: str, controls: bool) -> Row:
    matrices = EmbeddingCache(Run.open(run))
    found = quality(matrices.graph, matrices.first_stage("train"), split)
    for name, scorer in baselines(matrices) if controls else ():
        figures = quality(matrices.graph, scorer, split)
        found |= {f"{name}_{key}": value for key, value in figures.items()}
    return found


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

    def measure(dataset: str, split: int) -> Row:
        return _judged(default_run(split_of(dataset, split), split, "dot")[0], "test", True)

    lines = []
    for dataset, splits in SPLITS.items():
        for split in range(splits):
            RESULTS.once(
                partial(measure, dataset, split), part="real", dataset=dataset, split=split
            )
        key = {"part": "real", "dataset": dataset}
        prefixes = "", "untrained_", "adamic_adar_", "preferential_attachment_"
        lines.append([dataset, *(_cell(prefix, **key) for prefix in prefixes)])
    return markdown_table(
        ["graph", "default", "untrained", "Adamic-Adar", "pref. attachment"], lines
    )


def citations() -> str:
    """Test AUC of the default as the paper measures it: on all edges, cold ones included."""

    def measure(dataset: str, split: int) -> Row:
        matrices = EmbeddingCache(Run.open(default_run(split_of(dataset, split), split, "dot")[0]))
        pairs = map(matrices.graph.pairs, ("test", "test_negatives"))
        return {"auc": auc(*(matrices.first_stage("train").pairs(*own) for own in pairs)).value}

    names = "cora", "citeseer", "pubmed"
    for name in names:
        for split in range(SPLITS[name]):
            RESULTS.once(partial(measure, name, split), part="citations", dataset=name, split=split)
    cells = [percent(RESULTS.values("auc", part="citations", dataset=name)) for name in names]
    return markdown_table(names, [cells])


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
                if Graph.open(graph).transform or not flags.get("no_table"):
                    measure = partial(_trained, graph, "val", False, seed=split, **flags)
                    RESULTS.once(
                        measure, part="ablation", change=name, dataset=dataset, split=split
                    )
        lines.append([name, *(_cell(part="ablation", change=name, dataset=d) for d in ABLATED)])
    return markdown_table(["", *(name.replace("_", " ") for name in ABLATED)], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, real, citations, shapes, ablation)
