"""The weights that training starts from."""

import math

import torch
from torch import Tensor

from biggae.console import progress, say, warn
from biggae.errors import Interrupted
from biggae.nn.linear import LinearAutoEncoder
from biggae.ops.propagation import WholeGraph
from biggae.ops.smoothing import smooth
from biggae.runs.checkpoints import START, Checkpoints, Damaged, set_aside
from biggae.training.stopping import CheckpointClock, stop_signals
from biggae.training.trainer import Trainer

CHECKED_ROUNDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
WORTHWHILE_GAIN = 0.002


def initialise(trainer: Trainer, checkpoints: Checkpoints | None = None) -> None:
    model, graph, plan = trainer.model, trainer.graph, trainer.plan
    generator = torch.Generator().manual_seed(plan.seed + 1)
    table = None if trainer.table is None else trainer.table.cpu()
    if isinstance(model, LinearAutoEncoder):
        if model.popularity:
            model.popularity.fit(graph.adjacency("train").degrees)
        if model.features and trainer.source.features:
            model.features.fit(trainer.source.features)
        if table is not None:
            bound = math.sqrt(3 / plan.table_width)  # rows of about unit length
            table.uniform_(-bound, bound, generator=generator)
            table = _smoothed(trainer, model.table_only(), table, checkpoints)
    elif table is not None:
        torch.nn.init.xavier_uniform_(table, generator=generator)
    if trainer.table is not None and table is not None:
        trainer.table.copy_(table)


def _smoothed(
    trainer: Trainer, model: LinearAutoEncoder, table: Tensor, checkpoints: Checkpoints | None
) -> Tensor:
    """Propagate for as long as validation gains, or, with no validation, more at low degrees."""
    graph, most = trainer.graph, trainer.plan.smoothing
    if not most:
        return table
    assert trainer.table is not None
    if trainer.validator is None:
        degree = 2 * graph.summary["train_edges"] / graph.num_nodes
        most = min(most, max(3, round(250 / degree**1.5)))
    rounds, qualities = _restore(table, checkpoints)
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
