"""Vectors that are meant as a node's features, for a classifier or a clustering. The parts:

    own          unit(XW), of its leading columns, for where neighbours are unlike
    features     unit(Σₖ Âᵏ unit(XW)), over more hops than training samples
    table        unit((I + Â)ᵏ(ÂT + wT)), from a whitened start

W starts as the linear auto-encoder of X. Reconstructing masked edges then moves it, as far as
their number justifies. Links would choose other weights for the parts than labels, so those are
fixed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from biggae.config import TrainSettings
from biggae.errors import UserError
from biggae.graph import Schema
from biggae.kernels import FeatureStore, unit
from biggae.models.decoders.cosine import CosineDecoder
from biggae.models.decoders.softmax import Softmax
from biggae.models.encoders.base import Hop, LogStdHeads, Parts, State, as_parts
from biggae.models.encoders.linear import FeatureMap, LinearEncoder
from biggae.models.presets.base import Shape, as_asked, between, fanouts_of
from biggae.models.presets.default import HUGE_NODES, Default
from biggae.sampling import EdgeBatch, Pools

OWN_WEIGHT, TABLE_SHARE, POPULARITY_WEIGHT = 0.1, 0.13, 0.07
PRIOR_EDGES = 100  # the penalty on leaving W's start weighs as much as this many edges
NOISE = 0.05  # in that start, for the features and directions that a sample lacks
TYPED_PACE = 0.1  # of W. Faster, it learns to tell single nodes of the other types apart
EPOCHS, EDGES_PER_NODE, LEAST_STEPS = 3, 24, 100  # more would help links, and not labels


class PrincipalMap(FeatureMap):
    """W is a fixed start plus `weight`, so that weight decay leads back to the start."""

    start: Tensor
    rarity: Tensor

    def __init__(self, inputs: int, as_they_are: bool, width: int) -> None:
        super().__init__(inputs, as_they_are, width)
        self.register_buffer("start", NOISE * self.weight.detach())
        self.register_buffer("rarity", torch.ones(inputs, 1))
        self.weight.detach().zero_()

    def matrix(self) -> Tensor:
        return (self.start + self.weight) * self.rarity

    def fit(self, x: FeatureStore) -> None:
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        super().fit(x)
        sample: Any = x.sample()
        used = np.arange(x.width)
        if isinstance(sample, np.ndarray):
            sample = sample if self.bias is None else sample - self.centre.cpu().numpy()
        elif sample.nnz:  # as TF-IDF, with rows of about unit length
            counts = np.bincount(sample.indices, minlength=x.width)
            rarity = 1 + np.log((1 + sample.shape[0]) / (1 + counts))
            sample, used = sample * rarity, np.flatnonzero(counts)
            rarity /= math.sqrt(sample.power(2).sum() / sample.shape[0])
            self.rarity.copy_(torch.from_numpy(rarity[:, None]))
            sample = sample.tocsr()[:, used]
        sample = normalize(sample)
        _, spreads, axes = randomized_svd(sample, self.start.shape[1], n_iter=3, random_state=0)
        if not isinstance(sample, np.ndarray):  # centring would give a node without features some
            mean = normalize(sample.mean(axis=0)[None])
            axes -= axes @ mean.T * mean
        axes *= np.sqrt(spreads / (spreads.mean() or 1))[:, None]
        start = self.start.cpu().numpy().copy()
        start[used, : len(axes)] += axes.T
        self.start.copy_(torch.from_numpy(start))


class DiffusionEncoder(LinearEncoder):
    """Each layer's output is an embedding already, so training may sample the first alone."""

    def __init__(self, *arguments: Any, own_width: int) -> None:
        super().__init__(*arguments)
        self.table_layer, self._own_width = 0, own_width
        if self.logstd:
            self.logstd = LogStdHeads(list(filter(None, [own_width, *self._widths])))

    def layer(self, index: int, hop: Hop, h: State, table: Tensor | None) -> State:
        out = super().layer(index, hop, h, table)
        if "table" in h:  # plain powers of Â would wash out a graph that mixes quickly
            out["table"] = out["table"] + hop.dst_rows(h["table"])
        return out

    def _own(self, h: State) -> list[Tensor]:
        return [h["mapped"][:, : self._own_width]] if self._own_width else []

    def means(self, h: State) -> list[Tensor]:
        return [*map(unit, self._own(h)), *super().means(h)]

    def lengths(self, h: State) -> Tensor:
        return torch.column_stack([*(own.norm(dim=1) for own in self._own(h)), super().lengths(h)])

    def messages(self, h: State, table: Tensor | None) -> list[Tensor]:
        return [*map(torch.zeros_like, self._own(h)), *super().messages(h, table)]

    def message_scales(self) -> Tensor | None:
        scales = super().message_scales()
        return None if scales is None else pad(scales, (self._own_width, 0))


