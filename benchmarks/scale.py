"""Time and memory of whole commands on large graphs. `huge` needs 60 GB of disk, the rest 20."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import torch

import biggae
from benchmarks.commands import alone, torchrun, two_agents, watched
from benchmarks.harness import WORK, Results, Row, data_files, markdown_table, run_parts
from benchmarks.runs import graph_of
from biggae.graph import Graph
from biggae.io.spill import chunks
from biggae.io.synthetic import INSIDE_SHARE
from biggae.metrics.estimates import auc
from biggae.metrics.heldout import HeldOut
from biggae.metrics.top import TopOfRanking
from biggae.runs.folder import Run
from biggae.scoring import Scorer
from biggae.training.validation import MAX_EDGES

RESULTS = Results("scale")
STEPS = 200
COST = ["time", "peak GiB", "of it not file-backed"]


def _cost(row: Row) -> list[str]:
    return [f"{row['seconds']:.1f} s", f"{row['peak_gib']:.2f}", f"{row['own_gib']:.2f}"]


def sizes() -> str:
    """Synthetic graphs with 32 features and 10 edges per node."""

    def measure(nodes: int) -> Row:
        with TemporaryDirectory(dir=WORK) as name:
            folder = Path(name)
            biggae.dataset("synthetic", folder, nodes=nodes, edges=nodes * 102 // 10, features=32)
            graph, run = folder / "graph", folder / "run"
            files = folder / "edges.parquet", "--nodes", folder / "nodes.parquet"
            # One model at both sizes: the default would add a table to the smaller graph.
            model = "--no-table", "--steps", STEPS
            found = {"prepare": watched(alone("prepare", *files, "-o", graph))}
            found["train"] = watched(alone("train", graph, "-o", run, *model))
            found["embed"] = watched(alone("embed", run, "-o", folder / "z.parquet"))
            first, *_, last = Run.open(run).metrics()
            disk = sum(path.stat().st_size for path in graph.rglob("*")) / 2**30
        return found | {
            "step_ms": 1000 * (last["seconds"] - first["seconds"]) / STEPS,
            "disk": disk,
        }

    small, large = (
        RESULTS.once(partial(measure, n), part="sizes", nodes=n) for n in (10**6, 10**7)
    )
    lines = [
        [stage, *_cost(small[stage]), *_cost(large[stage]),
         f"{large[stage]['seconds'] / small[stage]['seconds']:.2f}×"]
        for stage in ("prepare", "train", "embed")
    ]  # fmt: skip
    notes = "".join(
        f"\n{row['nodes']:,} nodes, {row['prepare']['result']['edges']:,} edges: "
        f"{row['step_ms']:.1f} ms a step, a GRAPH of {row['disk']:.1f} GiB."
        for row in (small, large)
    )
    return markdown_table(["", *COST, *COST, "ratio"], lines) + notes + "\n"


def strings() -> str:
    """`prepare` on a CSV file of string ids, five rows to a node."""

    def measure(rows: int) -> Row:
        rng = np.random.default_rng(0)
        numbers = pa.array(rng.integers(10**11, 10**12, rows // 5)).cast(pa.string())
        ids = pc.binary_join_element_wise("account", numbers, "-")
        schema = pa.schema(dict.fromkeys(["source", "target"], pa.string()))
        with TemporaryDirectory(dir=WORK) as folder:
            with pyarrow.csv.CSVWriter(f"{folder}/edges.csv", schema) as writer:
                for part in chunks(rows):
                    ends = rng.integers(len(ids), size=(2, part.stop - part.start))
                    writer.write_table(pa.table(list(map(ids.take, ends)), schema=schema))
            return watched(alone("prepare", f"{folder}/edges.csv", "-o", f"{folder}/graph"))

    found = [RESULTS.once(partial(measure, n), part="strings", rows=n) for n in (10**6, 10**7)]
    return markdown_table(["rows", *COST], [[f"{row['rows']:,}", *_cost(row)] for row in found])


def road() -> str:
    """The README's three commands on road-usa-ne, then `evaluate`."""

    def measure() -> Row:
        with TemporaryDirectory(dir=WORK) as folder:
            graph, run, z = (Path(folder, name) for name in ("graph", "run", "z.parquet"))
            job = "--standalone --nproc-per-node 2", "jobs/train_ddp.py"
            found: Row = {
                "prepare": watched(alone("prepare", data_files("road-usa-ne")[0], "-o", graph)),
                "train": watched(torchrun(*job, graph, "-o", run)),
                "embed": watched(alone("embed", run, "-o", z)),
                "evaluate": watched(alone("evaluate", run)),
            }
            vectors = pq.read_table(z)["embedding"]
            found["finite_rows"] = (
                len(vectors) * pc.all(pc.is_finite(pc.list_flatten(vectors))).as_py()
            )
            return found

    row = RESULTS.once(measure, part="road")
    trained, judged = row["train"]["result"], row["evaluate"]["result"]
    lines = [[stage, *_cost(row[stage])] for stage in ("prepare", "train", "embed", "evaluate")]
    return markdown_table(["", *COST], lines) + (
        f"\n{row['finite_rows']:,} finite rows. Test AUC {judged['test']['auc']:.3f} at step "
        f"{trained['kept_step']} of {trained['steps']}, "
        f"{judged['baselines']['untrained']['auc']:.3f} at step 0. Checkpoints took "
        f"{trained['checkpoint_seconds']:.1f} s of {trained['seconds']:.1f} s.\n"
    )


