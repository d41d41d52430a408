"""The weights that training starts from."""

from dataclasses import replace

import numpy as np
import torch

from biggae.console import log, progress
from biggae.errors import Interrupted
from biggae.kernels import WholeGraph, in_threads, kernel_threads
from biggae.models.gae import GAE
from biggae.runs.checkpoints import START, Damaged, set_aside
from biggae.training.saving import JointCheckpoints
from biggae.training.smoothing import smooth
from biggae.training.stopping import CheckpointClock, stop_signals
from biggae.training.table import Table
from biggae.training.trainer import Trainer

CHECKED_ROUNDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
WORTHWHILE_GAIN = 0.002
NOISE_ROWS = 1 << 14


def initialise(trainer: Trainer, checkpoints: JointCheckpoints | None = None) -> None:
    """All ranks do this together."""
    model, features, table = trainer.model, trainer.sampler.features, trainer.table
    model.decoder.fit(trainer.graph.adjacency("train").degrees)
    if features:
        model.encoder.fit(features)
    if table:
        with kernel_threads():
            _fill_with_noise(trainer, table)
            if trainer.preset.smoothing:
                table.rows.copy_(_smoothed(trainer, table, checkpoints).rows)


def _fill_with_noise(trainer: Trainer, table: Table) -> None:
    """Each chunk has its own seed, so that the ranks' shares make no difference."""
    shard, width = table.shard, table.rows.shape[1]
    bound, skipped = trainer.preset.table_bound(table.num_nodes), shard.start % NOISE_ROWS

    def fill(at: slice) -> None:
        number = (shard.start + at.start) // NOISE_ROWS
        rng = np.random.default_rng([trainer.preset.seed, number, 0, 1])
        noise = torch.from_numpy(rng.random((at.stop - at.start, width), np.float32))
        first = at.start - skipped
        table.rows[max(0, first) : at.stop - skipped].copy_(
            noise[max(0, -first) :].mul_(2 * bound).sub_(bound)
        )

    in_threads(fill, len(table.rows) + skipped, NOISE_ROWS)


def _table_alone(trainer: Trainer) -> GAE:
    """The preset's model with nothing but the table, to judge its start by itself."""
    preset = trainer.preset
    alone = replace(
        preset,
        model="gae",
        encoder=None,
        feature_width=0,
        dim=preset.table_width + preset.popularity,
        fanouts=preset.fanouts[: 1 if preset.feature_width or preset.encoder else None],
    )
    model = alone.build_model(trainer.graph.schema).to(trainer.ranks.device)
    model.decoder.fit(trainer.graph.adjacency("train").degrees)
    return model


def _smoothed(trainer: Trainer, table: Table, checkpoints: JointCheckpoints | None) -> Table:
    """Propagate for as long as validation gains, or, with no validation, more at low degrees."""
    graph, most, ranks = trainer.graph, trainer.preset.smoothing, trainer.ranks
    if not trainer.validates:
        degree = 2 * graph.summary["train_edges"] / graph.num_nodes
        most = min(most, max(3, round(250 / degree**1.5)))
    model, (rounds, qualities) = _table_alone(trainer), _restore(table, checkpoints)
    whole = WholeGraph(trainer.sampler.a_hat, checkpoints.scratch if checkpoints else None)
    tables, clock = smooth(table, whole, graph.schema.bipartite), CheckpointClock()
    with stop_signals() as signals, progress("smooth", most, "rounds", rounds) as bar:
        while rounds < most and not _has_levelled(qualities):
            table, rounds = next(tables), rounds + 1
            bar.update()
            if trainer.validates and rounds in CHECKED_ROUNDS:
                qualities.append(trainer.validate(model, table).quality)
            stop, overdue = map(
                max, zip(*ranks.exchange([max(signals, default=0), clock.overdue]), strict=True)
            )
            if checkpoints and (stop or overdue):
                with clock.saving():
                    facts = {"rounds": rounds, "qualities": qualities}
                    checkpoints.write(START, {"table": table.rows}, facts)
            if stop:
                raise Interrupted(
                    "stopped while computing the table's start, after a checkpoint; run the same "
                    "command to go on",
                    stop,
                )
    log.info(f"the table starts from noise propagated {rounds} times")
    return table


def _has_levelled(qualities: list[float]) -> bool:
    return len(qualities) > 2 and qualities[-1] < qualities[-3] + WORTHWHILE_GAIN


def _restore(table: Table, checkpoints: JointCheckpoints | None) -> tuple[int, list[float]]:
    """The rounds and validations of a start that was stopped, whose rows are read into `table`."""
    if not (checkpoints and checkpoints.has(START)):
        return 0, []
    try:
        stored, facts = checkpoints.read(START)
    except Damaged as damaged:
        log.warning(f"{damaged.path} is damaged; setting it aside")
        if table.ranks.leads and damaged.path.exists():
            set_aside(damaged.path)
        return 0, []
    table.rows.copy_(stored["table"])
    log.info(f"resuming the table's start from round {facts['rounds']}")
    return facts["rounds"], facts["qualities"]
