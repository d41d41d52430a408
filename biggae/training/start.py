"""The weights that training starts from."""

import math

import torch
from torch import Tensor

from biggae.console import progress, say
from biggae.nn.linear import LinearAutoEncoder
from biggae.ops.propagation import WholeGraph
from biggae.ops.smoothing import smooth
from biggae.training.trainer import Trainer

CHECKED_ROUNDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
WORTHWHILE_GAIN = 0.002


def initialise(trainer: Trainer) -> None:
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
            table = _smoothed(trainer, model.table_only(), table)
    elif table is not None:
        torch.nn.init.xavier_uniform_(table, generator=generator)
    if trainer.table is not None and table is not None:
        trainer.table.copy_(table)


def _smoothed(trainer: Trainer, model: LinearAutoEncoder, table: Tensor) -> Tensor:
    """Propagate for as long as validation gains, or, with no validation, more at low degrees."""
    graph, most = trainer.graph, trainer.plan.smoothing
    if not most:
        return table
    if trainer.validator is None:
        degree = 2 * graph.summary["train_edges"] / graph.num_nodes
        most = min(most, max(3, round(250 / degree**1.5)))
    tables = smooth(table, WholeGraph(graph.adjacency("train")), lazy=graph.bipartite)
    qualities: list[float] = []
    with progress("smooth", most, "rounds") as bar:
        for rounds in range(1, most + 1):
            table = next(tables)
            bar.update()
            if trainer.validator and rounds in CHECKED_ROUNDS:
                on_home = table.to(trainer.home)
                qualities.append(trainer.validator(model, on_home).quality)
                if len(qualities) > 2 and qualities[-1] < qualities[-3] + WORTHWHILE_GAIN:
                    break
    say(f"the table starts from noise propagated {rounds} times")
    return table
