"""Direction and relations, with default flags."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

import biggae
from benchmarks.harness import (
    WORK,
    Results,
    Row,
    data_folder,
    in_process,
    markdown_table,
    percent,
    run_parts,
)
from biggae.graph.folder import Graph
from biggae.runs.folder import Run

RESULTS = Results("typed")
SEEDS = range(5)
PEER_SECONDS = 240


def _knowledge_graph() -> Row:
    def measure() -> Row:
        files = {
            name: data_folder("fb15k-237") / f"{name}.parquet" for name in ("train", "val", "test")
        }
        with TemporaryDirectory(dir=WORK) as folder:
            started = time.perf_counter()
            found = biggae.fit(
                files["train"], Path(folder, "z"), directed=True, relation="relation",
                val_edges=files["val"], test_edges=files["test"],
            )  # fmt: skip
            seconds = time.perf_counter() - started
            return {"found": found, "seconds": seconds, "curve": Run.open(found["run"]).metrics()}

    return RESULTS.once(measure, part="fb15k")


def fb15k() -> str:
    """fb15k-237: filtered ranks of all test heads and tails."""
    row, keys = _knowledge_graph(), ["mrr", "hits@1", "hits@3", "hits@10"]
    results = {"biggae": row["found"]["test"]} | row["found"]["baselines"]
    lines = [[name, *(f"{found[key]:.3f}" for key in keys)] for name, found in results.items()]
    kept = row["found"]["kept_step"]
    note = f"\nThe whole `fit` took {row['seconds']:.0f} s, and kept step {kept:,}.\n"
    return markdown_table(["", *keys], lines) + note


def pykeen() -> str:
    """Time to PyKEEN's best validation MRR."""
    row = _knowledge_graph()
    theirs = RESULTS.once(
        lambda: {"curve": in_process("benchmarks.peers.keen:curve", seconds=PEER_SECONDS)},
        part="pykeen",
    )
    # biggae is charged all that `fit` does outside training, the final evaluation too.
    around = row["seconds"] - row["curve"][-1]["seconds"]
    ours = [(point["seconds"] + around, point["val_mrr"], point["step"]) for point in row["curve"]]
    lines = []
    for seconds, mrr in theirs["curve"]:
        own, _, step = min((point for point in ours if point[1] >= mrr), default=(np.inf, 0, 0))
        lines.append(
            [
                f"{mrr:.3f}",
                f"{seconds:.0f} s",
                f"{own:.0f} s, at step {step:,}",
                f"{seconds / own:.1f}×",
            ]
        )
    return markdown_table(["validation MRR", "PyKEEN", "biggae", "lead"], lines)


def _directed_beside_plain(edges: Any, seed: int, **flags: Any) -> Row:
    """The undirected model trains on the same edges, and is judged on the same pairs."""
    with TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        flags |= {"directed": True, "split_seed": seed, "seed": seed}
        found = biggae.fit(edges, folder / "z", **flags)
        graph = Graph.open(found["graph"])
        ids = graph.ids(graph.sides[0])
        train, val = (
            pa.table(list(map(ids.take, graph.pairs(s)[:2])), ["src", "dst"])
            for s in ("train", "val")
        )
        plain = {"val_edges": val, "test": 0, "nodes": pa.table({"id": ids}), "edges": "train"}
        biggae.fit(train, folder / "plain", seed=seed, **plain)
        plain = biggae.evaluate(found["run"], embeddings=folder / "plain")["test"]
        pair = biggae.fit(edges, folder / "z", decoder="pair", **flags)["test"]
    results = {"--directed": found["test"], "with --decoder pair": pair, "undirected": plain}
    results |= found["baselines"]
    return {
        "results": {
            name: [own["auc"], own["auc_direction"], own["mrr"]] for name, own in results.items()
        }
    }


def _split_by_time(edges: Path) -> tuple[pa.Table, Row]:
    """With no times left, so that direction is all that the two models differ in."""
    with TemporaryDirectory(dir=WORK) as folder:
        graph = Graph.open(
            biggae.prepare(edges, f"{folder}/g", directed=True, time="time")["graph"]
        )
        ids = graph.ids(graph.sides[0])
        train, val, test = (
            pa.table(list(map(ids.take, graph.pairs(split)[:2])), ["src", "dst"])
            for split in ("train", "val", "test")
        )
    return train, {"val_edges": val, "test_edges": test}


def directed() -> str:
    """Test AUC of existence / of direction / filtered MRR, in points."""
    columns = {}
    for name in ("cora-directed", "collegemsg"):
        path = data_folder(name) / "edges.parquet"
        edges, flags = _split_by_time(path) if name == "collegemsg" else (path, {})
        rows = [
            RESULTS.once(
                partial(_directed_beside_plain, edges, seed, **flags), graph=name, seed=seed
            )["results"]
            for seed in SEEDS
        ]
        columns[name] = {
            who: " / ".join(percent([row[who][n] for row in rows]) for n in range(3))
            for who in rows[0]
        }
    lines = [[who, *(column[who] for column in columns.values())] for who in columns["collegemsg"]]
    return markdown_table(["", *columns], lines)


def chance() -> str:
    """Random graphs of 30,000 edges, where only 0.5 is possible."""

    def measure(nodes: int, relation: str | None) -> Row:
        columns = np.random.default_rng(7).integers([[nodes], [nodes], [5]], size=(3, 30_000))
        edges = pa.table(list(columns), ["src", "dst", "relation"])
        with TemporaryDirectory(dir=WORK) as folder:
            return biggae.fit(edges, Path(folder, "z"), directed=True, relation=relation, test=0.2)[
                "test"
            ]

    lines = []
    for nodes in (2000, 10_000):
        for relation in (None, "relation"):
            row = RESULTS.once(
                partial(measure, nodes, relation), part="chance", nodes=nodes, relation=relation
            )
            lines.append(
                [
                    f"{nodes:,}",
                    5 if relation else "none",
                    f"{row['auc']:.3f}",
                    f"{row['auc_direction']:.3f}",
                ]
            )
    return markdown_table(["nodes", "relations", "AUC", "direction AUC"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, fb15k, pykeen, directed, chance)
