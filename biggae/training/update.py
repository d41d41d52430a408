"""`--init-from`: what an earlier run hands on, and how far the update moves its lists."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from biggae.config import TrainSettings
from biggae.console import log
from biggae.errors import UserError
from biggae.graph import Candidates, Graph, Lineage, Nodes, sorted_set
from biggae.graph.views import AllEdges
from biggae.metrics.heldout import sample_of
from biggae.models.presets.base import Preset
from biggae.runs.checkpoints import FOCUS, LATEST, RANKER, UNTRAINED, Damaged, Tensors
from biggae.runs.embedding import EmbeddingCache
from biggae.runs.folder import Run
from biggae.runs.transfer import earlier_nodes, transferred_weights
from biggae.training.focus import focused, places_of
from biggae.training.saving import JointCheckpoints
from biggae.training.trainer import Trainer

MOST_FRESH = 0.5  # of the training edges. With more, all are trained on alike
TOP, COMPARED_SCORES, COMPARED_LISTS = 10, 100_000_000, (200, 1000)


class Update:
    def __init__(self, earlier: Run, graph: Graph) -> None:
        self.earlier, self.graph = earlier, graph
        self._is_appended = "appended_rows" in graph.summary
        # Another split would hold out the very edges that the latest weights have learned.
        holds_out = graph.summary["val_edges"] or graph.summary["test_edges"]
        self.weights = earlier.answering("train" if holds_out and not self._is_appended else "all")

    @cached_property
    def lineage(self) -> Lineage:
        before = self.earlier.graph
        before = AllEdges(before) if self.weights == LATEST else before
        return Lineage.of(before, self.earlier.inherited, self.graph)

    def planned(self, preset: Preset, ranks: int) -> Preset:
        """If few edges are new, it trains on those."""
        fresh = int(self.lineage.fresh.sum())
        is_few = fresh <= MOST_FRESH * len(self.lineage.fresh) and (fresh or self._is_appended)
        return focused(preset, fresh, ranks) if is_few else preset

    def hand_on(self, run: Run) -> Tensors:
        """Store what the run keeps of the earlier one. Returns the weights to start from."""
        earlier, graph, checkpoints = self.earlier, self.graph, run.checkpoints
        if graph.summary["test_edges"] and (untrained := earlier.controls().get("untrained")):
            checkpoints.write(UNTRAINED, transferred_weights(earlier, graph, "train", untrained))
        if earlier.preset.decoder == "pair":
            checkpoints.write(RANKER, earlier.ranker())
        fitted = None if graph.summary["val_edges"] else EmbeddingCache(earlier).calibration()
        fitted = fitted and fitted.carried(earlier.schema.relations, graph.schema.relations)
        run.note(space=earlier.space, calibration=fitted and fitted._asdict())
        return transferred_weights(earlier, graph, "train", self.weights)

    def store_focus(self, run: Run) -> None:
        graph, fresh, start = self.graph.seen_with(run.preset.recency), self.lineage.fresh, 0
        parts = []
        for chunk in graph.edge_chunks("train"):
            own, start = fresh[start : start + len(chunk["src"])], start + len(chunk["src"])
            parts.append({name: column[own] for name, column in chunk.items()})
        edges = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        places = places_of(graph, edges, run.preset.seed)
        run.checkpoints.write(FOCUS, {"places": torch.from_numpy(places)})

    def movement(self, run: Run) -> dict[str, Any] | None:
        """Of the embeddings' best links, by the first target, for a sample of the nodes of both."""
        earlier, schema = self.earlier, run.schema
        relation = schema.edge_types[place := schema.targets[0]].relation
        if relation is not None and relation not in earlier.schema.relations:
            return None
        before, nodes = earlier_nodes(earlier, run.graph), schema.src.nodes
        nodes = nodes[before[nodes] >= 0]
        nodes = nodes[earlier.graph.adjacency("all").degrees_of(before[nodes]) > 0]
        count = np.clip(COMPARED_SCORES // len(schema.dst), *COMPARED_LISTS)
        if not len(nodes := nodes[sample_of(len(nodes), count)]):
            return None
        was = 0 if relation is None else earlier.schema.relations.index(relation)
        old, old_coverage = _lists(earlier, before[nodes], was)
        new, coverage = _lists(run, nodes, place)
        again = (old[:, :, None] == np.where(new < 0, -1, before[new])[:, None]).any(axis=2)
        kept = again[old >= 0].sum() / max(1, (old >= 0).sum())
        found = {"nodes": len(nodes), "top": TOP, "kept": float(kept)}
        return found | {"coverage_before": old_coverage, "coverage": coverage}


def updating(graph: Graph, settings: TrainSettings) -> Callable[[], Update]:
    """The earlier run is opened only if it is needed: one that resumes may have outlived it."""
    return cache(lambda: Update(Run.open(settings.init_from or "", settings.encoder), graph))


def focus(
    trainer: Trainer, run: Run | None, checkpoints: JointCheckpoints, update: Callable[[], Update]
) -> None:
    if not trainer.preset.focus:
        return
    if run:
        log.info(f"the update trains on {trainer.preset.focus:,} new edges, and as many others")
        try:
            run.checkpoints.read(FOCUS)
        except Damaged:  # or not there yet
            update().store_focus(run)
    trainer.ranks.meet()
    trainer.sampler.focus_on(checkpoints.read(FOCUS)[0]["places"].numpy())


def space_and_movement(run: Run, update: Callable[[], Update]) -> dict[str, Any]:
    if not run.manifest["asked"]["init_from"]:
        return {"space": run.space, "moved": None}
    if run.manifest.get("moved_at") != run.progress.kept_step:
        with suppress(UserError):  # the earlier run is gone
            run.note(moved=update().movement(run), moved_at=run.progress.kept_step)
    if moved := run.manifest.get("moved"):
        _say(moved)
    return {"space": run.space, "moved": moved}


def _say(moved: dict[str, Any]) -> None:
    log.info(
        f"{moved['nodes']:,} nodes' lists keep {moved['kept']:.0%} of their top {moved['top']}, "
        f"and cover {moved['coverage']:.1%} of the candidates (before: "
        f"{moved['coverage_before']:.1%})"
    )


def _lists(run: Run, nodes: Nodes, edge_type: int) -> tuple[np.ndarray, float]:
    """A row of answers or -1 for each node, and the share of the candidates that they hold."""
    scorers, etype = EmbeddingCache(run), run.schema.etype(edge_type)
    graph, known = scorers.graph, scorers.graph.not_offered("all").neighbours
    allowed = Candidates(graph.schema, np.arange(graph.num_nodes), graph.groups)
    top = scorers.first_stage("all").top_among(nodes, allowed, known, TOP, etype)
    answers = np.where(top.scores > -np.inf, top.nodes, -1)
    return answers, len(sorted_set(answers[answers >= 0])) / len(run.schema.ends(etype)[1])
