"""Kipf and Welling's model and settings. Their 200 epochs are 200 updates."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from biggae.config import TrainSettings
from biggae.errors import UserError
from biggae.graph import Graph, Schema
from biggae.kernels import AHat
from biggae.models.decoders.inner_product import InnerProduct
from biggae.models.encoders.gcn import GCN
from biggae.models.optimisers import LazyAdam
from biggae.models.presets.base import Preset, Shape, as_asked, between, fanouts_of
from biggae.sampling import Sampling, UniformNegatives


@dataclass(frozen=True, kw_only=True)
class Paper(Preset):
    name = "paper"
    table_copies = 3

    run_length: int = 1  # consecutive edges drawn together, whose shared end is encoded once
    precompute: bool = False

    @classmethod
    def check(cls, settings: TrainSettings) -> None:
        if settings.temperature is not None:
            raise UserError("the paper's loss has no temperature; drop --temperature")

    @classmethod
    def resolve(cls, settings: TrainSettings, shape: Shape) -> Self:
        if shape.schema.has_etypes:
            raise UserError(
                f"--preset {cls.name} knows no --directed, --relation or node types; drop it"
            )
        hidden, lr = settings.hidden or 32, 0.01 if settings.lr is None else settings.lr
        return cls(
            **as_asked(settings, shape),
            dim=settings.dim or 16,
            hidden=hidden,
            table_width=0 if shape.feature_width else hidden,
            fanouts=fanouts_of(settings, (10, 10)),
            batch_size=settings.batch_size or between(1, shape.edges // 4, 16_384),
            negatives=settings.negatives or 512,
            hide_targets=False,
            lr=lr,
            table_lr=lr,
            step_budget=200,
            validate_every=between(20, shape.edges // 20_000, 1000),
            patience=0,
            run_length=4 if shape.mean_degree >= 8 and shape.edges >= 100_000 else 1,
            precompute=0 < shape.feature_width <= 256 and not shape.sparse_features,
        )

    def build_encoder(self, schema: Schema) -> GCN:
        widths, hops = (self.feature_width, self.hidden, self.dim), len(self.fanouts)
        variational, precomputed = self.variational, self.precompute
        return GCN(*widths, num_layers=hops, variational=variational, precomputed=precomputed)

    def build_decoder(self, schema: Schema) -> InnerProduct:
        return InnerProduct(schema.bipartite)

    def negative_sampler(self, graph: Graph, a_hat: AHat) -> UniformNegatives:
        return UniformNegatives(a_hat, graph.schema.ends(0), self.negatives)

    def table_optimiser(self, table: Tensor) -> LazyAdam:
        return LazyAdam(table, self.table_lr)

    def table_bound(self, nodes: int) -> float:
        return (6 / (nodes + self.table_width)) ** 0.5  # Glorot's

    def sampling(self) -> Sampling:
        return replace(super().sampling(), run_length=self.run_length)

    def for_custom_encoder(self) -> Self:
        return replace(self, precompute=False)
