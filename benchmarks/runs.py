"""The public splits as GRAPH folders, and default runs on them that the benchmarks share."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import biggae
from benchmarks.harness import WORK, Row, code_version, data_folder, split_of

CODE = code_version()
TWO_SIDED = "marvel-hero-comic", "gowalla-checkins"


def graph_of(name: str, seed: int) -> Path:
    """The published split if there is one, else a random 85/5/10 one."""
    folder, path = data_folder(name), WORK / f"{name}-published"
    if (folder / "edges.parquet").exists():
        columns = {"src": "src", "dst": "dst"} if name == "collegemsg" else {}
        return split_of(name, seed, bipartite=name in TWO_SIDED, **columns)
    given: dict[str, Any] = {"src": "src", "dst": "dst", "bipartite": name in TWO_SIDED}
    for split in ("val", "test"):
        files = {"edges": f"{split}.parquet", "negatives": f"{split}_negatives.parquet"}
        given |= {
            f"{split}_{k}": folder / file for k, file in files.items() if (folder / file).exists()
        }
    if name.startswith("heart-"):
        given["nodes"] = data_folder(name.removeprefix("heart-")) / "nodes.parquet"
    if name == "gowalla-checkins":  # its answers propagate the validation edges, but never these
        given |= {"test_edges": None, "test": 0}
    biggae.prepare(folder / "train.parquet", path, **given)
    return path


def default_run(graph: Path, seed: int, decoder: str) -> tuple[Path, dict[str, float]]:
    """A run with default flags, and the seconds up to each decoder.

    `pair` is added to the `dot` run, whose encoder is the same, and whose time it includes.
    """
    run = WORK / "runs" / CODE / f"{graph.name}-{seed}"
    record = run.with_name(f"{run.name}.json")
    seconds = json.loads(record.read_text()) if record.exists() else {}
    for stage in ("dot", "pair")[: 1 + (decoder == "pair")]:
        if stage not in seconds:
            started = time.perf_counter()
            biggae.train(graph, run, seed=seed, decoder=stage, overwrite=stage == "dot")
            seconds[stage] = time.perf_counter() - started + seconds.get("dot", 0)
            record.write_text(json.dumps(seconds))
    return run, seconds


@contextmanager
def trained(edges: Any, preparing: Row, seed: int = 0, **training: Any) -> Iterator[Path]:
    with TemporaryDirectory(dir=WORK) as folder:
        biggae.prepare(edges, Path(folder, "graph"), split_seed=seed, **preparing)
        biggae.train(Path(folder, "graph"), Path(folder, "run"), seed=seed, **training)
        yield Path(folder, "run")
