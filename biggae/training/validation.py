"""Validation during training: a fixed sample of the validation edges, on fixed blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from biggae.graph.folder import Graph
from biggae.metrics import estimates
from biggae.metrics.heldout import HeldOut, KnownCandidates, sample_of
from biggae.nn.autoencoder import AutoEncoder
from biggae.ops.sparse import Groups, move, take
from biggae.sampling.batches import BatchSource

MAX_EDGES = 5000
MAX_RANKED = 2000
EXACT_TO_SLOTS = 1 << 21  # in a larger graph the blocks are sampled, generously
WIDE_FANOUT = 64
MRR_WEIGHT = 0.25
SHORTFALL_WEIGHT = 3
NOISE_PER_EDGE = 0.1


@dataclass(frozen=True)
class Validation:
    auc: float
    mrr: float
    blend: list[float]
    quality: float  # what training maximises


def quality(auc: float, mrr: float, untrained_auc: float) -> float:
    """AUC alone would reward popularity over precision, but little of it may be traded away."""
    return auc + MRR_WEIGHT * mrr - SHORTFALL_WEIGHT * max(0, untrained_auc - auc)


class Validator:
    def __init__(
        self, graph: Graph, held: HeldOut, source: BatchSource, device: torch.device
    ) -> None:
        edges = held.edges[:, sample_of(len(held), MAX_EDGES)]
        negatives = held.negatives[:, sample_of(held.negatives.shape[1], MAX_EDGES)]
        self.noise = NOISE_PER_EDGE / edges.shape[1] ** 0.5  # in a difference of two qualities
        candidates = held.candidates
        parts = [*edges, *negatives, candidates]
        nodes = Groups.of(torch.from_numpy(np.concatenate(parts)))
        self._rows = nodes.labels.split(list(map(len, parts)))
        self._known = KnownCandidates(graph.adjacency("all"), candidates)(edges[0, :MAX_RANKED])

        first, *inner = source.sampling.fanouts
        fanouts = [-1 if first < 0 else max(first, WIDE_FANOUT), *inner]
        if len(source.sampler.indices) <= EXACT_TO_SLOTS:
            fanouts = [-1] * len(fanouts)
        seeds = nodes.distinct.to(source.sampler.indptr.device)
        self._seen = source.neighbourhood(seeds, fanouts, np.random.default_rng(0))
        self._on_device, self._device = move(self._seen, device), device

    @torch.no_grad()
    def __call__(
        self, model: AutoEncoder, table: Tensor | None, untrained_auc: float = 0
    ) -> Validation:
        """The model's quality under the best blend of its parts, found one number at a time."""
        decoder = model.eval().decoder
        read = None if table is None else model.read_table(self._seen, table)
        parts = model.parts(self._on_device, move(read, self._device))
        scores = [self._scores(part.float().cpu()) for part in parts]
        edges, non_edges, others = (torch.stack(kind) for kind in zip(*scores, strict=True))
        others -= edges[:, : others.shape[1], None]  # a margin is all that a rank needs

        def judge(blend: Sequence[float]) -> Validation:
            weights = torch.tensor(decoder.part_weights(blend))
            margins = torch.tensordot(weights, others, 1).numpy()
            margins[self._known] = -np.inf
            ranks = estimates.ranks(np.zeros(len(margins), np.float32), margins)
            beaten = estimates.share_beaten(
                (weights @ edges).numpy(), (weights @ non_edges).numpy()
            )
            auc, mrr = float(beaten.mean()), float((1 / ranks).mean())
            return Validation(auc, mrr, list(blend), quality(auc, mrr, untrained_auc))

        best = judge([options[0] for options in decoder.blend_options])
        for place, options in enumerate(decoder.blend_options):
            usual = best.blend
            ordered = sorted(options)
            at = ordered.index(usual[place])
            for direction in (ordered[at + 1 :], ordered[:at][::-1]):  # climb while it helps
                for option in direction:
                    tried = judge([*usual[:place], option, *usual[place + 1 :]])
                    if tried.quality <= best.quality:
                        break
                    best = tried
        return best

    def _scores(self, part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        asker, target, first, second, candidates = (take(part, rows) for rows in self._rows)
        return (asker * target).sum(1), (first * second).sum(1), asker[:MAX_RANKED] @ candidates.T
