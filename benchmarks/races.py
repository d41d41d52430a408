"""Whole commands, start-up included, to a peer's quality. biggae tries ever more steps."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks import checkins
from benchmarks.commands import alone, by_turns, released, timed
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
from benchmarks.pipelines import WIDTH, judge, training_file, whole_job
from biggae.graph.folder import Graph

RESULTS = Results("races")
RELEASE = "2adff7c"


def _first_to_reach(
    mark: Row, attempt: Callable[[int], Row], ladder: Iterable[int], **key: Any
) -> Row:
    """The first attempt that is as good in each of the mark's figures, or else the last."""
    for steps in ladder:
        row = RESULTS.once(partial(attempt, steps), steps=steps, **key)
        if reached := all(row[name] >= value for name, value in mark.items()):
            break
    return row | {"reached": reached}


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
        command = [sys.executable, "-P", str(ROOT / "benchmarks/steps.py"), given]
        said = by_turns(command, list(trees.values()))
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


def cleora() -> str:
    """To pycleora's AUC and MRR, from the same file of training edges."""
    lines = []
    for dataset in ("gowalla", "road-usa-ne"):
        peer = whole_job(dataset, 0, "pycleora")
        mark = {name: peer[name] for name in ("auc", "mrr")}
        lines.append([dataset, *_line("pycleora", peer, peer, list(mark))])
        for ladder in ([0], [25, 100]):
            attempt = partial(
                lambda name, steps: _fit(name, steps, f"--dim={WIDTH}", "--val=0"), dataset
            )
            row = _first_to_reach(mark, attempt, ladder, part="cleora", dataset=dataset)
            lines.append([dataset, *_line("biggae", row, peer, list(mark))])
    return markdown_table(["", "", "AUC", "MRR", "time", "lead"], lines)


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
    lines = [_line(f"ALS, {row['iterations']} iterations", row, best, ["recall"]) for row in tried]
    return markdown_table(
        ["", "Recall@20", "time", "lead"], [*lines, _line("biggae", found, best, ["recall"])]
    )


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, step, release, cleora, als)
