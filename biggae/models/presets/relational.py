"""The default preset for a graph with direction or relations."""

import math
from dataclasses import dataclass, replace
from typing import Self

from biggae.config import TrainSettings
from biggae.errors import UserError
from biggae.graph import Graph, Schema
from biggae.kernels import AHat
from biggae.models.decoders.by_etype import EtypeDecoder
from biggae.models.decoders.relational import RelationalDecoder
from biggae.models.encoders.linear import LinearEncoder
from biggae.models.encoders.roles import TwoRoleEncoder
from biggae.models.presets.base import Shape, between, fanouts_of
from biggae.models.presets.default import Default
from biggae.sampling import EtypeNegatives, NegativeSampler

TURNING_STEPS = 150  # which an operator may need before it leads away from a node's own likes


@dataclass(frozen=True, kw_only=True)
class Relational(Default):
    etype_negatives: int = 0  # further nodes per pool, that some relation can take
    relation_lr: float = 0.0
    roles: int = 1
    operators = True

    @classmethod
    def resolve(cls, settings: TrainSettings, shape: Shape) -> Self:
        if settings.dim and settings.dim < 4:
            raise UserError("with --directed, --relation or node types, --dim must be at least 4")
        if shape.schema.relations:
            preset = cls._with_relations(settings, shape)
        else:
            preset = super().resolve(settings, shape)
            preset = replace(preset, temperature=preset.table_temperature)
        every = max(10, preset.validate_every)
        patience = max(preset.patience, TURNING_STEPS // every)
        return replace(preset, relation_lr=4 * preset.lr, validate_every=every, patience=patience)

    @classmethod
    def _with_relations(cls, settings: TrainSettings, shape: Shape) -> Self:
        dim = settings.dim or (256 if shape.nodes <= 200_000 else 128)
        batch_size = settings.batch_size or between(1, shape.edges // (8 * shape.ranks), 2048)
        preset = super().resolve(replace(settings, dim=dim, batch_size=batch_size), shape)
        epoch = math.ceil(shape.edges / (batch_size * shape.ranks))
        return replace(
            preset,
            fanouts=fanouts_of(settings, (10,) * len(preset.fanouts)),
            hub_negatives=preset.negatives,
            etype_negatives=2 * preset.negatives,
            self_weight=0.3,
            trained_self_weight=0.3,  # so that a neighbour can be matched with the node itself
            step_budget=max(preset.step_budget, between(600, 30 * epoch, 6000 // shape.ranks)),
            patience=preset.patience + 1,
            smoothing=min(preset.smoothing, 16 if shape.validated else 8),
        )

    @classmethod
    def _of_the_loss(cls, settings: TrainSettings, shape: Shape, large_table: bool) -> dict:
        return {}  # its decoder has its own

    def in_time(self, settings: TrainSettings, shape: Shape) -> Self:
        preset = super().in_time(settings, shape)
        if not (preset.gains and self.operators and self.dim >= 8) or shape.schema.symmetric:
            return preset
        asking, _, answering = preset.gains
        gains = asking, asking, answering  # since a node answers in its other role
        preset = replace(preset, step_budget=self.step_budget)  # which its operators need
        return replace(preset, roles=2, table_width=self.table_width // 2, gains=gains)

    def build_encoder(self, schema: Schema) -> LinearEncoder:
        if self.roles == 1:
            return super().build_encoder(schema)
        return TwoRoleEncoder(*self._encoder_arguments(schema), part_widths=self.part_widths)

    def build_decoder(self, schema: Schema) -> EtypeDecoder:
        return RelationalDecoder(schema, self.part_widths, self.temperature, self.roles)

    @property
    def part_widths(self) -> list[int]:
        table = self.roles * self.table_width if self.feature_width and not self.encoder else 0
        return list(filter(None, [self.dim - 1 - table, table]))

    def negative_sampler(self, graph: Graph, a_hat: AHat) -> NegativeSampler:
        amounts = self.negatives, self.hub_negatives, self.etype_negatives
        return EtypeNegatives(a_hat, graph.etype_degrees("train"), *amounts)

    def lr_of(self, parameter: str) -> float:
        return self.relation_lr if parameter.startswith("relation_") else self.lr

    def continuing(self, earlier: Self, settings: TrainSettings) -> Self:
        return replace(super().continuing(earlier, settings), roles=earlier.roles)

    def slowed(self, rate: float) -> Self:
        return replace(super().slowed(rate), relation_lr=rate * self.relation_lr)

    @property
    def pool_size(self) -> int:
        return super().pool_size + self.etype_negatives
