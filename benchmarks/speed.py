"""biggae beside its peers: same splits, cores and width, a process each, interleaved.

PyG runs in the interpreter that BIGGAE_PYG_PYTHON names, since pyg-lib pins its own torch.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import biggae
from benchmarks.contenders import CLASSES, VGAE
from benchmarks.harness import (
    WORK,
    Results,
    Row,
    calling,
    data_files,
    in_process,
    markdown_table,
    run_parts,
    split_of,
)
from benchmarks.pipelines import PEERS, WIDTH, whole_job
from benchmarks.turns import Runner, by_turns
from biggae.graph import Graph

REPEATS, WINDOW_SECONDS = 3, 40
BATCH_SIZE = int(os.environ.get("BIGGAE_BATCH_SIZE", 16_384))
# Smaller batches give the peers more updates. biggae keeps the one timed for throughput.
LEARNING_BATCH_SIZES = dict.fromkeys(["DGL", "PyG", "plain torch"], 4096)
LEARNING_BATCH_SIZES |= dict.fromkeys(["biggae VGAE", "biggae table"], BATCH_SIZE)
RESULTS = Results("speed")
AS_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2"}
AS_AVX2 |= {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
AS_AVX2 |= {"ONEDNN_MAX_CPU_ISA": "AVX2"}
PYG_PYTHON = os.environ.get("BIGGAE_PYG_PYTHON", sys.executable)


def _is_installed(name: str) -> bool:
    if name == "PyG":
        return not subprocess.run(
            [PYG_PYTHON, "-c", "import pyg_lib, torch_geometric"], capture_output=True
        ).returncode
    package = name.partition(",")[0]
    return package not in ("DGL", *PEERS) or find_spec(package.lower()) is not None


def _present(names: list[str]) -> tuple[list[str], str]:
    found = [name for name in names if _is_installed(name)]
    return found, "".join(f"\nMissing peer: {name}.\n" for name in names if name not in found)


def _python(name: str) -> str:
    return PYG_PYTHON if name == "PyG" else sys.executable


def _call(function: str, name: str, **arguments: Any) -> Row:
    target = f"benchmarks.contenders:{function}"
    return in_process(target, python=_python(name), name=name, **arguments)


def _median(field: str, **key: Any) -> float:
    return statistics.median(RESULTS.values(field, **key))


def _million() -> tuple[Path, Path]:
    """1M nodes, 8M edges and 64 features."""
    folder, graph = WORK / "million", WORK / "million-graph"
    if not graph.exists():
        biggae.dataset("synthetic", folder, nodes=1_000_000, edges=8_200_000)
        biggae.prepare(folder / "edges.parquet", graph, nodes=folder / "nodes.parquet")
    return graph, folder / "nodes.parquet"


class Entrant(NamedTuple):
    name: str
    allocator: bool = True  # biggae's
    env: Row | None = None


def _rates(
    graph: Path, nodes: Path | None, entrants: list[Entrant], size: int, seconds: float
) -> Row:
    """Edges a second of each, which take turns. Set-up is spread over one epoch."""
    with TemporaryDirectory(dir=WORK) as folder:
        runners: list[Runner] = []
        for name, allocator, env in entrants:
            own, stored = f"{folder}/{len(runners)}", shutil.ignore_patterns("propagated-*")
            shutil.copytree(graph, own, ignore=stored, copy_function=os.link)  # each computes ÂX
            given: Row = {"name": name, "graph": own, "nodes": nodes, "batch_size": size}
            given |= {"seconds": seconds * len(entrants), "allocator": allocator}
            command = calling("benchmarks.contenders:throughput", _python(name), **given)
            runners.append(Runner(command, env=env))
        rows = [json.loads(said.splitlines()[-1]) for said in by_turns(runners)]
    edges = Graph.open(graph).summary["train_edges"]
    for runner, row in zip(runners, rows, strict=True):
        setup, stepping = np.diff(runner.own_time(row["moments"]))
        row["steady"] = row["edges"] / stepping
        row["with_setup"] = edges / (setup + (edges - size) / row["steady"])
    return {"rows": rows}


def _race(part: str, graph: Path, nodes: Path | None, entrants: list[Entrant], size: int) -> str:
    """At one batch size. The first is biggae."""
    measure = partial(_rates, graph, nodes, entrants, size, WINDOW_SECONDS)
    ours = [entrant for entrant in entrants if entrant.name.startswith("biggae")]
    RESULTS.once(partial(_rates, graph, nodes, ours, size, 0), part=f"warm {part}")  # it compiles
    rows = RESULTS.once(measure, part=part, batch_size=size)["rows"]
    lines = []
    for entrant, row in zip(entrants, rows, strict=True):
        setting = ", biggae's allocator" if entrant.allocator else ", as it comes"
        lines.append([
            entrant.name + setting * (entrant not in ours), f"{size:,}", row["negatives"],
            *(f"{row[k]:,.0f} ({rows[0][k] / row[k]:.1f}×)" for k in ("with_setup", "steady")),
            f"{row['peak_mib']:,.0f}",
        ])  # fmt: skip
    return markdown_table(
        ["", "batch", "negatives", "edges/s, set-up counted", "edges/s, steps alone", "peak MiB"],
        lines,
    )


def throughput() -> str:
    """The same VGAE on 1M nodes."""
    ways = ", single edges", ", single edges, float32", ""
    entrants = [Entrant(f"biggae VGAE{way}") for way in ways]
    names, missing = _present(["DGL, ÂX precomputed", "DGL", "PyG"])
    entrants += list(map(Entrant, names)) + [Entrant("DGL", allocator=False)] * ("DGL" in names)
    return _race("throughput", *_million(), entrants, BATCH_SIZE) + missing


def table() -> str:
    """The featureless model on gowalla."""
    entrants = [Entrant("biggae table"), Entrant("plain torch")]
    return _race("table", split_of("gowalla", 0), None, entrants, 4096)


def learning() -> str:
    """Validation AUC against time from the files."""
    from matplotlib.figure import Figure

    featured, missing = _present(["DGL", "PyG", "dense reference", "biggae VGAE", "biggae default"])
    races = {  # seconds, and who runs; the first sets the mark
        "pubmed": (15, featured),
        "facebook-pages": (30, featured),
        "gowalla": (10, ["plain torch", "biggae table"]),
    }
    figure, lines = Figure(figsize=(11, 3.4), layout="constrained"), []
    for panel, (dataset, (seconds, names)) in zip(
        figure.subplots(1, 3), races.items(), strict=True
    ):
        curves = _curves(dataset, seconds, names)
        marks = [points[:, 1].max() for points in curves[names[0]]]
        for name, repeats in curves.items():
            reached = statistics.median(
                min(points[points[:, 1] >= mark, 0], default=np.inf)
                for points, mark in zip(repeats, marks, strict=True)
            )
            lines.append([
                dataset, name, f"{100 * statistics.median(p[:, 1].max() for p in repeats):.1f}",
                f"{repeats[0][-1, 0]:.0f} s",
                f"{reached:.1f} s" if reached < np.inf else "not reached",
                f"{_median('peak_mib', part='learning', dataset=dataset, name=name):,.0f}",
            ])  # fmt: skip
            colour = f"C{list(CLASSES).index(name)}"
            for repeat, points in enumerate(repeats):
                panel.plot(*points.T, color=colour, linewidth=1, label=None if repeat else name)
        panel.set(title=dataset, xlabel="seconds from the files", ylabel="validation AUC")
        panel.set(xlim=(0, seconds), ylim=(0.7, 1))
        panel.legend(frameon=False, loc="lower right", fontsize="small")
    figure.savefig(RESULTS.path.with_name("learning.png"), dpi=100)
    header = ["graph", "", "best AUC", "within", "time to the first one's best", "peak MiB"]
    return markdown_table(header, lines) + missing


def _curves(dataset: str, seconds: float, names: list[str]) -> dict[str, list[np.ndarray]]:
    """Each contender's repeats, as rows of seconds and AUC."""
    edges, nodes = data_files(dataset)
    curves: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for repeat in range(REPEATS):
        for name in names:
            measure = partial(
                _call, "curve", name, graph=split_of(dataset, 0), edges=edges, nodes=nodes,
                batch_size=LEARNING_BATCH_SIZES.get(name), seed=repeat,
                seconds=seconds / 4 if name == "biggae default" else seconds,
            )  # fmt: skip
            row = RESULTS.once(measure, part="learning", dataset=dataset, name=name, repeat=repeat)
            curves[name].append(np.array(row["points"]))
    return curves


