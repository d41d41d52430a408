"""What a preset is: settings and a graph's shape in; modules, optimiser and schedule out."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from biggae.config import TrainSettings
from biggae.graph.folder import Graph
from biggae.nn.decoders.base import Decoder
from biggae.nn.encoders.base import Encoder
from biggae.nn.optimisers import TableOptimiser
from biggae.recipes.plan import Plan, Shape
from biggae.sampling.batches import Sampling


class Recipe(ABC):
    table_copies = 1  # the table and its optimiser's state, in tables

    def check(self, settings: TrainSettings) -> None:  # noqa: B027
        """Refuse flags that make no sense for it, before any graph is read."""

    @abstractmethod
    def plan(self, settings: TrainSettings, shape: Shape) -> Plan: ...

    @abstractmethod
    def encoder(self, plan: Plan, graph: Graph) -> Encoder:
        """Its weights come from torch's global generator, which is seeded."""

    @abstractmethod
    def decoder(self, plan: Plan, graph: Graph) -> Decoder: ...

    @abstractmethod
    def table_optimiser(self, plan: Plan, table: Tensor) -> TableOptimiser: ...

    @abstractmethod
    def table_bound(self, nodes: int, width: int) -> float:
        """The table starts as uniform noise within ± this."""

    def sampling(self, plan: Plan) -> Sampling:
        return Sampling(
            seed=plan.seed,
            batch_size=plan.batch_size,
            fanouts=plan.sampled_fanouts,
            negatives=plan.negatives,
            hub_negatives=plan.hub_negatives,
            role_negatives=plan.role_negatives,
            run_length=plan.run_length,
            hide_targets=plan.hide_targets,
            input_degrees=plan.encoder is not None,
        )


def as_asked(settings: TrainSettings, shape: Shape) -> dict[str, Any]:
    """The fields of a plan that no recipe has a say in."""
    asked = {
        name: getattr(settings, name)
        for name in ("preset", "model", "decoder", "seed", "bf16", "half_table")
    }
    return asked | {"feature_width": shape.feature_width, "sparse_features": shape.sparse_features}


def fanouts_of(settings: TrainSettings, usual: tuple[int, ...]) -> tuple[int, ...]:
    if settings.fanout is None:
        return usual
    given = tuple(map(int, settings.fanout.split(",")))
    return given * len(usual) if len(given) == 1 else given


def between(low: int, value: int, high: int) -> int:
    return max(low, min(value, high))