def hubs() -> str:
    """`fit` with and without one node that is linked to all others, and two other hard cases."""

    def measure() -> Row:
        found = {}
        with TemporaryDirectory(dir=WORK) as name:
            folder = Path(name)
            biggae.dataset("synthetic", folder, nodes=100_000, features=0)
            plain = pq.read_table(folder / "edges.parquet")
            star, spokes = (
                pa.table([np.full(leaves, 10**6), np.arange(leaves)], schema=plain.schema)
                for leaves in (500_000, 100_000)
            )
            graphs = {"100,000 nodes": plain, "with one hub": pa.concat_tables([plain, spokes])}
            for title, edges in (graphs | {"a star of 500,000": star}).items():
                pq.write_table(edges, folder / "edges.parquet")
                fit = (
                    "fit",
                    folder / "edges.parquet",
                    "-o",
                    folder / "z",
                    "--steps=50",
                    "--overwrite",
                )
                found[f"`fit --steps 50`, {title}"] = watched(alone(*fit))
            overall = "recommend", folder / "z.run", "-o", folder / "links", "--overall=100"
            found["`recommend --overall 100` on the star"] = watched(alone(*overall))
            biggae.train(graph_of("ogbl-ddi", 0), folder / "ddi", steps=16)
            found["`evaluate` on ogbl-ddi"] = watched(alone("evaluate", folder / "ddi"))
        return {"commands": found}

    commands = RESULTS.once(measure, part="hubs")["commands"]
    return markdown_table(["", *COST], [[title, *_cost(row)] for title, row in commands.items()])


