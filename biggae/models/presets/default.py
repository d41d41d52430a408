"""Normalised linear propagation of features and of a table, and a term for the degree."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Self

from torch import Tensor

from biggae.config import TrainSettings
from biggae.console import log
from biggae.errors import UserError
from biggae.graph import Graph, Recency, Schema
from biggae.kernels import AHat
from biggae.models.decoders.base import Decoder
from biggae.models.decoders.cosine import CosineDecoder
from biggae.models.decoders.softmax import Softmax
from biggae.models.encoders.linear import FeatureMap, LinearEncoder
from biggae.models.optimisers import RowAdagrad
from biggae.models.presets.base import Preset, Shape, as_asked, between, fanouts_of
from biggae.models.spherical import SphericalVGAE
from biggae.sampling import NegativeSampler, TypedNegatives, UniformNegatives

# A threshold goes by the graph's shape alone, and is tuned on validation edges.
SMALL_EDGES = 250_000  # up to here a wider model and a second hop are affordable
LARGE_EDGES = 50_000  # from here a uniform pool seldom holds a hub, and a row gets few updates
HUGE_NODES = 2_000_000  # past this the table's memory and its random reads set the cost
BATCH_SIZE = 4096
USUAL_EDGES = 3000 * BATCH_SIZE  # trained on by all ranks together, unless a table needs more
LEAST_STEPS = 200  # the paper's
EPOCHS_OF_EVENTS = 4  # which show a pair several times each
FEW_CANDIDATES = 5000  # in the order of time, pools meet these often enough without near negatives
# As in `Recency`. A node that may be met again must be mostly its own row, which the past holds.
GAINS, REPEATS_GAINS = (16.0, 3.0, 5.0), (16.0, 0.4, 0.0)


@dataclass(frozen=True, kw_only=True)
class Default(Preset):
    name = "default"
    vgae = SphericalVGAE

    popularity: bool
    smoothing: int
    temperature: float  # of the softmax
    table_temperature: float = 0.0  # in the table's loss, if not `temperature`
    self_weight: float = 0.0  # outside training, the table is read by Â + self_weight·I
    trained_self_weight: float = 0.0  # and in training
    hub_negatives: int = 0  # further nodes per pool, drawn by degree
    # At 1 it is as if each row had met a few edges, so that its first step keeps most of the start.
    table_floor: float = 1e-3
    near_negatives: bool = False
    # As in `Softmax`.
    least_temperature: float = 0.0
    prior_weight: float = 1.0
    degree_discount: float = 0.0
    # As in `Recency`. With gains, training goes in the order of time.
    decay: float = 0.0
    half_life: float = 0.0
    gains: tuple[float, ...] = ()

    @classmethod
    def check(cls, settings: TrainSettings) -> None:
        if settings.hidden and not (settings.init_from or settings.encoder):
            raise UserError(
                "the default encoder has no hidden layer; drop --hidden, or give --preset paper"
            )

    @classmethod
    def resolve(cls, settings: TrainSettings, shape: Shape) -> Self:
        featured, dim = shape.feature_width > 0, settings.dim or _width(shape)
        popularity = dim >= 4
        free = dim - popularity
        fits = shape.nodes * (free // 2) * (2 if settings.half_table else 4) <= shape.room
        table = not featured or (not settings.no_table and fits and free >= 2)
        large_table = table and shape.edges >= LARGE_EDGES
        # A quarter of the edges a step, since they are hidden from the encoder meanwhile.
        batch_size = settings.batch_size or between(1, shape.edges // (4 * shape.ranks), BATCH_SIZE)
        epoch = math.ceil(shape.edges / (batch_size * shape.ranks))
        usual = max(LEAST_STEPS, USUAL_EDGES // (max(batch_size, BATCH_SIZE) * shape.ranks))
        # Ten epochs for a table, cut to the usual amount but not below two; else about one.
        budget = min(10 * epoch, max(usual, 2 * epoch)) if table else min(epoch, usual)
        lr, negatives = 0.01 if settings.lr is None else settings.lr, settings.negatives or 256
        return cls(
            **as_asked(settings, shape),
            dim=dim,
            table_width=0 if not table else free // 2 if featured else free,
            fanouts=fanouts_of(settings, _fanouts(shape, table)),
            batch_size=batch_size,
            negatives=negatives,
            lr=lr,
            table_lr=min(70 if large_table else 40, 6 * shape.mean_degree) * lr,
            step_budget=max(LEAST_STEPS, budget),
            validate_every=between(
                4, epoch if table else epoch // 4, max(500 // shape.ranks, epoch // 16)
            ),
            patience=between(2, 30 // epoch + 2, 6),
            hide_targets=True,
            popularity=popularity,
            smoothing=_rounds(shape, large_table) * table,
            temperature=settings.temperature or 0.1,
            table_temperature=settings.temperature or _table_temperature(shape),
            self_weight=0.2,
            hub_negatives=negatives * large_table,
            table_floor=1.0,
            **cls._of_the_loss(settings, shape, large_table),
        )

    @classmethod
    def _of_the_loss(cls, settings: TrainSettings, shape: Shape, large_table: bool) -> dict:
        # On a small or two-sided graph, less regard for hubs costs AUC and gives nothing back.
        discounts_hubs = large_table and not shape.schema.bipartite
        return {
            "near_negatives": True,
            "least_temperature": 0.02 * (large_table and not settings.temperature),
            "prior_weight": 0.7 if discounts_hubs else 1.0,
            "degree_discount": 0.5 * discounts_hubs,
        }

    def in_time(self, settings: TrainSettings, shape: Shape) -> Self:
        preset = replace(self, half_life=shape.half_life * self.popularity)
        if not (shape.decay or shape.repeats):
            return preset
        if len(fanouts := fanouts_of(settings, (20,))) > 1:
            log.warning("in the order of time the encoder has one hop, so only the first counts")
        epoch = math.ceil(shape.edges / (self.batch_size * shape.ranks))
        budget = between(LEAST_STEPS // 2, EPOCHS_OF_EVENTS * epoch, self.step_budget)
        mildest = 0.0 if settings.temperature or shape.repeats else 0.13
        return replace(
            preset,
            table_temperature=max(self.table_temperature, mildest),
            decay=shape.decay,
            gains=REPEATS_GAINS if shape.repeats else GAINS,
            fanouts=fanouts[:1],
            near_negatives=self.near_negatives and len(shape.schema.dst) > FEW_CANDIDATES,
            step_budget=budget if shape.repeats else self.step_budget,
            self_weight=0.0,
            trained_self_weight=0.0,
        )

    @property
    def recency(self) -> Recency:  # type: ignore[override]
        return Recency(self.decay, self.half_life, self.gains)

    def build_encoder(self, schema: Schema) -> LinearEncoder:
        encoder = LinearEncoder(*self._encoder_arguments(schema))
        encoder.self_weight = self.self_weight
        encoder.trained_self_weight = self.trained_self_weight
        return encoder

    def _encoder_arguments(self, schema: Schema) -> tuple:
        features, width = None, (self.dim - self.popularity) // self.roles - self.table_width
        if self.feature_width:
            features = FeatureMap(
                self.feature_width, self.sparse_features or schema.has_ntypes, width
            )
        return schema, features, self.table_width, len(self.fanouts), self.variational

    def build_decoder(self, schema: Schema) -> Decoder:
        loss = Softmax(
            self.temperature, self.least_temperature, self.prior_weight, self.degree_discount
        )
        of_table = replace(loss, temperature=self.table_temperature or self.temperature)
        losses = loss if self.feature_width else None, of_table if self.table_width else None
        return CosineDecoder(schema.sizes, *losses, self.popularity, self.temperature)

    def negative_sampler(self, graph: Graph, a_hat: AHat) -> NegativeSampler:
        amounts = self.negatives, self.hub_negatives
        if graph.schema.has_ntypes:
            return TypedNegatives(graph, a_hat, *amounts, self.near_negatives)
        return UniformNegatives(a_hat, graph.node_types, *amounts)

    def table_optimiser(self, table: Tensor) -> RowAdagrad:
        return RowAdagrad(table, self.table_lr, self.table_floor / (2 * self.batch_size) ** 2)

    def table_bound(self, nodes: int) -> float:
        return math.sqrt(3 / self.table_width)  # rows of about unit length

    def for_custom_encoder(self) -> Self:
        return replace(self, smoothing=0) if self.feature_width else self

    def continuing(self, earlier: Self, settings: TrainSettings) -> Self:
        return replace(
            super().continuing(earlier, settings),
            smoothing=0,
            self_weight=earlier.self_weight,
            **asdict(earlier.recency),
            temperature=settings.temperature or earlier.temperature,
            table_temperature=settings.temperature or earlier.table_temperature,
        )

    @property
    def pool_size(self) -> int:
        return self.negatives + self.hub_negatives


def _is_rich(shape: Shape) -> bool:
    """Whether many nodes have enough edges each to place them finely, in a table that is cheap."""
    return shape.mean_degree >= 16 and 20_000 <= shape.nodes <= 200_000


def _width(shape: Shape) -> int:
    if _is_rich(shape) or (shape.feature_width and shape.edges <= SMALL_EDGES):
        return 256
    return 128 if shape.nodes <= HUGE_NODES else 64


def _fanouts(shape: Shape, table: bool) -> tuple[int, ...]:
    if not shape.feature_width:
        return (20,) if shape.edges >= LARGE_EDGES and shape.nodes <= HUGE_NODES else (10,)
    return (20, 10) if shape.edges <= SMALL_EDGES else (10,) if table else (10, 5)


def _rounds(shape: Shape, large_table: bool) -> int:
    """A power of two, since the start is judged at each doubling."""
    doublings = round(math.log2(200 / shape.mean_degree))
    if not shape.validated:  # nothing ends it early, or drops the first rounds from its mixture
        return 2 ** between(2, doublings - 1, 6)
    return 2 ** between(3, doublings, 5 if large_table else 7)


def _table_temperature(shape: Shape) -> float:
    """With few edges, a sharp softmax memorises them and spoils the smoothed start."""
    if _is_rich(shape):
        return 0.085
    return round(min(0.2, max(0.1, 0.2 * math.sqrt(20_000 / shape.edges))), 2)
