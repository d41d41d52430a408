"""Validation for edges with types. Filtered MRR steers, beside existence and direction."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from biggae.graph.folder import Graph
from biggae.graph.split import sorted_set
from biggae.metrics.estimates import share_beaten
from biggae.metrics.heldout import sample_of
from biggae.metrics.top import ALL_CANDIDATES_TO, UNIFORM_CANDIDATES
from biggae.metrics.triples import HeldTriples, degree_baselines, filtered_ranks, within_relations
from biggae.nn.autoencoder import AutoEncoder
from biggae.nn.decoders.relational import RelationalDecoder
from biggae.ops.sparse import move
from biggae.ops.triples import TripleScorer
from biggae.sampling.batches import BatchSource
from biggae.training.validation import (
    MAX_EDGES,
    NOISE_PER_EDGE,
    Validation,
    current_blend,
    wide_neighbourhood,
)

DIRECTION_WEIGHT, MRR_WEIGHT = 0.05, 0.2  # beside the AUC of existence, for a direction alone
LEAD = 0.02  # over the degree baselines' AUCs. What falls short of it counts more
RANKED_SCORES, RANKED = 60_000_000, (500, 2500)


class TypedValidator:
    def __init__(
        self, graph: Graph, held: HeldTriples, source: BatchSource, device: torch.device
    ) -> None:
        self._graph, self._device, train = graph, device, graph.adjacency("train")
        self._roles, self._degrees = graph.roles("train"), train.degrees
        self._contests = [own[:, sample_of(own.shape[1], MAX_EDGES)] for own in held.contests]
        # A node without a training edge would teach the blend that it is there for a held-out one.
        edges = held.edges[:, self._degrees[held.edges[:2]].all(axis=0)]
        rivals = np.flatnonzero(self._degrees)
        if len(rivals) > ALL_CANDIDATES_TO:
            rng = np.random.default_rng(0)
            ends = train.indices[rng.integers(len(train.indices), size=UNIFORM_CANDIDATES)]
            rivals = sorted_set(np.append(rng.choice(rivals, UNIFORM_CANDIDATES), ends))
        edges = edges if edges.size else held.edges
        self._ranked = edges[
            :, sample_of(edges.shape[1], np.clip(RANKED_SCORES // (2 * len(rivals)), *RANKED))
        ]
        self._rivals, self.noise = rivals, NOISE_PER_EDGE / self._ranked.shape[1] ** 0.5
        self._nodes = sorted_set(np.append(np.hstack([self._ranked, *self._contests])[:2], rivals))
        self.seen = wide_neighbourhood(source, torch.from_numpy(self._nodes))
        self._on_device = move(self.seen, device)
        baselines = [
            self._aucs(list(map(own.scores, self._contests)))
            for own in degree_baselines(self._roles).values()
        ]
        self._floors = (
            np.max([[_or_chance(auc), direction or 0] for auc, direction in baselines], axis=0)
            + LEAD
        )

    @torch.no_grad()
    def __call__(
        self, model: AutoEncoder, read: Tensor | None, untrained_auc: float = 0
    ) -> Validation:
        """Under the best blend within one step of the present one, or of the best for the AUCs."""
        decoder = model.eval().decoder
        assert isinstance(decoder, RelationalDecoder)
        z = torch.cat(model.parts(self._on_device, move(read, self._device)), dim=1).cpu()
        start = current_blend(decoder)

        whole = replace(decoder.scorer(z, self._roles, self._degrees), nodes=self._nodes)
        products = list(map(whole.part, decoder.columns))
        their_scores = [[part.scores(edges) for part in products] for edges in self._contests]

        @cache
        def parts(contrast: float) -> tuple[list[TripleScorer], list[np.ndarray]]:
            """A scorer for each part and one for the degrees, and their scores in the contests."""
            last = decoder.degree_coordinate(self._roles, self._degrees, 1, contrast)
            degrees = TripleScorer.of_degrees(whole.types, last)
            scores = zip(their_scores, map(degrees.scores, self._contests), strict=True)
            return [*products, degrees], [np.vstack(own) for own in scores]

        def weights(blend: list[float]) -> list[float]:
            return [*decoder.part_weights(blend), blend[1]]

        def judge(blend: list[float], mrr: float = 0) -> Validation:
            auc, direction = self._aucs([weights(blend) @ scores for scores in parts(blend[2])[1]])
            steering = _or_chance(auc)
            quality = steering / 2 + mrr**0.5
            if decoder.judges_direction:
                shortfall = float((self._floors - [steering, direction or 0]).clip(min=0).sum())
                quality = (
                    steering
                    + DIRECTION_WEIGHT * (direction or 0)
                    + MRR_WEIGHT * mrr**0.5
                    - shortfall
                )
            return Validation(auc, None, blend, quality, mrr, direction)

        if decoder.judges_direction:  # these two trade against each other
            tried = ([start[0], *both] for both in product(*decoder.blend_options[1:]))
            start = max(map(judge, tried), key=lambda found: found.quality).blend
        blends = [start]
        for place, options in enumerate(map(sorted, decoder.blend_options[:2])):
            now = options.index(start[place])
            near = sorted({*options[max(0, now - 1) : now + 2]} - {start[place]})
            blends += [[*start[:place], option, *start[place + 1 :]] for option in near]
        ranks = filtered_ranks(
            self._graph, self._ranked, parts(start[2])[0], list(map(weights, blends)), self._rivals
        )
        return max(
            map(judge, blends, (1 / ranks).mean(axis=(1, 2)).tolist()),
            key=lambda found: found.quality,
        )

    def _aucs(self, scores: list[np.ndarray]) -> tuple[float | None, float | None]:
        """Of existence and of direction."""
        existence, direction = (
            float(share_beaten(*within_relations(scores[pair], self._contests[pair])).mean())
            if all(map(len, scores[pair]))
            else None
            for pair in (slice(2), slice(2, 4))
        )
        return existence, direction


def _or_chance(auc: float | None) -> float:
    """For steering alone, where no pair can measure it."""
    return 0.5 if auc is None else auc