class OwnPartDecoder(CosineDecoder):
    """The first part has no loss: it shares W with the second."""

    def loss(self, z: Parts, edges: EdgeBatch, negatives: Pools, mu: Tensor | None) -> Tensor:
        return super().loss(as_parts(z)[1:], edges, negatives, mu)

    def part_weights(self, weights: Sequence[float]) -> list[float]:
        return [OWN_WEIGHT / self.temperature, *super().part_weights(weights)]


@dataclass(frozen=True, kw_only=True)
class Nodes(Default):
    name = "nodes"
    for_links = False

    own_width: int
    hops: int  # outside training
    weight_decay: float

    @classmethod
    def check(cls, settings: TrainSettings) -> None:
        if settings.encoder or settings.hidden:
            other = "--encoder" if settings.encoder else "--hidden"
            raise UserError(f"--preset nodes is a linear encoder of its own; drop it or {other}")

    @classmethod
    def resolve(cls, settings: TrainSettings, shape: Shape) -> Self:
        inputs = shape.feature_width  # more columns than it has inputs would add nothing to W
        usual = min(256, 2 * inputs + 64) if inputs else 128
        dim = settings.dim or usual // (1 + (shape.nodes > HUGE_NODES))
        links = Default.resolve(replace(settings, dim=dim), shape)  # for the batch and the table
        free = dim - links.popularity
        own = min(free // 4, inputs)
        mapped = inputs and min(free - own - max(1, free // 4), inputs + 1)
        fanouts, pace = fanouts_of(settings, (10,)), TYPED_PACE if shape.schema.has_ntypes else 1
        lr = 0.005 * pace if settings.lr is None else settings.lr
        # At a low degree a node's class shows only in a wide neighbourhood, and with few edges a
        # sharp softmax memorises them.
        sparseness = 1 / math.sqrt(shape.mean_degree)
        of_features = _mild(0.3 * math.sqrt(10_000 / shape.edges))
        edges = min(EPOCHS * shape.edges, EDGES_PER_NODE * shape.nodes)
        steps = math.ceil(edges / (links.batch_size * shape.ranks))
        budget = between(LEAST_STEPS, steps, links.step_budget)
        return cls(
            **as_asked(settings, shape),
            dim=dim,
            own_width=own,
            table_width=links.table_width and free - own - mapped,
            popularity=links.popularity,
            hops=max(len(fanouts), between(2, round(20 * sparseness), 10)),
            fanouts=fanouts,
            batch_size=links.batch_size,
            negatives=links.negatives,
            hub_negatives=links.hub_negatives,
            hide_targets=True,
            temperature=settings.temperature or of_features,
            table_temperature=settings.temperature or _mild(0.7 * sparseness),
            lr=lr,
            weight_decay=PRIOR_EDGES / shape.edges,
            table_lr=min(60, 200 * sparseness) * lr / pace,
            table_floor=links.table_floor,
            self_weight=links.self_weight,
            smoothing=between(16, round(128 * sparseness), 32) * bool(links.table_width),
            step_budget=budget,
            validate_every=between(LEAST_STEPS, budget // 4, 2000 // shape.ranks),
            patience=2,
        )

    def in_time(self, settings: TrainSettings, shape: Shape) -> Self:
        return self

    def build_encoder(self, schema: Schema) -> LinearEncoder:
        features, width = None, self.dim - self.popularity - self.table_width - self.own_width
        if self.feature_width:
            features = PrincipalMap(
                self.feature_width, self.sparse_features or schema.has_ntypes, width
            )
        given = schema, features, self.table_width, self.hops, self.variational
        encoder = DiffusionEncoder(*given, own_width=self.own_width)
        encoder.self_weight = self.self_weight
        return encoder

    def build_decoder(self, schema: Schema) -> CosineDecoder:
        features = Softmax(self.temperature) if self.feature_width else None
        table = Softmax(self.table_temperature) if self.table_width else None
        cls = OwnPartDecoder if self.own_width else CosineDecoder
        fixed = (TABLE_SHARE,), (POPULARITY_WEIGHT,)
        return cls(schema.sizes, features, table, self.popularity, self.temperature, *fixed)

    def decay_of(self, parameter: str) -> float:
        return self.weight_decay * (parameter == "features.weight")

    def continuing(self, earlier: Self, settings: TrainSettings) -> Self:
        return replace(super().continuing(earlier, settings), hops=earlier.hops)

    def describe(self) -> str:
        return super().describe() + f"; {self.hops} hops outside training"


def _mild(temperature: float) -> float:
    return round(min(0.3, max(0.15, temperature)), 2)
