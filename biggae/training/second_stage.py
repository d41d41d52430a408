"""Training the pair decoder, once the encoder is trained.

A trained edge looks nothing like a new one, so the ranker learns to find edges that the encoder has
not seen. A large graph has enough of them among its validation edges. Otherwise each fold trains
the same encoder again without some training edges. A fold is a RUN, and resumes like one.
"""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from biggae.console import log, quietly
from biggae.graph import Graph
from biggae.metrics.heldout import sample_of
from biggae.metrics.next_events import FIRST_FEW, first_events
from biggae.models.presets.base import Preset
from biggae.models.seeding import seeded
from biggae.rerank.fitting import Examples, collect, fit
from biggae.rerank.folds import MOST_EDGES, EarlierFold, Fold, count_folds
from biggae.rerank.network import Ranker
from biggae.runs.checkpoints import RANKER, Checkpoints
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.training.ranks import Ranks

RANKER_SHARE = 0.25

TrainFold = Callable[[Graph, Path, dict[str, Any]], object]  # takes changes to the preset


def encoder_share(graph: Graph) -> float:
    """Of the time that training takes with the pair decoder."""
    return (1 - RANKER_SHARE) / (1 + count_folds(graph))


def train_pair_decoder(
    graph: Graph, preset: Preset, output: Path, ranks: Ranks, encoder: Any, train_fold: TrainFold
) -> None:
    """All ranks train the folds' encoders, and rank 0 does the rest."""
    graph = graph.seen_with(preset.recency)
    run = Run.open(output, encoder) if ranks.leads else None
    step, done = ranks.exchange(run and [run.progress.kept_step, run.has_ranker()])[0]
    if done:
        return
    checkpoints, count = Checkpoints(output / "checkpoints"), count_folds(graph)
    examples: list[Examples] = []

    def learn_from(trained: Run, edges: np.ndarray) -> Ranker:
        scorer = EmbeddingCache(trained).pair_scorer("train", None)
        seed = [preset.seed, len(examples)]
        examples.append(collect(trained.graph, edges, scorer, graph.adjacency("train"), seed))
        return scorer.ranker

    source = f"{count} fold(s) of {step:,} steps each" if count else "the validation edges"
    log.info(f"the pair decoder learns from {source}")
    fixed = {"decoder": "dot", "step_budget": step, "patience": 0, "validate_every": 8 * step + 8}
    with seeded(preset.seed):
        for number in range(count):
            folder = checkpoints.folds / f"{step}-{number}"
            folder.mkdir(parents=True, exist_ok=True)
            fold = (EarlierFold if preset.recency.gains else Fold)(
                graph, number, preset.seed, folder
            )
            with quietly():
                train_fold(fold, folder / "run", asdict(preset) | fixed)
            if run:
                trained = Run.open(folder / "run", encoder)
                trained.graph = fold
                ranker = learn_from(trained, fold.set_aside)
        if run and not count:
            edges = graph.edges("val")
            if preset.recency.gains:
                edges = first_events(graph.schema, edges, graph.times("val"), FIRST_FEW)
            ranker = learn_from(run, edges[:, sample_of(edges.shape[1], MOST_EDGES)])
        if run:
            fit(ranker, examples, 2 * graph.summary["train_edges"] / graph.num_nodes)
            checkpoints.write(RANKER, ranker.state_dict(), {"step": step})
            log.info(f"it was fitted on {sum(len(e.edges) for e in examples):,} unseen edges")
    ranks.meet()
    if run:
        shutil.rmtree(checkpoints.folds, ignore_errors=True)
