"""Training the pair decoder, once the encoder is trained.

A trained edge looks nothing like a new one. So each fold trains the same encoder again without
some training edges, and the ranker learns to find those. A fold is a RUN, and resumes like one.
"""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from biggae.console import quietly, say
from biggae.graph.folder import Graph
from biggae.nn.autoencoder import seeded
from biggae.recipes.plan import Plan
from biggae.runs.checkpoints import RANKER, Checkpoints
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.training import ranker
from biggae.training.folds import Fold, count_folds
from biggae.training.ranks import Ranks

TrainFold = Callable[[Graph, Path, dict[str, Any]], object]  # takes changes to the plan


def train_pair_decoder(
    graph: Graph, plan: Plan, output: Path, ranks: Ranks, encoder: Any, train_fold: TrainFold
) -> None:
    """All ranks train the folds' encoders, and rank 0 does the rest."""
    run = Run.open(output) if ranks.leads else None
    step, done = ranks.exchange(run and [run.progress.kept_step, run.has_ranker()])[0]
    if done:
        return
    checkpoints, count, examples = Checkpoints(output / "checkpoints"), count_folds(graph), []
    say(f"the pair decoder learns from {count} fold(s) of {step:,} steps each")
    fixed = {"decoder": "dot", "step_budget": step, "patience": 0, "validate_every": 8 * step + 8}
    with seeded(plan.seed):
        for number in range(count):
            folder = checkpoints.folds / f"{step}-{number}"
            folder.mkdir(parents=True, exist_ok=True)
            fold = Fold(graph, number, plan.seed, folder)
            with quietly():
                train_fold(fold, folder / "run", asdict(plan) | fixed)
            if run:
                trained = Run.open(folder / "run", encoder)
                trained.graph = fold
                decoder = EmbeddingCache(trained).pair_decoder("train", None)
                seed = [plan.seed, number]
                examples.append(ranker.collect(fold, decoder, graph.adjacency("train"), seed))
        if run:
            ranker.fit(decoder.ranker, examples, 2 * graph.summary["train_edges"] / graph.num_nodes)
            checkpoints.write(RANKER, decoder.ranker.state_dict(), {"step": step})
            say(f"it was fitted on {sum(len(own.edges) for own in examples):,} set-aside edges")
    ranks.exchange(None)
    if run:
        shutil.rmtree(checkpoints.folds, ignore_errors=True)
