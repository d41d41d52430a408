"""Graphs with several kinds of node, with default flags. It needs BIGGAE_DATA."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

import biggae
from benchmarks.commands import alone, watched
from benchmarks.harness import WORK, Results, Row, data_folder, markdown_table, percent, run_parts
from benchmarks.runs import trained
from biggae.runs.embedding import Embeddings
from biggae.runs.folder import Run

RESULTS = Results("node_types")
SEEDS, STRENGTHS, TOP = range(3), (0.1, 1, 10, 100), 20
LISTENS = "user", "listens", "artist"
NOISE_EDGES = 1_500_000
SHOP = {"user": 600_000, "item": 350_000, "tag": 30_000, "shop": 20_000}
SHOP_EDGES = {
    ("user", "buys", "item"): 3_000_000,
    ("user", "follows", "user"): 1_000_000,
    ("item", "has", "tag"): 700_000,
    ("shop", "sells", "item"): 350_000,
}

Tables = dict[Any, pa.Table]


def _table(name: str, file: str) -> pa.Table:
    return pq.read_table(data_folder(name) / f"{file}.parquet")


def _pairs(src: np.ndarray, dst: np.ndarray) -> pa.Table:
    return pa.table({"src": src, "dst": dst})


def _ends(table: pa.Table) -> np.ndarray:
    return np.stack([table["src"].to_numpy(), table["dst"].to_numpy()])


def _over_seeds(measure: Callable[[int], Row], fields: list[str], **key: Any) -> list[str]:
    rows = [RESULTS.once(partial(measure, seed), **key, seed=seed) for seed in SEEDS]
    return [percent([row[field] for row in rows]) for field in fields]


def lastfm_tables() -> Tables:
    """With every artist, since the test edges name some that have no other."""
    keys = LISTENS, ("user", "knows", "user"), ("artist", "has", "tag")
    edges = {key: _table("hgb-lastfm", f"edges_{key[0]}_{key[2]}") for key in keys}
    return edges | {ntype: _table("hgb-lastfm", f"nodes_{ntype}") for ntype in ("user", "artist")}


def recall(model: Any, unseen: pa.Table) -> float:
    """The mean over users of the share of their unseen artists that are in their list."""
    users, counts = np.unique(unseen["src"], return_counts=True)
    hits = model.recommend(users, top=TOP).join(unseen, ["src", "dst"], join_type="inner")
    return float(np.mean(np.bincount(hits["src"], minlength=users.max() + 1)[users] / counts))


def _on_test_pairs(model: Any) -> Row:
    """As HGB has them: the AUC of all pairs, and one over the rank of each user's best link."""
    pairs = _table("hgb-lastfm", "test_pairs")
    users, labels = pairs["src"].to_numpy(), pairs["label"].to_numpy()
    scores = model.score(pairs.select(["src", "dst"]))["score"].to_numpy()
    own = (users == user for user in np.unique(users[labels == 1]))
    best = ((scores[at][labels[at] == 0], scores[at][labels[at] == 1].max()) for at in own)
    ranks = [1 + (others >= link).sum() for others, link in best]
    return {"auc": roc_auc_score(labels, scores), "mrr": float(np.mean(1 / np.array(ranks)))}


def with_noise(tables: Tables) -> Tables:
    """Twenty times the targets' edges, from users to random pages."""
    users, pages = (
        np.random.default_rng(0).integers([len(tables["user"]), 50_000], size=(NOISE_EDGES, 2)).T
    )
    return tables | {("user", "views", "page"): _pairs(users, pages)}


def lastfm() -> str:
    """hgb-lastfm: Recall@20 among all artists, and AUC and MRR on `test_pairs`."""
    tables, target = lastfm_tables(), {"target": "listens"}
    sides = {"bipartite": True, "src_nodes": tables["user"], "dst_nodes": tables["artist"]}
    ways: dict[str, tuple[Any, Row, Row]] = {
        "two sides": (tables[LISTENS], sides, {}),
        "three edge types, untrained": (tables, target, {"lr": 0}),
        "three edge types": (tables, target, {}),
        "three edge types, `--decoder pair`": (tables, target, {"decoder": "pair"}),
        "three edge types, and a large one of noise": (with_noise(tables), target, {}),
    }

    def measure(edges: Any, preparing: Row, training: Row, seed: int) -> Row:
        with trained(edges, preparing | {"test": 0}, seed, **training) as run:
            model, unseen = biggae.load(run), _table("hgb-lastfm", "test_user_artist")
            return {"recall": recall(model, unseen), **_on_test_pairs(model)}

    fields = ["recall", "auc", "mrr"]
    lines = [
        [way, *_over_seeds(partial(measure, *given), fields, part="lastfm", way=way)]
        for way, given in ways.items()
    ]
    return markdown_table(["", "Recall@20", "AUC", "MRR"], lines)


def acm_tables() -> Tables:
    edges = {
        ("paper", to, to): _table("heco-acm", f"edges_paper_{to}") for to in ("author", "subject")
    }
    nodes = {ntype: _table("heco-acm", f"nodes_{ntype}") for ntype in ("paper", "author")}
    return edges | {ntype: table.select(["id", "features"]) for ntype, table in nodes.items()}


def paper_vectors(run: Path, step: str | None = None) -> np.ndarray:
    opened = Run.open(run)
    (papers,) = (ntype for ntype in opened.schema.node_types if ntype.name == "paper")
    return Embeddings(opened, "all", name=step).matrix().numpy()[papers.nodes]


