"""Vectors as features, and outliers, by the literature's protocols. It needs BIGGAE_DATA.

biggae is never given a label. BIGGAE_PECANPY names PecanPy's command, which needs an environment
of its own.
"""

import os
import shutil
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import biggae
from benchmarks.commands import alone, timed, watched
from benchmarks.harness import (
    WORK,
    Results,
    Row,
    data_files,
    data_folder,
    markdown_table,
    percent,
    run_parts,
)
from biggae.runs.embedding import Embeddings
from biggae.runs.folder import Run

RESULTS = Results("nodes")
SEEDS, SPLITS, STRENGTHS = range(3), 3, (0.1, 1, 10, 100)
PROBES = {"cora": 84.3, "citeseer": 73.8, "pubmed": 83.6, "amazon-photo": 93.3, "blogcatalog": 42.5}
CLUSTERS = {"cora": 59.2, "citeseer": 45.1}
OUTLIERS = {"bond-inj-cora": 87.6, "bond-reddit": 58.0}
WAYS = {"default": ("default", None), "nodes, untrained": ("nodes", "0"), "nodes": ("nodes", None)}


@cache
def _nodes(name: str) -> Any:
    return pq.read_table(data_files(name)[1]).sort_by("id")


@cache
def _labels(name: str) -> np.ndarray:
    """A class for each node, or -1; or a row of several."""
    if "labels" in (nodes := _nodes(name)).column_names:
        return MultiLabelBinarizer().fit_transform(nodes["labels"].to_pylist())
    return nodes["label"].fill_null(-1).to_numpy()


def _trained(name: str, preset: str, seed: int) -> Path:
    nodes = _nodes(name).select(list({"id", "features"} & set(_nodes(name).column_names)))
    run = WORK / f"{name}-{preset}-{seed}-{RESULTS.code}"
    if not run.exists():
        graph = WORK / f"{name}-unlabelled-{seed}"
        biggae.prepare(data_files(name)[0], graph, nodes=nodes, test=0, split_seed=seed)
        biggae.train(graph, run, preset=preset, seed=seed)
    return run


def _vectors(name: str, way: str, seed: int) -> np.ndarray:
    preset, step = WAYS[way]
    return Embeddings(Run.open(_trained(name, preset, seed)), "all", name=step).matrix().numpy()


