"""Time and memory of whole commands on large graphs. It needs about 20 GB of disk."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import biggae
from benchmarks.commands import alone, torchrun, watched
from benchmarks.harness import WORK, Results, Row, data_files, markdown_table, run_parts
from biggae.config import TrainSettings
from biggae.graph.folder import Graph
from biggae.io.spill import chunks
from biggae.runs.folder import Run
from biggae.training.train import train_run

RESULTS = Results("scale")
STEPS = 2000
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
            shutil.rmtree(run)
            train_run(Graph.open(graph), run, TrainSettings(steps=0), changes={"smoothing": 0})
            return found | {"random_table_auc": biggae.evaluate(run)["test"]["auc"]}

    row = RESULTS.once(measure, part="road")
    trained, judged = row["train"]["result"], row["evaluate"]["result"]
    lines = [[stage, *_cost(row[stage])] for stage in ("prepare", "train", "embed", "evaluate")]
    return markdown_table(["", *COST], lines) + (
        f"\n{row['finite_rows']:,} finite rows. Test AUC {judged['test']['auc']:.3f} at step "
        f"{trained['kept_step']} of {trained['steps']}, "
        f"{judged['baselines']['untrained']['auc']:.3f} at step 0, "
        f"{row['random_table_auc']:.3f} on a random table. Checkpoints took "
        f"{trained['checkpoint_seconds']:.1f} s of {trained['seconds']:.1f} s.\n"
    )


def recommend() -> str:
    """The top 10 for every node of gowalla."""

    def measure() -> Row:
        with TemporaryDirectory(dir=WORK) as folder:
            biggae.prepare(data_files("gowalla")[0], f"{folder}/graph")
            biggae.train(f"{folder}/graph", f"{folder}/run")
            return watched(alone("recommend", f"{folder}/run", "-o", f"{folder}/links.parquet"))

    row = RESULTS.once(measure, part="recommend")
    cells = [f"{row['result']['links']:,}", f"{row['result']['recall']:.3f}", *_cost(row)]
    return markdown_table(["links", "recall", *COST], [cells])


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, sizes, strings, road, recommend)
