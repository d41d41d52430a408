"""Normalised linear propagation of features and of a table, and a term for the degree."""

import math

from torch import Tensor

from biggae.config import TrainSettings
from biggae.errors import UserError
from biggae.graph.folder import Graph
from biggae.nn.decoders.base import Decoder
from biggae.nn.decoders.cosine import CosineDecoder
from biggae.nn.encoders.linear import FeatureMap, LinearEncoder
from biggae.nn.optimisers import RowAdagrad
from biggae.recipes.base import Recipe, as_asked, between, fanouts_of
from biggae.recipes.plan import Plan, Shape

SMALL_EDGES = 250_000
USUAL_EDGES = 2000 * 4096  # trained on by all ranks together, unless a table needs more


class DefaultRecipe(Recipe):
    def check(self, settings: TrainSettings) -> None:
        if settings.hidden and not (settings.init_from or settings.encoder):
            raise UserError(
                "the default encoder has no hidden layer; drop --hidden, or give --preset paper"
            )

    def plan(self, settings: TrainSettings, shape: Shape) -> Plan:
        featured, dim = shape.feature_width > 0, settings.dim or _width(shape)
        popularity = dim >= 4
        free = dim - popularity
        fits = shape.nodes * (free // 2) * (2 if settings.half_table else 4) <= shape.room
        table = not featured or (not settings.no_table and fits and free >= 2)
        large_table = table and shape.edges >= 50_000
        most = 8192 if table and shape.edges >= 500_000 else 4096
        batch_size = settings.batch_size or between(1, shape.edges // (4 * shape.ranks), most)
        epoch = math.ceil(shape.edges / (batch_size * shape.ranks))
        usual = max(200, USUAL_EDGES // (max(batch_size, 4096) * shape.ranks))
        lr = 0.01 if settings.lr is None else settings.lr
        return Plan(
            **as_asked(settings, shape),
            dim=dim,
            hidden=0,
            table_width=0 if not table else free // 2 if featured else free,
            fanouts=fanouts_of(settings, _fanouts(shape, table)),
            batch_size=batch_size,
            negatives=256,
            lr=lr,
            table_lr=(70 if large_table else 40) * lr,
            step_budget=max(200, min(10 * epoch, max(usual, 2 * epoch)))
            if table
            else between(200, epoch, usual),
            validate_every=between(4, epoch if table else epoch // 4, 500),
            patience=between(2, 30 // epoch + 2, 6),
            hide_targets=True,
            popularity=popularity,
            temperature=0.1,
            smoothing=128 if table else 0,
            table_temperature=_table_temperature(shape),
            own_weight=0.2,
            hub_negatives=256 if large_table else 0,
        )

    def encoder(self, plan: Plan, graph: Graph) -> LinearEncoder:
        sizes = plan.table_width, len(plan.fanouts)
        return LinearEncoder(feature_map(plan), *sizes, plan.variational, plan.own_weight)

    def decoder(self, plan: Plan, graph: Graph) -> Decoder:
        present = plan.feature_width > 0, plan.table_width > 0, plan.popularity
        return CosineDecoder(
            list(map(len, graph.sides)),
            *present,
            plan.temperature,
            plan.table_temperature or plan.temperature,
        )

    def table_optimiser(self, plan: Plan, table: Tensor) -> RowAdagrad:
        return RowAdagrad(table, plan.table_lr, plan.batch_size)

    def table_bound(self, nodes: int, width: int) -> float:
        return math.sqrt(3 / width)  # rows of about unit length


def feature_map(plan: Plan) -> FeatureMap | None:
    width = plan.dim - plan.popularity - plan.table_width
    return (
        FeatureMap(plan.feature_width, plan.sparse_features, width) if plan.feature_width else None
    )


def _is_rich(shape: Shape) -> bool:
    """Whether many nodes have enough edges each to place them finely, in a table that is cheap."""
    return shape.mean_degree >= 16 and 20_000 <= shape.nodes <= 200_000


def _width(shape: Shape) -> int:
    if _is_rich(shape) or (shape.feature_width and shape.edges <= SMALL_EDGES):
        return 256
    return 128 if shape.nodes <= 500_000 else 64


def _fanouts(shape: Shape, table: bool) -> tuple[int, ...]:
    if not shape.feature_width:
        return (20,) if shape.edges >= 50_000 and shape.nodes <= 500_000 else (10,)
    return (20, 10) if shape.edges <= SMALL_EDGES else (10,) if table else (10, 5)


def _table_temperature(shape: Shape) -> float:
    """With few edges, a sharp softmax memorises them and spoils the smoothed start."""
    if _is_rich(shape):
        return 0.085
    return round(min(0.2, max(0.1, 0.2 * math.sqrt(20_000 / shape.edges))), 2)