def biggraph() -> str:
    """From gowalla's edge file to parquet, beside PyTorch-BigGraph."""
    peers, missing = _present(["torchbiggraph"])
    tools: dict[str, dict[str, Any]] = {name: {} for name in peers} | {"biggae": {"dim": WIDTH}}
    lines = []
    for tool, flags in tools.items():
        row = whole_job("gowalla", 0, tool, **flags)
        quality = f"{100 * row['auc']:.1f}", f"{row['mrr']:.3f}"
        lines.append([tool, *quality, f"{row['seconds']:.1f} s", f"{row['peak_mib']:,.0f}"])
    return markdown_table(["", "test AUC", "MRR", "time", "peak MiB"], lines) + missing


def inference() -> str:
    """Exact embeddings of 1M nodes."""
    graph, nodes = _million()
    biggae.train(graph, WORK / "million-run", steps=1, **VGAE)  # type: ignore[arg-type]
    names, missing = _present(["biggae VGAE", "DGL"])
    for repeat in range(REPEATS):
        for name in names:
            measure = partial(
                _call, "inference", name, graph=graph, nodes=nodes, run=WORK / "million-run"
            )
            RESULTS.once(measure, part="inference", name=name, repeat=repeat)
    lines = [[name, f"{_median('seconds', part='inference', name=name):.2f} s"] for name in names]
    return markdown_table(["", "time"], lines) + missing


