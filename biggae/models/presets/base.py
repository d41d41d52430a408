"""What a preset is: every setting of a run, resolved from the flags and the graph's shape."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

from torch import Tensor

from biggae.config import TrainSettings
from biggae.errors import UserError
from biggae.graph import Graph, Recency, Schema, Transform, feature_width
from biggae.kernels import AHat
from biggae.models.decoders.base import Decoder
from biggae.models.encoders.base import Encoder
from biggae.models.encoders.custom import CustomEncoder, EncoderClass, EncoderSpec
from biggae.models.gae import GAE, VGAE
from biggae.models.optimisers import TableOptimiser
from biggae.models.seeding import seeded
from biggae.process import available_bytes
from biggae.sampling import NegativeSampler, Sampling


@dataclass(frozen=True)
class Shape:
    """All that a preset may know of a graph."""

    schema: Schema
    edges: int  # for training
    feature_width: int = 0
    sparse_features: bool = False
    ranks: int = 1  # that share the work
    room: float = math.inf  # bytes that they have for a table beside the features
    validated: bool = True
    mirrors: Sequence[tuple[int, int]] = ()  # edge types that give one another away
    timed: bool = False
    repeats: bool = False
    # As validation chose them, before training.
    decay: float = 0.0
    half_life: float = 0.0

    @classmethod
    def of(cls, graph: Graph, transform: Transform | None, ranks: int = 1) -> Self:
        width, sparse = feature_width(transform), bool(transform and transform["sparse"])
        machines = max(1, ranks // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        room = machines * available_bytes() / 3  # a spare copy and the graph need the rest
        edges, validated = graph.epoch_edges, graph.summary["val_edges"] > 0
        of_edges = graph.mirrors, graph.timed, graph.repeats
        return cls(graph.schema, edges, width, sparse, ranks, room, validated, *of_edges)

    @property
    def nodes(self) -> int:
        return self.schema.num_nodes

    @property
    def mean_degree(self) -> float:
        return 2 * self.edges / self.nodes


@dataclass(frozen=True, kw_only=True)
class Preset(ABC):
    """Stored in `run.json`. A new field's default must be what runs did before it existed."""

    name: ClassVar[str]
    table_copies: ClassVar[int] = 1  # the table and its optimiser's state, in tables
    vgae: ClassVar[type[VGAE]] = VGAE

    # As the user asked.
    model: str
    decoder: str = "dot"
    encoder: str | None = None  # the name of the user's class
    encoder_args: dict[str, Any] = field(default_factory=dict)
    seed: int
    bf16: bool | None  # None leaves it to the hardware
    half_table: bool = False
    # Widths, each 0 where there is no such thing.
    feature_width: int
    sparse_features: bool
    table_width: int
    hidden: int = 0
    dim: int
    # A step.
    fanouts: tuple[int, ...]  # one per hop, from the output inwards
    batch_size: int
    negatives: int  # uniform nodes per pool
    hide_targets: bool  # whether a batch's edges are left out of its blocks
    lr: float
    table_lr: float
    # The schedule.
    step_budget: int
    validate_every: int
    patience: int  # validations without a gain before an early stop; 0 keeps the last step
    timed: bool = False  # whether test edges are judged from all edges before them
    carries_score_weights: bool = False  # from --init-from, so that validation leaves them
    focus: int | None = None  # if it trains on the edges that are new to the weights, how many

    # What the rest of biggae asks of every preset. One that varies them makes them its fields.
    popularity = False  # the last coordinate follows the degree
    precompute = False  # the innermost hop is ÂX, computed once
    near_negatives = False  # each edge has negatives of its own, beside the pools
    smoothing = 0  # most rounds of propagating the noise that a table starts from
    for_links = True  # or else that start is the last round alone, and no list is compared
    recency = Recency()
    roles = 1  # that a row of the table has in an embedding

    @classmethod  # noqa: B027
    def check(cls, settings: TrainSettings) -> None:
        """Refuse flags that make no sense for it, before any graph is read."""

    @classmethod
    @abstractmethod
    def resolve(cls, settings: TrainSettings, shape: Shape) -> "Preset": ...

    @abstractmethod
    def build_encoder(self, schema: Schema) -> Encoder:
        """Its weights come from torch's global generator, which is seeded."""

    @abstractmethod
    def build_decoder(self, schema: Schema) -> Decoder: ...

    @abstractmethod
    def negative_sampler(self, graph: Graph, a_hat: AHat) -> NegativeSampler: ...

    @abstractmethod
    def table_optimiser(self, table: Tensor) -> TableOptimiser: ...

    @abstractmethod
    def table_bound(self, nodes: int) -> float:
        """The table starts as uniform noise within ± this."""

    def sampling(self) -> Sampling:
        return Sampling(
            self.seed,
            self.batch_size,
            self.sampled_fanouts,
            exclude_edges=self.hide_targets,
            near_negatives=self.near_negatives,
            input_degrees=bool(self.encoder),
        )

    def validates_at(self, step: int) -> bool:
        """At every interval, at the budget's end, and early on, when the model changes fastest.

        --steps has no say, so that a run which is taken further equals one long run.
        """
        every = self.validate_every
        return step % every == 0 or step in (every // 8, every // 4, every // 2, self.step_budget)

    def lr_of(self, parameter: str) -> float:
        return self.lr

    def decay_of(self, parameter: str) -> float:
        """The loss gains half this times the parameter's squared length."""
        return 0.0

    def for_custom_encoder(self) -> Self:
        """Without what only the preset's own encoder can use."""
        return self

    def in_time(self, settings: TrainSettings, shape: Shape) -> Self:
        """With what it makes of the times that validation has found a use for."""
        return self

    def continuing(self, earlier: Any, settings: TrainSettings) -> Self:
        """For --init-from: with what keeps the earlier vector space."""
        return self

    def slowed(self, rate: float) -> Self:
        """For weights that are trained already."""
        return replace(self, lr=rate * self.lr, table_lr=rate * self.table_lr)

    def build_model(self, schema: Schema, cls: EncoderClass | None = None) -> GAE:
        """`cls` is the user's own encoder, which only the user may name."""
        self.check_encoder(cls)
        with seeded(self.seed):
            decoder = self.build_decoder(schema)
            decoder.is_settled = self.carries_score_weights
            if cls is None:
                encoder = self.build_encoder(schema)
            else:
                spec = self.encoder_spec(cls, schema)
                sparse = self.feature_width * self.sparse_features
                encoder = CustomEncoder(spec, sparse, self.variational, decoder.unit_length)
        if self.variational:
            return self.vgae(encoder, decoder, num_nodes=schema.num_nodes)
        return GAE(encoder, decoder)

    def check_encoder(self, cls: EncoderClass | None) -> None:
        if cls and not self.encoder:
            raise UserError("this run has a preset's encoder; drop --encoder")
        if (cls and cls.__name__) != self.encoder:
            raise UserError(
                "this run has its own encoder, and opening a run imports nothing by itself; give "
                f"--encoder MODULE:{self.encoder}"
            )

    def encoder_spec(self, cls: EncoderClass, schema: Schema) -> EncoderSpec:
        widths = self.hidden or self.feature_width, self.dim - self.popularity
        return EncoderSpec(cls, *widths, self.encoder_args, schema.has_etypes)

    @property
    def variational(self) -> bool:
        return self.model == "vgae"

    @property
    def sampled_fanouts(self) -> tuple[int, ...]:
        return self.fanouts[:-1] if self.precompute else self.fanouts

    @property
    def pool_size(self) -> int:
        return self.negatives

    def as_json(self) -> dict[str, Any]:
        return {"preset": self.name} | asdict(self)

    def describe(self) -> str:
        inputs = [f"{self.feature_width:,} features"] if self.feature_width else []
        inputs += [f"a table of width {self.table_width}"] if self.table_width else []
        inputs += ["degrees"] if self.popularity else []
        hidden = f" → {self.hidden}" if self.hidden else ""
        hidden += f" → {self.encoder}" if self.encoder else ""
        return (
            f"{self.model.upper()}, {self.name} preset: {' + '.join(inputs)}{hidden} → "
            f"{self.dim} dimensions; fan-out {','.join(map(str, self.fanouts))}"
            f"{' (innermost hop exact, computed once)' if self.precompute else ''}; "
            f"{self.batch_size:,} edges and pools of {self.pool_size:,} negatives a step; "
            f"learning rate {self.lr:g}{'; pair decoder' * (self.decoder == 'pair')}"
        )


def as_asked(settings: TrainSettings, shape: Shape) -> dict[str, Any]:
    """The fields that no preset has a say in."""
    names = "model", "decoder", "seed", "bf16", "half_table"
    asked = {name: getattr(settings, name) for name in names}
    of_graph = "feature_width", "sparse_features", "timed"
    return asked | {name: getattr(shape, name) for name in of_graph}


def fanouts_of(settings: TrainSettings, usual: tuple[int, ...]) -> tuple[int, ...]:
    if settings.fanout is None:
        return usual
    given = tuple(map(int, settings.fanout.split(",")))
    return given * len(usual) if len(given) == 1 else given


def between(low: int, value: int, high: int) -> int:
    return max(low, min(value, high))
