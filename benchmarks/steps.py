"""One version's step, timed through `train_run`, which every release has. Run as a script."""

import json
import sys
import tempfile
import time
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import biggae
from biggae.config import TrainSettings
from biggae.data.graph import Graph
from biggae.training import train, trainer

WARM_UP, STEPS = 40, 640


def main(edges: str, nodes: str | None, flags: dict[str, Any]) -> None:
    moments, step = [], trainer.Trainer.step

    def timed(*arguments: Any) -> Any:
        moments.append(time.perf_counter())
        return step(*arguments)

    trainer.Trainer.step = timed  # type: ignore[assignment]
    # So that all versions do the same work.
    changes = {"smoothing": 0, "hub_negatives": 0, "near_negatives": False}
    changes = {} if flags.get("preset") else changes
    if older := getattr(train, "Plan", None):
        changes = {f.name: changes[f.name] for f in fields(older) if f.name in changes}
    else:
        biggae.tune_process()  # which older versions do unasked
    with tempfile.TemporaryDirectory() as folder:
        biggae.prepare(edges, Path(folder, "graph"), nodes=nodes, val=0, test=0.15)
        settings = TrainSettings(**flags, steps=STEPS)
        train.train_run(
            Graph.open(Path(folder, "graph")), Path(folder, "run"), settings, changes=changes
        )
    print(json.dumps({"ms": 1000 * median(b - a for a, b in pairwise(moments[WARM_UP:]))}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