def _splits(name: str, seed: int) -> list[list[np.ndarray]]:
    """The nodes to fit on, to choose C on, and to score."""
    if (public := data_folder("planetoid-splits") / f"{name}.parquet").exists():
        ids, parts = (column.to_numpy() for column in pq.read_table(public).columns)
        return [[ids[parts == part] for part in ("train", "val", "test")]]
    count, rng = len(y := _labels(name)), np.random.default_rng(seed)
    tenths = (8, 9) if y.ndim == 2 else (1, 2)
    return [
        np.split(rng.permutation(count), [n * count // 10 for n in tenths]) for _ in range(SPLITS)
    ]


def _score(x: np.ndarray, y: np.ndarray, fitted: np.ndarray, scored: np.ndarray, c: float) -> float:
    """Accuracy, or Micro-F1 of as many guesses as a node has labels."""
    classifier = LogisticRegression(C=c, max_iter=1000)
    if y.ndim == 1:
        return classifier.fit(x[fitted], y[fitted]).score(x[scored], y[scored])
    with warnings.catch_warnings(action="ignore"):  # a rare label may be in no fitted node
        scores = OneVsRestClassifier(classifier).fit(x[fitted], y[fitted]).predict_proba(x[scored])
    guessed = (-scores).argsort().argsort() < y[scored].sum(axis=1, keepdims=True)
    return float((guessed & y[scored]).sum() / y[scored].sum())


def _probed(name: str, z: np.ndarray, seed: int) -> float:
    x, y, found = z - z.mean(axis=0), _labels(name), []
    x /= np.linalg.norm(x, axis=1).mean()
    for train, val, test in _splits(name, seed):
        c = max(STRENGTHS, key=partial(_score, x, y, train, val))
        found.append(_score(x, y, np.append(train, val) if y.ndim == 2 else train, test, c))
    return mean(found)


def _table(
    part: str, published: dict[str, float], ways: list[str], measure: Callable[..., float]
) -> str:
    def values(name: str, way: str) -> list[float]:
        def row(seed: int) -> Row:
            return {"value": measure(name, way, seed)}

        key = {"part": part, "name": name, "way": way}
        return [RESULTS.once(partial(row, seed), **key, seed=seed)["value"] for seed in SEEDS]

    lines = [["best published", *published.values(), ""]]
    for way in ways:
        gap = mean(100 * mean(values(name, way)) - best for name, best in published.items())
        lines.append([way, *(percent(values(name, way)) for name in published), f"{gap:+.1f}"])
    return markdown_table(["", *published, "mean gap"], lines)


def probe() -> str:
    """Logistic regression on the vectors."""
    return _table("probe", PROBES, [*WAYS], lambda n, w, s: _probed(n, _vectors(n, w, s), s))


def clusters() -> str:
    """The NMI of k-means' clusters with the classes."""

    def nmi(name: str, way: str, seed: int) -> float:
        y, z = _labels(name), _vectors(name, way, seed)
        found = KMeans(y.max() + 1, n_init=10, random_state=seed).fit_predict(z)
        return normalized_mutual_info_score(y[y >= 0], found[y >= 0])

    return _table("clusters", CLUSTERS, [*WAYS], nmi)


def outliers() -> str:
    """The AUC of the score of `outliers`."""

    def auc(name: str, preset: str, seed: int) -> float:
        found = biggae.load(_trained(name, preset, seed)).outliers().sort_by("id")
        return roc_auc_score(_labels(name), found["score"].to_numpy())

    return _table("outliers", OUTLIERS, ["paper", "default", "nodes"], auc)


def race() -> str:
    """From blogcatalog's edges as text to vectors on disk, each with all cores."""
    if not (pecanpy := shutil.which(os.environ.get("BIGGAE_PECANPY", "pecanpy"))):
        return "Not run: set BIGGAE_PECANPY to PecanPy's command.\n"
    edges, cores = WORK / "blogcatalog.edg", str(len(os.sched_getaffinity(0)))
    np.savetxt(edges, pq.read_table(data_files("blogcatalog")[0]), "%d", "\t")

    def ours(folder: Path, seed: int) -> tuple[float, np.ndarray]:
        flags = "--preset", "nodes", "--test", 0, "--seed", seed, "-o", folder / "z.npy"
        seconds, _ = timed(alone("fit", edges, *flags), {"OMP_NUM_THREADS": cores})
        return seconds, np.load(folder / "z.npy")

    def theirs(folder: Path, seed: int) -> tuple[float, np.ndarray]:
        flags = f"--mode FirstOrderUnweighted --workers {cores} --random_state {seed}".split()
        files = "--input", str(edges), "--output", str(folder / "z.npz")
        seconds, _ = timed([pecanpy, *files, *flags], {"OMP_NUM_THREADS": cores})
        stored = np.load(folder / "z.npz")
        return seconds, stored["data"][stored["IDs"].astype(int).argsort()]

    def measure(run: Callable[..., tuple[float, np.ndarray]], seed: int) -> Row:
        with TemporaryDirectory(dir=WORK) as folder:
            seconds, z = run(Path(folder), seed)
        return {"seconds": seconds, "f1": _probed("blogcatalog", z, seed)}

    tools = {"PecanPy": theirs, "biggae": ours}
    for seed in SEEDS:
        for tool, run in tools.items():
            RESULTS.once(partial(measure, run, seed), part="race", tool=tool, seed=seed)
    times = {tool: median(RESULTS.values("seconds", part="race", tool=tool)) for tool in tools}
    f1 = {tool: percent(RESULTS.values("f1", part="race", tool=tool)) for tool in tools}
    lines = [
        [tool, f"{seconds:.1f} s", f"{times['PecanPy'] / seconds:.1f}×", f1[tool]]
        for tool, seconds in times.items()
    ]
    return markdown_table(["", "time", "sooner", "Micro-F1"], lines)


def cost() -> str:
    """Time and peak memory on github-repos, and on a graph of its size with features."""
    made = WORK / "featured"
    if not made.exists():
        biggae.dataset("synthetic", made, nodes=689_517, edges=2_348_885)
    files = {"github-repos": data_files("github-repos")}
    files["synthetic, 64 features"] = made / "edges.parquet", made / "nodes.parquet"

    def measure(edges: Path, nodes: Path | None, preset: str) -> Row:
        with TemporaryDirectory(dir=WORK) as folder:
            graph, run = Path(folder, "graph"), Path(folder, "run")
            biggae.prepare(edges, graph, nodes=nodes, test=0)
            found = {"train": watched(alone("train", graph, "-o", run, "--preset", preset))}
            for command in ("embed", "outliers"):
                found[command] = watched(alone(command, run, "-o", Path(folder, command)))
        return found

    lines, commands = [], ["train", "embed", "outliers"]
    for name, given in files.items():
        for preset in ("default", "nodes"):
            row = RESULTS.once(partial(measure, *given, preset), part="cost", name=name, way=preset)
            cells = (f"{row[c]['seconds']:.0f} s, {row[c]['peak_gib']:.2f} GiB" for c in commands)
            lines.append([f"{name}, {preset}", *cells])
    return markdown_table(["", *commands], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, probe, clusters, outliers, race, cost)
