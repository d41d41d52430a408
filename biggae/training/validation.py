"""Validation during training: a fixed sample of the validation edges, on fixed blocks."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from biggae.baselines import path_counts
from biggae.graph import Etypes, Graph, Nodes, sorted_set
from biggae.io.spill import chunks
from biggae.kernels import move
from biggae.metrics.estimates import share_beaten, within_etypes
from biggae.metrics.heldout import Comparison, HeldOut, sample_of
from biggae.metrics.next_events import FIRST_FEW
from biggae.metrics.ranks import FilteredRanks
from biggae.metrics.top import ALL_CANDIDATES_TO, TOP, TopOfRanking
from biggae.models.decoders.base import Decoder
from biggae.models.encoders.base import Inputs, as_parts
from biggae.models.gae import GAE
from biggae.models.layerwise import Reader
from biggae.sampling import BatchSampler, Draws, Subgraph
from biggae.scoring import Scorer, degree_baselines
from biggae.training.ranks import Ranks
from biggae.training.table import Table

MAX_EDGES = 5000
RANKED_SCORES, RANKED_EDGES = 60_000_000, 2000
EXACT_TO_EDGES = 1 << 21  # in a larger graph the blocks are sampled, generously
WIDE_FANOUT = 64
NODES_AT_ONCE = 1 << 16
NOISE_PER_EDGE = 0.1  # in a difference of two qualities
FIGURES = {"auc": "AUC", "auc_direction": "direction AUC", "mrr": "MRR", "ndcg": f"NDCG@{TOP}"}

# In the quality, beside the AUC.
NDCG_WEIGHT, SHORTFALL_WEIGHT, AUC_SLACK = 0.5, 3, 0.002
IN_ORDER_AUC_WEIGHT = 0.2  # a list that follows the last event may well cost AUC
# Where direction trades against both, NDCG would outweigh it.
DIRECTED_NDCG_WEIGHT, DIRECTION_WEIGHT = 0.2, 0.05
LEAD, OWN_LEAD = 0.02, 0.015  # over the degree baselines, and in direction over the untrained model

Aucs = tuple[float, float]  # of existence and of direction


@dataclass(frozen=True)
class Validation:
    auc: float | None
    auc_direction: float | None
    ndcg: float
    blend: list[float]  # the decoder's `score_weights`, under their released JSON key
    quality: float  # what training maximises
    mrr: float = 0.0

    @property
    def figures(self) -> dict[str, Any]:
        """Those that there were pairs to measure on."""
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass
class _OfNodes(Scorer):
    """A scorer over the rows that validation encodes, asked by their nodes."""

    scorer: Scorer
    rows: np.ndarray

    def __post_init__(self) -> None:
        self.is_dense, self.device = self.scorer.is_dense, self.scorer.device

    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        return self.scorer.pairs(self.rows[src], self.rows[dst], etypes)

    def matrix(self, queries: Nodes, candidates: Nodes, etypes: Etypes = 0) -> Tensor:
        return self.scorer.matrix(self.rows[queries], self.rows[candidates], etypes)


class Validator:
    """Each rank encodes and scores for its share of the queries, and all get the same figures."""

    def __init__(self, graph: Graph, held: HeldOut, sampler: BatchSampler, ranks: Ranks) -> None:
        self._graph, self._team, self._device = graph, ranks, ranks.device
        self._compared = held.warm.sample(MAX_EDGES), held.direction.sample(MAX_EDGES)
        edges = held.warm.edges if held.warm.edges.size else held.all_edges
        self.noise = NOISE_PER_EDGE / min(MAX_EDGES, edges.shape[1]) ** 0.5
        if graph.timed and graph.recency.gains and (first := held.first(graph, FIRST_FEW)).size:
            edges = first
        self._top = top = TopOfRanking(graph, edges, ranks)
        rivals = top.candidates
        if (across := edges[:, graph.schema.is_across(edges[2])]).size:  # if heads are ranked too
            heads = graph.warm_candidates().of(*graph.schema.reversed(across)[::2])
            heads = heads[~np.isin(graph.schema.ntypes_of(heads), graph.schema.ntypes_of(rivals))]
            rivals = sorted_set(np.append(heads[sample_of(len(heads), ALL_CANDIDATES_TO)], rivals))
        self._ranked = ranked = FilteredRanks.of(
            graph, held, RANKED_SCORES, RANKED_EDGES, rivals, ranks
        )
        pairs = np.hstack([*self._compared[0], *self._compared[1]])
        self._pairs = pairs[:, ranks.share(pairs.shape[1])]

        ends = np.hstack([ranked.own_edges, self._pairs])[:2].ravel()
        self._nodes = sorted_set(np.hstack([ends, ranked.candidates, top.nodes]))
        self._rows = np.zeros(graph.num_nodes, np.int32)
        self._rows[self._nodes] = np.arange(len(self._nodes))
        self._sampler = sampler
        self._sampled_once: tuple[Subgraph, list[Any]] | None = None  # if one chunk holds all

    @staticmethod
    def most_nodes(graph: Graph, ranks: int) -> int:
        """Roughly, of those that a rank encodes."""
        held = graph.summary["val_edges"]
        own = 4 * min(MAX_EDGES, held) // ranks + TopOfRanking.most_nodes(held, ranks)
        return min(graph.num_nodes, own)

    def _sampled(self, at: slice) -> tuple[Subgraph, list[Any]]:
        """The same blocks at every look: at home, and on the device with seeds and degrees."""
        a_hat, (first, *inner) = self._sampler.a_hat, self._sampler.sampling.fanouts
        fanouts = [-1 if first < 0 else max(first, WIDE_FANOUT), *inner]
        fanouts = [-1] * len(fanouts) if len(a_hat.indices) <= EXACT_TO_EDGES else fanouts
        seeds = torch.from_numpy(self._nodes[at]).to(a_hat.device)
        draws = Draws(torch.full((), at.start, device=a_hat.device), len(fanouts))
        subgraph = self._sampler.subgraph(seeds, fanouts, draws)
        return subgraph, move(
            [subgraph, seeds, a_hat.degrees(seeds), a_hat.trends_of(seeds)], self._device
        )

    def _parts(self, model: GAE, table: Reader | None) -> list[Tensor]:
        found = []
        for at in chunks(len(self._nodes), NODES_AT_ONCE):
            blocks = self._sampled_once or self._sampled(at)
            at_home, (subgraph, *of_seeds) = blocks
            self._sampled_once = blocks if len(self._nodes) <= NODES_AT_ONCE else None
            sums = table(model.encoder.table_entries(at_home.blocks)[0]) if table else None
            z = model.encode(subgraph.blocks, Inputs(subgraph.features, move(sums, self._device)))
            parts = model.decoder.parts(as_parts(z), *of_seeds)
            found.append([part.float() for part in parts])
        return [torch.cat(part) for part in zip(*found, strict=True)]

    def ndcg_of_paths(self) -> float | None:
        """Of the best way to count them, on the same lists."""
        return max(map(self._top.ndcg_of_counts, path_counts(self._graph)), default=None)

    @torch.no_grad()
    def __call__(self, model: GAE, table: Table | None, untrained: Aucs = (0, 0)) -> Validation:
        """The model's quality under the best score weights that a short search finds."""
        with table.shared() if table else nullcontext():
            parts = self._parts(model.eval(), table.product if table else None)
        decoder = model.decoder
        judge, before = self._judge(decoder, parts, untrained), decoder.chosen_weights()
        best = judge(decoder.best_weights(lambda weights: judge(weights).quality))
        decoder.score_weights.copy_(torch.tensor(best.blend))
        if self._top.is_sampled and best.blend != before:
            # Other weights have other rivals. Without them the targets, always listed, look good.
            again = self._judge(decoder, parts, untrained)(best.blend)
            best = max(judge(before), again, key=lambda found: found.quality)
            decoder.score_weights.copy_(torch.tensor(best.blend))
        return replace(best, mrr=float((1 / self._ranked(self._scorer(decoder, parts))).mean()))

    def _scorer(self, decoder: Decoder, parts: list[Tensor]) -> Scorer:
        found = decoder.scorer(decoder.joined(parts), self._graph, "train", self._nodes)
        return _OfNodes(found, self._rows)

    def _judge(
        self, decoder: Decoder, parts: list[Tensor], untrained: Aucs
    ) -> Callable[[list[float]], Validation]:
        """Of any score weights, on the lists that the present ones give."""
        listed, ndcg_of = self._top.shortlists(self._scorer(decoder, parts))
        ends = np.cumsum([pairs.shape[1] for both in self._compared for pairs in both])
        terms = decoder.terms(parts, self._graph, self._nodes)
        floors = self._floors if decoder.judges_direction else None

        @cache
        def scores_by(term: Scorer) -> np.ndarray:
            """Of all compared pairs, and then of this rank's lists."""
            scores = _OfNodes(term, self._rows).pairs
            return np.append(self._team.joined(scores(*self._pairs)), scores(*listed))

        def judge(weights: list[float]) -> Validation:
            scores = np.sum([np.float32(w) * scores_by(term) for w, term in terms(weights)], axis=0)
            *compared, in_lists = np.split(scores, ends)
            auc, direction = map(_auc, self._compared, (compared[:2], compared[2:]))
            ndcg = ndcg_of(in_lists)
            steering = quality(auc, direction, ndcg, untrained, floors)
            if self._graph.recency.gains:
                steering = ndcg**0.5 + IN_ORDER_AUC_WEIGHT * (auc or 0)
            return Validation(auc, direction, ndcg, weights, steering)

        return judge

    @cached_property
    def _floors(self) -> np.ndarray:
        baselines = degree_baselines(self._graph.etype_degrees("train")).values()
        aucs = [[_auc(both, both.scores(one)) or 0 for both in self._compared] for one in baselines]
        return np.max(aucs, axis=0) + LEAD


def quality(
    auc: float | None,
    direction: float | None,
    ndcg: float,
    untrained: Aucs,
    floors: np.ndarray | None,
) -> float:
    """The degree alone saturates AUC, so the top of the ranking steers, but AUC may hardly fall.

    The root makes a gain count for more on a graph where hits are rare. Where direction trades
    against existence, each should also reach its floor.
    """
    auc, direction = 0.5 if auc is None else auc, direction or 0
    found = auc - SHORTFALL_WEIGHT * max(0, untrained[0] - AUC_SLACK - auc)
    if floors is None:
        return found + NDCG_WEIGHT * ndcg**0.5
    found += min(OWN_LEAD, direction - untrained[1]) if untrained[1] else 0
    shortfall = float((floors - [auc, direction]).clip(min=0).sum())
    return found + DIRECTED_NDCG_WEIGHT * ndcg**0.5 + DIRECTION_WEIGHT * direction - shortfall


def _auc(pairs: Comparison, scores: list[np.ndarray]) -> float | None:
    return float(share_beaten(*within_etypes(scores, pairs)).mean()) if pairs else None
