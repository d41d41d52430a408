"""The default preset for a graph with node types."""

from dataclasses import dataclass, replace
from typing import Self

from biggae.config import TrainSettings
from biggae.graph import Graph, Schema
from biggae.kernels import AHat
from biggae.models.decoders.by_etype import EtypeDecoder
from biggae.models.decoders.softmax import Softmax
from biggae.models.presets.base import Shape, between, fanouts_of
from biggae.models.presets.default import SMALL_EDGES, Default
from biggae.models.presets.relational import Relational
from biggae.sampling import NegativeSampler

# There the start is often the best, and a node's few edges of one type say less than all do.
LARGE_GRAPHS_SLOPES = 0.5, 1.0, 0.0, 0.5


@dataclass(frozen=True, kw_only=True)
class Typed(Relational):
    operators: bool = True

    @classmethod
    def resolve(cls, settings: TrainSettings, shape: Shape) -> Self:
        preset = super().resolve(settings, shape)
        if preset.operators:
            return replace(preset, hub_negatives=2 * preset.negatives, etype_negatives=0)
        least = 3 if shape.edges <= SMALL_EDGES else 2
        patience = between(least, 60 // preset.validate_every, 6)  # with no operator to wait for
        return replace(preset, relation_lr=preset.lr, patience=patience)

    @classmethod
    def _with_relations(cls, settings: TrainSettings, shape: Shape) -> Self:
        if _needs_operators(shape):
            return super()._with_relations(settings, shape)
        if small := shape.edges <= SMALL_EDGES:
            batch = settings.batch_size or between(1, shape.edges // (8 * shape.ranks), 2048)
            settings = replace(settings, dim=settings.dim or 256, batch_size=batch)
        preset = replace(super(Relational, cls).resolve(settings, shape), operators=False)
        if not small:
            loss = Default._of_the_loss(settings, shape, large_table=bool(preset.table_width))
            return replace(preset, temperature=preset.table_temperature, **loss)
        return replace(
            preset,
            hub_negatives=preset.negatives,
            fanouts=fanouts_of(settings, (40, *preset.fanouts[1:])),
            temperature=settings.temperature or 0.15,
            self_weight=0.05,
            table_lr=0.4 * preset.table_lr,
        )

    def build_decoder(self, schema: Schema) -> EtypeDecoder:
        if self.operators:
            return super().build_decoder(schema)
        softmax = Softmax(self.temperature, self.least_temperature, 1, self.degree_discount)
        slopes = LARGE_GRAPHS_SLOPES if self.near_negatives else ()
        return EtypeDecoder(schema, self.part_widths, softmax, first_slopes=slopes)

    def negative_sampler(self, graph: Graph, a_hat: AHat) -> NegativeSampler:
        return Default.negative_sampler(self, graph, a_hat)

    def continuing(self, earlier: Self, settings: TrainSettings) -> Self:
        return replace(super().continuing(earlier, settings), operators=earlier.operators)


def _needs_operators(shape: Shape) -> bool:
    """Whether a target has a direction, or the same ends as an edge type that is not its mirror."""
    edges = shape.schema.edge_types
    copies = {(place, shape.schema.edge_type(etype)) for place, etype in shape.mirrors}
    ends = [{edge.src, edge.dst} for edge in edges]
    return any(
        edges[target].directed
        or any(
            other != target
            and own == ends[target]
            and not {(target, other), (other, target)} <= copies
            for other, own in enumerate(ends)
        )
        for target in shape.schema.targets
    )
