"""Validation during training: a fixed sample of the validation edges, on fixed blocks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from biggae.graph.folder import Graph
from biggae.graph.pairs import locate
from biggae.metrics import estimates
from biggae.metrics.heldout import HeldOut, KnownCandidates, sample_of
from biggae.metrics.top import TOP, TopOfRanking
from biggae.nn.autoencoder import AutoEncoder
from biggae.nn.decoders.base import Decoder
from biggae.ops.search import InnerProduct
from biggae.ops.sparse import Groups, move, take
from biggae.sampling.batches import BatchSource, Neighbourhood

MAX_EDGES = 5000
MAX_RANKED = 2000
EXACT_TO_SLOTS = 1 << 21  # in a larger graph the blocks are sampled, generously
WIDE_FANOUT = 64
SHORTLIST = 50  # blends are compared on each asker's best under the blend so far
NDCG_WEIGHT = 0.5
SHORTFALL_WEIGHT = 3
NOISE_PER_EDGE = 0.1
FIGURES = {"auc": "AUC", "auc_direction": "direction AUC", "mrr": "MRR", "ndcg": f"NDCG@{TOP}"}


@dataclass(frozen=True)
class Validation:
    auc: float | None
    ndcg: float | None
    blend: list[float]
    quality: float  # what training maximises
    mrr: float = 0.0
    auc_direction: float | None = None

    @property
    def figures(self) -> dict[str, Any]:
        """Those that there were pairs to measure on."""
        return {key: value for key, value in asdict(self).items() if value is not None}


def quality(auc: float, ndcg: float, untrained_auc: float) -> float:
    """The degree alone saturates AUC, so the top of the ranking steers, but AUC may hardly fall.

    The root makes a gain count for more on a graph where hits are rare.
    """
    return auc + NDCG_WEIGHT * ndcg**0.5 - SHORTFALL_WEIGHT * max(0, untrained_auc - auc)


def wide_neighbourhood(source: BatchSource, nodes: Tensor) -> Neighbourhood:
    a_hat, (first, *inner) = source.sampler.a_hat, source.sampling.fanouts
    fanouts = [-1 if first < 0 else max(first, WIDE_FANOUT), *inner]
    if len(a_hat.indices) <= EXACT_TO_SLOTS:
        fanouts = [-1] * len(fanouts)
    return source.neighbourhood(nodes.to(a_hat.device), fanouts, np.random.default_rng(0))


def current_blend(decoder: Decoder) -> list[float]:
    return [
        min(options, key=lambda option: abs(option - now))  # float32 has rounded it
        for options, now in zip(decoder.blend_options, decoder.blend.tolist(), strict=True)
    ]


class Validator:
    def __init__(
        self, graph: Graph, held: HeldOut, source: BatchSource, device: torch.device
    ) -> None:
        edges = held.edges[:, sample_of(len(held), MAX_EDGES)]
        negatives = held.negatives[:, sample_of(held.negatives.shape[1], MAX_EDGES)]
        self.noise = NOISE_PER_EDGE / edges.shape[1] ** 0.5  # in a difference of two qualities
        self._train, self._top = graph.adjacency("train"), TopOfRanking(graph, held.edges)
        parts = [*edges, *negatives, held.candidates, self._top.askers, self._top.candidates]
        nodes = Groups.of(torch.from_numpy(np.concatenate(parts)))
        *self._pairs, self._uniform, self._askers, self._candidates = nodes.labels.split(
            list(map(len, parts))
        )
        self._nodes = nodes.distinct.numpy()
        self._known = KnownCandidates(graph.adjacency("all"), held.candidates)(
            edges[0, :MAX_RANKED]
        )

        self.seen = wide_neighbourhood(source, nodes.distinct)
        self._on_device, self._device = move(self.seen, device), device

    @torch.no_grad()
    def __call__(
        self, model: AutoEncoder, read: Tensor | None, untrained_auc: float = 0
    ) -> Validation:
        """The model's quality under the best blend of its parts, found one number at a time."""
        decoder = model.eval().decoder
        parts = [p.float().cpu() for p in model.parts(self._on_device, move(read, self._device))]
        start = current_blend(decoder)
        listed = InnerProduct(decoder.joined(parts, start)).top(
            self._askers.numpy(), self._candidates.numpy(), self._neighbours, SHORTLIST
        )
        ndcg_of = self._top.judge(self._nodes[listed.nodes], np.isfinite(listed.scores))
        scores = [self._scores(part, torch.from_numpy(listed.nodes)) for part in parts]
        edges, non_edges, lists = (torch.stack(kind) for kind in zip(*scores, strict=True))

        def judge(blend: Sequence[float]) -> Validation:
            weights = torch.tensor(decoder.part_weights(blend))
            beaten = estimates.share_beaten(
                (weights @ edges).numpy(), (weights @ non_edges).numpy()
            )
            auc, ndcg = float(beaten.mean()), ndcg_of(torch.tensordot(weights, lists, 1).numpy())
            return Validation(auc, ndcg, list(blend), quality(auc, ndcg, untrained_auc))

        best = judge(start)
        for place, options in enumerate(decoder.blend_options):
            tried = [[*best.blend[:place], option, *best.blend[place + 1 :]] for option in options]
            best = max([best, *map(judge, tried)], key=lambda found: found.quality)
        return replace(best, mrr=self._mrr(decoder.joined(parts, best.blend)))

    def _neighbours(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `Adjacency.neighbours`, among the rows that validation encodes."""
        places, nodes = self._train.neighbours(self._nodes[rows])
        found = locate(self._nodes, nodes)
        return places[found >= 0], found[found >= 0]

    def _scores(self, part: Tensor, listed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        src, dst, first, second = (take(part, rows) for rows in self._pairs)
        lists = [
            (part[rows] @ take(part, askers)[:, :, None])[:, :, 0]
            for rows, askers in zip(listed.split(64), self._askers.split(64), strict=True)
        ]
        return (src * dst).sum(1), (first * second).sum(1), torch.cat(lists)

    def _mrr(self, z: Tensor) -> float:
        askers, targets = (take(z, rows[:MAX_RANKED]) for rows in self._pairs[:2])
        others = (askers @ take(z, self._uniform).T).numpy()
        others[self._known] = -np.inf
        return float((1 / estimates.ranks((askers * targets).sum(1).numpy(), others)).mean())
