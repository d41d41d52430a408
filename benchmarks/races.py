"""Whole commands, start-up included, to a peer's quality. biggae tries ever more steps."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks import checkins
from benchmarks.commands import alone, released, timed
from benchmarks.harness import (
    ROOT,
    WORK,
    Results,
    Row,
    data_files,
    data_folder,
    in_process,
    markdown_table,
    run_parts,
    split_of,
)
from benchmarks.pipelines import WIDTH, judge, timed_job, training_file
from benchmarks.turns import Runner, by_turns, with_threads
from biggae.graph.folder import Graph

RESULTS = Results("races")
RELEASE, REPEATS = "2adff7c", 5


def _first_to_reach(
    mark: Row, attempt: Callable[[int], Row], ladder: Iterable[int], **key: Any
) -> Row:
    """The first attempt that is as good in each of the mark's figures, or else the last."""
    for steps in ladder:
        row = RESULTS.once(partial(attempt, steps), steps=steps, **key)
        if reached := all(row[name] >= value for name, value in mark.items()):
            break
    return row | {"reached": reached}


def _timed_alternately(attempts: Sequence[Callable[[], Row]], **key: Any) -> list[Row]:
    """The median seconds of each. These jobs are too short for one run to tell."""
    rounds = [
        [RESULTS.once(attempt, place=n, repeat=repeat, **key) for n, attempt in enumerate(attempts)]
        for repeat in range(REPEATS)
    ]
    return [{"seconds": median(r["seconds"] for r in rows)} for rows in zip(*rounds, strict=True)]


def _line(title: str, row: Row, peer: Row, figures: list[str]) -> list[str]:
    steps = f", {row['steps']:,} steps" if "steps" in row else ""
    lead = f"{peer['seconds'] / row['seconds']:.1f}×" if row.get("reached", True) else "not reached"
    return [
        title + steps,
        *(f"{row[name]:.3f}" for name in figures),
        f"{row['seconds']:.1f} s",
        lead,
    ]


def step() -> str:
    """A step beside the releases', at equal work, on one thread."""

    def measure(dataset: str, flags: Row) -> Row:
        given = json.dumps([*data_files(dataset), flags], default=str)
        on_one_core = "taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))
        command = [*on_one_core, sys.executable, "-P", str(ROOT / "benchmarks/steps.py"), given]
        said = by_turns(
            [Runner(command, env=with_threads(1), tree=tree) for tree in trees.values()]
        )
        return {name: json.loads(text)["ms"] for name, text in zip(trees, said, strict=True)}

    lines, trees = [], {name: released(name) for name in (RELEASE, "2e8ff5a")} | {"now": ROOT}
    usual = {"dim": 128, "batch_size": 4096}
    cases: Row = {
        "gowalla": usual | {"fanout": "10"},
        "facebook-pages": usual | {"fanout": "20,10"},
    }
    for dataset, flags in (cases | {"pubmed": {"preset": "paper"}}).items():
        row = RESULTS.once(partial(measure, dataset, flags), part="step", dataset=dataset)
        times = [row[name] for name in trees]
        lines.append([dataset, *(f"{ms:.1f} ms" for ms in times), f"{times[0] / times[-1]:.1f}×"])
    return markdown_table(["", *trees, f"lead over {RELEASE}"], lines)


def _fit(dataset: str, steps: int | None, *flags: str, tree: Path = ROOT) -> Row:
    """`fit` on the training edges alone, judged on the test edges."""
    graph = Graph.open(split_of(dataset, 0))
    edges, output = training_file(graph), WORK / "raced.parquet"
    output.unlink(missing_ok=True)
    with TemporaryDirectory(dir=WORK) as run:
        flags += (f"--steps={steps}",) * (steps is not None) + ("--test=0",)
        seconds, _ = timed(alone("fit", edges, "-o", output, "--run", run, *flags), cwd=tree)
    return {"seconds": seconds} | judge(graph, output)


