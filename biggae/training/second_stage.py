"""Training the pair decoder, once the encoder is trained.

A trained edge looks nothing like a new one. So each fold trains the same encoder again without
some training edges, and the ranker learns to find those. A fold is a RUN, and resumes like one.
"""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from biggae.console import log, quietly
from biggae.graph import Graph
from biggae.models.presets.base import Preset
from biggae.models.seeding import seeded
from biggae.rerank.fitting import collect, fit
from biggae.rerank.folds import Fold, count_folds
from biggae.runs.checkpoints import RANKER, Checkpoints
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.training.ranks import Ranks

TrainFold = Callable[[Graph, Path, dict[str, Any]], object]  # takes changes to the preset


def train_pair_decoder(
    graph: Graph, preset: Preset, output: Path, ranks: Ranks, encoder: Any, train_fold: TrainFold
) -> None:
    """All ranks train the folds' encoders, and rank 0 does the rest."""
    run = Run.open(output) if ranks.leads else None
    step, done = ranks.exchange(run and [run.progress.kept_step, run.has_ranker()])[0]
    if done:
        return
    checkpoints, count, examples = Checkpoints(output / "checkpoints"), count_folds(graph), []
    log.info(f"the pair decoder learns from {count} fold(s) of {step:,} steps each")
    fixed = {"decoder": "dot", "step_budget": step, "patience": 0, "validate_every": 8 * step + 8}
    with seeded(preset.seed):
        for number in range(count):
            folder = checkpoints.folds / f"{step}-{number}"
            folder.mkdir(parents=True, exist_ok=True)
            fold = Fold(graph, number, preset.seed, folder)
            with quietly():
                train_fold(fold, folder / "run", asdict(preset) | fixed)
            if run:
                trained = Run.open(folder / "run", encoder)
                trained.graph = fold
                scorer = EmbeddingCache(trained).pair_scorer("train", None)
                seed = [preset.seed, number]
                examples.append(collect(fold, scorer, graph.adjacency("train"), seed))
        if run:
            fit(scorer.ranker, examples, 2 * graph.summary["train_edges"] / graph.num_nodes)
            checkpoints.write(RANKER, scorer.ranker.state_dict(), {"step": step})
            log.info(f"it was fitted on {sum(len(e.edges) for e in examples):,} set-aside edges")
    ranks.exchange(None)
    if run:
        shutil.rmtree(checkpoints.folds, ignore_errors=True)
