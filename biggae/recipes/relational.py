"""The default preset for a graph with direction or relations."""

import math
from dataclasses import replace

from biggae.config import TrainSettings
from biggae.errors import UserError
from biggae.graph.folder import Graph
from biggae.nn.decoders.relational import RelationalDecoder
from biggae.nn.encoders.relational import RelationalEncoder
from biggae.recipes.base import between, fanouts_of
from biggae.recipes.default import DefaultRecipe, feature_map
from biggae.recipes.plan import Plan, Shape

TURNING_STEPS = 150  # which an operator may need before it leads away from a node's own likes


class RelationalRecipe(DefaultRecipe):
    def plan(self, settings: TrainSettings, shape: Shape) -> Plan:
        if settings.decoder == "pair":
            raise UserError("--decoder pair counts paths without --directed or --relation; drop it")
        if settings.dim and settings.dim < 4:
            raise UserError("with --directed or --relation, --dim must be at least 4")
        plan = (
            self._with_relations(settings, shape)
            if shape.types.relations
            else super().plan(settings, shape)
        )
        return replace(
            plan,
            typed=True,
            temperature=0.1 if shape.types.relations else plan.table_temperature,
            relation_lr=4 * plan.lr,
            validate_every=(every := max(10, plan.validate_every)),
            patience=max(plan.patience, TURNING_STEPS // every),
        )

    def _with_relations(self, settings: TrainSettings, shape: Shape) -> Plan:
        dim = settings.dim or (256 if shape.nodes <= 200_000 else 128)
        batch_size = settings.batch_size or between(1, shape.edges // (8 * shape.ranks), 2048)
        plan = super().plan(replace(settings, dim=dim, batch_size=batch_size), shape)
        epoch = math.ceil(shape.edges / (batch_size * shape.ranks))
        return replace(
            plan,
            fanouts=fanouts_of(settings, (10,) * len(plan.fanouts)),
            hub_negatives=256,
            role_negatives=512,
            own_weight=0.3,
            trained_own_weight=0.3,  # so that a neighbour can be matched with the node itself
            step_budget=max(plan.step_budget, between(600, 30 * epoch, 6000 // shape.ranks)),
            patience=plan.patience + 1,
            smoothing=min(plan.smoothing, 16),
        )

    def encoder(self, plan: Plan, graph: Graph) -> RelationalEncoder:
        sizes, own = (
            (plan.table_width, len(plan.fanouts)),
            (plan.own_weight, plan.trained_own_weight),
        )
        return RelationalEncoder(feature_map(plan), *sizes, plan.variational, own, graph.types)

    def decoder(self, plan: Plan, graph: Graph) -> RelationalDecoder:
        table = 0 if plan.encoder else plan.table_width
        widths, sizes = (
            list(filter(None, [plan.dim - 1 - table, table])),
            list(map(len, graph.sides)),
        )
        return RelationalDecoder(graph.types, sizes, widths, plan.temperature)
