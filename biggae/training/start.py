"""The weights that training starts from."""

from dataclasses import replace

import torch
from torch import Tensor

from biggae.console import progress, say, warn
from biggae.errors import Interrupted
from biggae.nn.autoencoder import AutoEncoder
from biggae.ops.propagation import WholeGraph
from biggae.ops.smoothing import smooth
from biggae.recipes.presets import build_model
from biggae.runs.checkpoints import START, Checkpoints, Damaged, set_aside
from biggae.training.stopping import CheckpointClock, stop_signals
from biggae.training.trainer import Trainer

CHECKED_ROUNDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
WORTHWHILE_GAIN = 0.002


def initialise(trainer: Trainer, checkpoints: Checkpoints | None = None) -> None:
    model, features = trainer.model, trainer.source.features
    model.decoder.fit(trainer.graph.adjacency("train").degrees)
    if features:
        model.encoder.fit(features)
    if trainer.table is not None:
        table = trainer.table.cpu()
        trainer.recipe.fill_table(table, torch.Generator().manual_seed(trainer.plan.seed + 1))
        trainer.table.copy_(_smoothed(trainer, table, checkpoints))


def _table_alone(trainer: Trainer) -> AutoEncoder:
    """The preset's model with nothing but the table, to judge its start by itself."""
    plan = trainer.plan
    alone = replace(
        plan,
        model="gae",
        encoder=None,
        feature_width=0,
        dim=plan.table_width + plan.popularity,
        fanouts=plan.fanouts[: 1 if plan.feature_width or plan.encoder else None],
    )
    model = build_model(alone, trainer.graph).to(trainer.ranks.device)
    model.decoder.fit(trainer.graph.adjacency("train").degrees)
    return model


def _smoothed(trainer: Trainer, table: Tensor, checkpoints: Checkpoints | None) -> Tensor:
    """Propagate for as long as validation gains, or, with no validation, more at low degrees."""
    graph, most = trainer.graph, trainer.plan.smoothing
    if not most:
        return table
    assert trainer.table is not None
    if trainer.validator is None:
        degree = 2 * graph.summary["train_edges"] / graph.num_nodes
        most = min(most, max(3, round(250 / degree**1.5)))
    model, (rounds, qualities) = _table_alone(trainer), _restore(table, checkpoints)
    tables, clock = (
        smooth(table, WholeGraph(graph.adjacency("train")), graph.bipartite),
        CheckpointClock(),
    )
    with stop_signals() as signals, progress("smooth", most, "rounds", rounds) as bar:
        while rounds < most and not _has_levelled(qualities):
            table, rounds = next(tables), rounds + 1
            bar.update()
            if trainer.validator and rounds in CHECKED_ROUNDS:
                at_home = table if table.device == trainer.home else trainer.table.copy_(table)
                qualities.append(trainer.validator(model, at_home).quality)
            if checkpoints and (signals or clock.overdue):
                with clock.saving():
                    checkpoints.write(
                        START, {"table": table}, {"rounds": rounds, "qualities": qualities}
                    )
            if signals:
                raise Interrupted(
                    "stopped while computing the table's start, after a checkpoint; run the same "
                    "command to go on",
                    signals[0],
                )
    say(f"the table starts from noise propagated {rounds} times")
    return table


def _has_levelled(qualities: list[float]) -> bool:
    return len(qualities) > 2 and qualities[-1] < qualities[-3] + WORTHWHILE_GAIN


def _restore(table: Tensor, checkpoints: Checkpoints | None) -> tuple[int, list[float]]:
    """The rounds and validations of a start that was stopped, whose table is read into `table`."""
    if not (checkpoints and checkpoints.has(START)):
        return 0, []
    try:
        stored, facts = checkpoints.read(START)
    except Damaged as damaged:
        warn(f"{damaged.path} is damaged; setting it aside")
        set_aside(damaged.path)
        return 0, []
    table.copy_(stored["table"])
    say(f"resuming the table's start from round {facts['rounds']}")
    return facts["rounds"], facts["qualities"]