def macro_f1(z: np.ndarray, scored: str = "test") -> float:
    """Of logistic regression on 20 papers of each class, as in benchmarks/nodes.py."""
    papers = _table("heco-acm", "nodes_paper").sort_by("id")
    x, y, parts = z - z.mean(axis=0), papers["label"].to_numpy(), papers["split_20"].to_numpy()
    x /= np.linalg.norm(x, axis=1).mean()

    def f1(part: str, c: float) -> float:
        fitted = LogisticRegression(C=c, max_iter=1000).fit(
            x[parts == "train"], y[parts == "train"]
        )
        return f1_score(y[parts == part], fitted.predict(x[parts == part]), average="macro")

    return f1(scored, max(STRENGTHS, key=partial(f1, "val")))


def acm() -> str:
    """heco-acm: Macro-F1 of the papers' classes on `split_20`."""

    def measure(preset: str, seed: int) -> Row:
        with trained(acm_tables(), {"test": 0}, seed, preset=preset) as run:
            return {step or "kept": macro_f1(paper_vectors(run, step)) for step in ("0", None)}

    lines = [
        [preset, *_over_seeds(partial(measure, preset), ["0", "kept"], part="acm", way=preset)]
        for preset in ("default", "nodes")
    ]
    return markdown_table(["", "untrained", "trained"], lines)


def chance() -> str:
    """Test AUC on a random graph, in which a reverse and a copy would give the targets away."""

    def measure(training: Row, seed: int) -> Row:
        def random(*sizes: int) -> np.ndarray:
            return rng.integers(sizes, size=(40_000, 2)).T

        rng = np.random.default_rng(seed)
        buys = random(3000, 2000)
        tables = {
            ("user", "buys", "item"): _pairs(*buys),
            ("item", "bought_by", "user"): _pairs(*buys[::-1]),
            ("user", "rates", "item"): _pairs(*buys[:, :20_000]),
            ("user", "knows", "user"): _pairs(*random(3000, 3000)),
            ("item", "has", "tag"): _pairs(*random(2000, 500)),
        }
        with trained(tables, {"target": "buys"}, seed, **training) as run:
            return {"auc": biggae.evaluate(run)["test"]["auc"]}

    ways = {"default": {}, "`--decoder pair`": {"decoder": "pair"}}
    ways["`--preset nodes`"] = {"preset": "nodes"}
    lines = [
        [way, *_over_seeds(partial(measure, flags), ["auc"], part="chance", way=way)]
        for way, flags in ways.items()
    ]
    return markdown_table(["", "AUC"], lines)


def write_shop(folder: Path) -> None:
    """Edges of skewed degrees, four in five within one of many communities: typed, and plain."""
    rng, communities = np.random.default_rng(0), 5000
    starts = dict(zip(SHOP, np.cumsum([0, *SHOP.values()]), strict=False))

    def members(ntype: str, community: np.ndarray) -> np.ndarray:
        rank = rng.random(len(community)) ** 1.5 * (SHOP[ntype] // communities)
        return rank.astype(int) * communities + community

    entries, merged = [], []
    for (src, relation, dst), count in SHOP_EDGES.items():
        own, other = rng.integers(communities, size=(2, count))
        ends = members(src, own), members(dst, np.where(rng.random(len(own)) < 0.8, own, other))
        pq.write_table(_pairs(*ends), folder / f"{relation}.parquet")
        merged.append(_pairs(ends[0] + starts[src], ends[1] + starts[dst]))
        keys = {
            "file": f"{relation}.parquet",
            "src-type": src,
            "relation": relation,
            "dst-type": dst,
        }
        entries += ["[[edges]]", *(f'{key} = "{value}"' for key, value in keys.items())]
    (folder / "graph.toml").write_text("\n".join(entries))
    pq.write_table(pa.concat_tables(merged), folder / "merged.parquet")


def write_roads(folder: Path) -> None:
    """road-usa-ne, with each node of one of four types at random, and so ten edge types."""
    edges = _table("road-usa-ne", "edges").select(["src", "dst"])
    pq.write_table(edges, folder / "merged.parquet")
    types = np.random.default_rng(0).choice(list("abcd"), _ends(edges).max() + 1)[_ends(edges)]
    typed = edges.append_column("a", [types[0]]).append_column("b", [types[1]])
    pq.write_table(typed, folder / "typed.parquet")


def cost() -> str:
    """Four node types, against the same edges as one type: from the files to the embeddings."""

    def measure(write: Callable[[Path], None], file: str, *flags: str) -> Row:
        with TemporaryDirectory(dir=WORK) as name:
            write(folder := Path(name))
            graph, run = folder / "graph", folder / "run"
            stages = [
                watched(alone("prepare", folder / file, "-o", graph, *flags)),
                watched(alone("train", graph, "-o", run)),
                watched(alone("embed", run, "-o", folder / "z.parquet")),
            ]
        seconds, gib = sum(s["seconds"] for s in stages), max(s["peak_gib"] for s in stages)
        return {"seconds": seconds, "gib": gib, "steps": stages[1]["result"]["steps"]}

    def cell(row: Row) -> str:
        return f"{row['steps']:,} steps, {row['seconds']:.0f} s, {row['gib']:.2f} GiB"

    columns = "--src-type=a", "--dst-type=b"
    graphs = {
        "a shop, 1 million nodes": (write_shop, ["graph.toml"]),
        "roads, 1.5 million nodes": (write_roads, ["typed.parquet", *columns]),
    }
    lines = []
    for name, (write, typed) in graphs.items():
        one, four = (
            RESULTS.once(partial(measure, write, *given), part="cost", name=name, way=given[0])
            for given in (["merged.parquet", "--one-side"], typed)
        )
        ratios = (f"{four[key] / one[key]:.2f}×" for key in ("seconds", "gib"))
        lines.append([name, cell(one), cell(four), *ratios])
    return markdown_table(["", "one type", "four types", "time", "memory"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, lastfm, acm, chance, cost)
