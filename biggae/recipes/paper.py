"""Kipf and Welling's model and settings. Their 200 epochs are 200 updates."""

from dataclasses import replace

from torch import Tensor

from biggae.config import TrainSettings
from biggae.graph.folder import Graph
from biggae.nn.decoders.bernoulli import BernoulliDecoder
from biggae.nn.encoders.gcn import GcnEncoder
from biggae.nn.optimisers import LazyAdam
from biggae.recipes.base import Recipe, as_asked, between, fanouts_of
from biggae.recipes.plan import Plan, Shape
from biggae.sampling.batches import Sampling


class PaperRecipe(Recipe):
    table_copies = 3

    def plan(self, settings: TrainSettings, shape: Shape) -> Plan:
        hidden, fanouts = settings.hidden or 32, fanouts_of(settings, (10, 10))
        lr = 0.01 if settings.lr is None else settings.lr
        return Plan(
            **as_asked(settings, shape),
            dim=settings.dim or 16,
            hidden=hidden,
            table_width=0 if shape.feature_width else hidden,
            fanouts=fanouts,
            batch_size=settings.batch_size or between(1, shape.edges // 4, 16_384),
            negatives=512,
            lr=lr,
            table_lr=lr,
            step_budget=200,
            validate_every=between(20, shape.edges // 20_000, 1000),
            patience=0,
            run_length=4 if shape.mean_degree >= 8 and shape.edges >= 100_000 else 1,
            precompute=0 < shape.feature_width <= 256 and not shape.sparse_features,
        )

    def encoder(self, plan: Plan, graph: Graph) -> GcnEncoder:
        sizes = plan.feature_width, plan.hidden, plan.dim
        return GcnEncoder(*sizes, len(plan.fanouts), plan.variational, plan.precompute)

    def decoder(self, plan: Plan, graph: Graph) -> BernoulliDecoder:
        return BernoulliDecoder(list(map(len, graph.sides)), graph.summary["train_edges"])

    def table_optimiser(self, plan: Plan, table: Tensor) -> LazyAdam:
        return LazyAdam(table, plan.table_lr)

    def table_bound(self, nodes: int, width: int) -> float:
        return (6 / (nodes + width)) ** 0.5  # Glorot's

    def sampling(self, plan: Plan) -> Sampling:
        return replace(super().sampling(plan), two_pools=True)  # its loss multiplies them