def shards() -> str:
    """4M nodes with a table 128 wide, which is 1.9 GiB. Ranks are two agents on loopback."""
    folder = WORK / "shards"

    def job(world: int, *arguments: Any) -> Row:
        commands = (
            two_agents(world // 2, *arguments)
            if world > 1
            else [torchrun("--standalone", *arguments)]
        )
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        with ThreadPoolExecutor() as pool:
            rows = list(pool.map(watched, commands))
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - sent
        return {name: max(row[name] for row in rows) for name in ("seconds", "own_gib")} | {
            "sent": sent
        }

    def measure(world: int) -> Row:
        if not (folder / "graph").exists():
            biggae.dataset("synthetic", folder, nodes=4_000_000, edges=41_000_000, features=0)
            biggae.prepare(folder / "edges.parquet", folder / "graph", val=0)
        with TemporaryDirectory(dir=folder) as run:
            train = "jobs/train_ddp.py", folder / "graph", "-o", f"{run}/run", "--dim=129"
            # The second job's traffic is that of its steps.
            found = {
                "train": job(world, *train, "--steps=5"),
                "more": job(world, *train, "--steps=25"),
            }
            return found | {
                "embed": job(world, "jobs/embed_ddp.py", f"{run}/run", "-o", f"{run}/z")
            }

    lines = []
    for world in (1, 2, 4):
        row = RESULTS.once(partial(measure, world), part="shards", world=world)
        peaks = max(row[job]["own_gib"] for job in ("train", "more")), row["embed"]["own_gib"]
        traffic = f"{row['more']['sent'] / 20 / world / 2**20:.1f}"
        lines.append(
            [world, f"{4e6 * 512 / world / 2**30:.2f}", *(f"{peak:.2f}" for peak in peaks), traffic]
        )
    return markdown_table(
        ["ranks", "table's share, GiB", "train", "embed", "MiB sent per rank and step"], lines
    )


class Oracle(Scorer):
    """Knows the synthetic graph's communities, so no model can be expected to rank better."""

    def __init__(self, graph: Graph, nodes: Path) -> None:
        ids, labels = (column.to_numpy() for column in pq.read_table(nodes).columns)
        self._communities = labels[np.argsort(ids)][graph.ids(graph.sides[0])]
        self._logs = np.log(graph.adjacency("train").degrees + 0.5)
        self._together = np.log1p((labels.max() + 1) * INSIDE_SHARE / (1 - INSIDE_SHARE))

    def pairs(self, src: np.ndarray, dst: np.ndarray, etypes: Any = 0) -> np.ndarray:
        alike = self._communities[src] == self._communities[dst]
        return (self._together * alike + self._logs[src] + self._logs[dst]).astype(np.float32)

    def matrix(self, queries: np.ndarray, candidates: np.ndarray, etypes: Any = 0) -> torch.Tensor:
        return torch.from_numpy(self.pairs(queries[:, None], candidates))


def _ceiling(graph: Graph, nodes: Path) -> Row:
    """The oracle's figures on validation's own pairs and lists."""
    oracle, held = Oracle(graph, nodes), HeldOut.of(graph, "val").warm
    pairs, ndcg = TopOfRanking(graph, held.edges).shortlists(oracle)
    scores = held.sample(MAX_EDGES).scores(oracle)
    return {"val_ndcg": ndcg(oracle.pairs(*pairs)), "val_auc": auc(*scores).value}


def huge() -> str:
    """30M nodes and 300M edges without features: prepare, train for 45 minutes, and embed."""

    def measure() -> Row:
        with TemporaryDirectory(dir=WORK) as name:
            folder = Path(name)
            edges, graph, run = folder / "edges.parquet", folder / "graph", folder / "run"
            biggae.dataset("synthetic", folder, nodes=30_000_000, edges=306_000_000, features=0)
            found = {"prepare": watched(alone("prepare", edges, "-o", graph))}
            edges.unlink()
            found["oracle"] = _ceiling(Graph.open(graph), folder / "nodes.parquet")
            flags = "--time-limit=45m", "--half-table"
            found["train"] = watched(alone("train", graph, "-o", run, *flags))
            found["embed"] = watched(alone("embed", run, "-o", folder / "z.parquet"))
            return found | {"metrics": Run.open(run).metrics()}

    row = RESULTS.once(measure, part="huge")
    costs = [[stage, *_cost(row[stage])] for stage in ("prepare", "train", "embed")]
    looks = {
        f"step {look['step']:,}, after {look['seconds']:.0f} s": look for look in row["metrics"]
    }
    curve = [
        [title, f"{look['val_auc']:.4f}", f"{look['val_ndcg']:.4f}"]
        for title, look in (looks | {"an oracle": row["oracle"]}).items()
    ]
    note = (
        f"\n{row['prepare']['result']['edges']:,} edges, {row['embed']['result']['rows']:,} rows. "
        f"Validation kept step {row['train']['result']['kept_step']:,}.\n\n"
    )
    return markdown_table(["", *COST], costs) + note + markdown_table(["", "AUC", "NDCG@20"], curve)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, sizes, strings, road, hubs, shards, huge)