def release() -> str:
    """gowalla, to the quality of the last release's default run."""
    before = RESULTS.once(
        partial(_fit, "gowalla", None, "--val=0.01", tree=released(RELEASE)), part="release"
    )
    mark = {name: before[name] for name in ("auc", "mrr")}
    now = _first_to_reach(
        mark, lambda steps: _fit("gowalla", steps, "--val=0.01"), (200, 400, 800, 1600), part="now"
    )
    lines = [
        _line(title, row, before, list(mark))
        for title, row in {RELEASE: before, "now": now}.items()
    ]
    return markdown_table(["", "AUC", "MRR", "time", "lead"], lines)


def _to_cleora(dataset: str) -> str:
    def ours(steps: int) -> Row:
        return _fit(dataset, steps, f"--dim={WIDTH}", "--val=0")

    theirs, key = partial(timed_job, dataset, 0, "pycleora"), {"dataset": dataset}
    peer = RESULTS.once(theirs, part="pycleora", **key)
    mark = {name: peer[name] for name in ("auc", "mrr")}
    found = [_first_to_reach(mark, ours, some, part="cleora", **key) for some in ([0], [25, 100])]
    attempts = [theirs, *(partial(ours, row["steps"]) for row in found)]
    times = _timed_alternately(attempts, part="cleora again", **key)
    peer, *found = (row | timing for row, timing in zip([peer, *found], times, strict=True))
    lines = [_line("biggae", row, peer, list(mark)) for row in found]
    header = [dataset, "AUC", "MRR", "time", "lead"]
    return markdown_table(header, [_line("pycleora", peer, peer, list(mark)), *lines])


def cleora() -> str:
    """To pycleora's AUC and MRR, from the same file of training edges."""
    return _to_cleora("gowalla")


def roads() -> str:
    """The same on a road network."""
    return _to_cleora("road-usa-ne")


def _recall(path: Path) -> Row:
    vectors = pq.read_table(path)["embedding"].combine_chunks()
    z = torch.tensor(vectors.flatten().to_numpy()).view(len(vectors), -1)
    train, lists = checkins.matrix_of("train"), []
    for users in torch.arange(checkins.USERS).split(2048):
        scores = z[users] @ z[checkins.USERS :].T
        scores[train[users.numpy()].nonzero()] = -torch.inf
        lists.append(scores.topk(checkins.K).indices.numpy())
    return checkins.judged(np.vstack(lists), checkins.matrix_of("test"))


def als() -> str:
    """gowalla-checkins, to the best Recall@20 of `implicit`'s ALS, with all cores for both."""
    output = WORK / "raced.parquet"

    def theirs(iterations: int) -> Row:
        started = time.perf_counter()
        in_process("benchmarks.checkins:write_als", output=output, iterations=iterations)
        return {"seconds": time.perf_counter() - started} | _recall(output)

    def ours(steps: int) -> Row:
        output.unlink(missing_ok=True)
        edges = data_folder("gowalla-checkins") / "train.parquet"
        with TemporaryDirectory(dir=WORK) as run:
            flags = "--bipartite", "--val=0", "--test=0", f"--steps={steps}", "--run", run
            return {"seconds": timed(alone("fit", edges, "-o", output, *flags))[0]} | _recall(
                output
            )

    tried = [RESULTS.once(partial(theirs, n), part="als", iterations=n) for n in (5, 7, 10, 15, 25)]
    mark = max(row["recall"] for row in tried)
    best = next(row for row in tried if round(row["recall"], 3) == round(mark, 3))
    found = _first_to_reach({"recall": mark}, ours, (25, 35, 42, 50, 100), part="to als")
    attempts = [partial(theirs, best["iterations"]), partial(ours, found["steps"])]
    times = _timed_alternately(attempts, part="als again")
    best, found = best | times[0], found | times[1]
    rows = {f"ALS, {best['iterations']} iterations": best, "biggae": found}
    lines = [_line(title, row, best, ["recall"]) for title, row in rows.items()]
    return markdown_table(["", "Recall@20", "time", "lead"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, step, release, cleora, roads, als)
