"""The weights that training starts from."""

import time
from dataclasses import asdict, dataclass, field, replace

import torch

from biggae.console import log, progress
from biggae.errors import Interrupted
from biggae.kernels import CPU, in_tiles, kernel_threads, spare_like
from biggae.kernels.draws import noise_of
from biggae.models.gae import GAE
from biggae.runs.checkpoints import START, Damaged, Tensors, load_into, set_aside
from biggae.training.deadline import Deadline
from biggae.training.ranks import Ranks
from biggae.training.saving import JointCheckpoints
from biggae.training.smoothing import Smoother, mix, whitening
from biggae.training.stopping import CheckpointClock, stop_signals
from biggae.training.table import Table
from biggae.training.trainer import Trainer

WORTHWHILE_GAIN = 0.001  # in quality, from twice the rounds
NEWEST_SHARE = 1 / 3
TIME_SHARE = 0.5  # of --time-limit, at most


@dataclass
class Start:
    """How far it has come."""

    rounds: int = 0
    qualities: list[float] = field(default_factory=list)  # after 4, 8, 16, … rounds
    seconds: float = 0.0
    cut_to: int = 0  # the rounds, if --time-limit ended it


def initialise(
    trainer: Trainer, checkpoints: JointCheckpoints | None = None, deadline: Deadline | None = None
) -> Start:
    """All ranks do this together."""
    model, features, table = trainer.model, trainer.sampler.features, trainer.table
    model.decoder.fit(trainer.graph.adjacency("train").degrees)
    if features:
        model.encoder.fit(features)
        for fitted in model.encoder.buffers():  # another processor may round them otherwise
            trainer.ranks.broadcast(fitted)
    if table:
        with kernel_threads():
            _fill_with_noise(trainer, table)
            if trainer.preset.smoothing:
                return _smooth(trainer, table, checkpoints, deadline or Deadline())
    return Start()


def _fill_with_noise(trainer: Trainer, table: Table) -> None:
    seed, bound = trainer.preset.seed, trainer.preset.table_bound(table.num_nodes)

    def fill(at: slice) -> None:
        nodes = table.shard.nodes(at).to(table.rows.device)
        table.rows[at].copy_(noise_of(nodes, table.rows.shape[1], seed, bound))

    in_tiles(fill, len(table.rows), table.rows)


def _table_alone(trainer: Trainer) -> GAE:
    """The preset's model with nothing but the table, to judge its start by itself."""
    preset = trainer.preset
    alone = replace(
        preset,
        model="gae",
        encoder=None,
        feature_width=0,
        dim=preset.roles * preset.table_width + preset.popularity,
        fanouts=preset.fanouts[: 1 if preset.feature_width or preset.encoder else None],
    )
    model = alone.build_model(trainer.graph.schema).to(trainer.ranks.device)
    model.decoder.fit(trainer.graph.adjacency("train").degrees)
    return model


def _smooth(
    trainer: Trainer, table: Table, checkpoints: JointCheckpoints | None, deadline: Deadline
) -> Start:
    """Propagate for as long as validation gains, and mix in what each doubling of the rounds gives.

    Few rounds order a node's neighbourhood, and many place the neighbourhood in the graph.
    """
    ranks, most = trainer.ranks, trainer.preset.smoothing
    scratch, on_host = checkpoints.scratch if checkpoints else None, table.rows.device == CPU
    spare = spare_like(table.rows, scratch) if on_host else torch.empty_like(table.rows)
    mixture = Table.of(spare.copy_(table.rows), table.num_nodes, ranks)
    tables = {"table": table.rows, "table.mixture": mixture.rows}
    start, clock = _restore(tables, checkpoints, ranks), CheckpointClock()
    deadline.spend(start.seconds)
    allowed = TIME_SHARE * (deadline.left() + start.seconds)
    smoother = Smoother(table, trainer.sampler.a_hat, trainer.graph.schema)
    began = time.monotonic() - start.seconds
    with stop_signals() as signals, progress("smooth", most, "rounds", start.rounds) as bar:
        while start.rounds < most and not (start.cut_to or _has_levelled(start.qualities)):
            before = time.monotonic()
            smoother.round()
            bar.update()
            start.rounds = rounds = start.rounds + 1
            is_late = time.monotonic() - began + 2 * (time.monotonic() - before) > allowed
            report = [max(signals, default=0), clock.overdue, is_late]
            stop, overdue, is_late = map(max, zip(*ranks.exchange(report), strict=True))
            start.cut_to = rounds * is_late
            is_last = is_late or rounds == most
            if not trainer.preset.for_links:
                if is_last:
                    mix(mixture.rows, table.rows, 1, whitening(table))
            elif is_last or (rounds > 1 and rounds.bit_count() == 1):
                # Whitened rows are sharper, but mostly noise where a graph has few communities.
                matrix = whitening(table) if trainer.validates else None
                mix(mixture.rows, table.rows, NEWEST_SHARE if rounds > 2 else 1, matrix)
                if trainer.validates and (is_last or rounds > 2):
                    start.qualities.append(_keep_the_better(trainer, mixture, table))
            start.seconds = time.monotonic() - began
            if checkpoints and (stop or overdue):
                with clock.saving():
                    checkpoints.write(START, tables, asdict(start))
            if stop:
                raise Interrupted(
                    "stopped while computing the table's start, after a checkpoint; run the same "
                    "command to go on",
                    stop,
                )
    table.rows.copy_(mixture.rows)
    log.info(f"the table starts from noise propagated {start.rounds} times")
    return start


def _keep_the_better(trainer: Trainer, mixture: Table, newest: Table) -> float:
    """Its quality. Until communities show above the noise, earlier rounds have nothing to add."""
    model = _table_alone(trainer)  # afresh, since validation leaves its choices there
    alone, mixed = (trainer.validate(model, table).quality for table in (newest, mixture))
    if alone > mixed:
        mixture.rows.copy_(newest.rows)
    return max(alone, mixed)


def _has_levelled(qualities: list[float]) -> bool:
    return len(qualities) > 1 and qualities[-1] < qualities[-2] + WORTHWHILE_GAIN


def _restore(tables: Tensors, checkpoints: JointCheckpoints | None, ranks: Ranks) -> Start:
    """A start that was stopped, whose rows are read into `tables`."""
    if not (checkpoints and checkpoints.has(START)):
        return Start()
    try:
        stored, facts = checkpoints.read(START)
    except Damaged as damaged:
        log.warning(f"{damaged.path} is damaged; setting it aside")
        if ranks.leads and damaged.path.exists():
            set_aside(damaged.path)
        return Start()
    if stored.keys() != tables.keys():  # before RUN 5 it was computed in another way
        return Start()
    load_into(tables, stored)
    log.info(f"resuming the table's start from round {facts['rounds']}")
    return Start(**facts)