def processors() -> str:
    """Steps in float32, as compiled for this processor and for AVX2. It needs AVX-512 to differ."""
    lines = []
    for name, graph, size in (
        ("biggae VGAE, single edges, float32", _million()[0], BATCH_SIZE),
        ("biggae default, float32", split_of("gowalla", 0), 4096),
    ):
        measure = partial(_rates, graph, None, [Entrant(name), Entrant(name, env=AS_AVX2)], size)
        RESULTS.once(partial(measure, 0), part="warm processors", name=name)
        rows = RESULTS.once(partial(measure, WINDOW_SECONDS), part="processors", name=name)["rows"]
        own, narrow = (1000 * size / row["steady"] for row in rows)
        lines.append([name, f"{own:.1f} ms", f"{narrow:.1f} ms", f"{narrow / own:.2f}×"])
    return markdown_table(["", "as it is", "as AVX2", "ratio"], lines)


def stages() -> str:
    """Where a step goes, in milliseconds. Give it one thread."""
    lines = []
    for name, graph, size in (
        ("biggae VGAE", _million()[0], BATCH_SIZE),
        ("biggae VGAE, single edges, float32", _million()[0], BATCH_SIZE),
        ("biggae default, 128 wide", split_of("gowalla", 0), 4096),
    ):
        row = RESULTS.once(
            partial(_call, "stages", name, graph=graph, batch_size=size), part="stages", name=name
        )
        times = [row[stage] for stage in ("sample", "blocks", "model", "update")]
        limit = (
            f"{row['limit']:.1f} ({row['gflops']:.0f} GFLOP/s, {row['million_rows']:.0f}M rows/s)"
        )
        lines.append(
            [
                name,
                *(f"{t:.1f}" for t in (*times, sum(times))),
                limit,
                f"{sum(times) / row['limit']:.1f}×",
            ]
        )
    header = (
        "DGL sampling",
        "blocks",
        "forward, backward",
        "update",
        "step",
        "limit",
        "step ÷ limit",
    )
    return markdown_table(["", *header], lines)


if __name__ == "__main__":
    run_parts(
        __doc__, RESULTS, throughput, table, learning, biggraph, inference, processors, stages
    )
