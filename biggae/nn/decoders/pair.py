"""`--decoder pair`: the embeddings and the paths propose links, and a small network ranks them."""

from copy import copy, deepcopy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Side
from biggae.io.spill import chunks
from biggae.ops.compiled import compiled, compiles
from biggae.ops.paths import PER_END, WIDTH, Ends, Paths
from biggae.ops.search import InnerProduct, Known, Searchable, Top, Visitors
from biggae.ops.threads import in_threads
from biggae.ops.walks import END, read_only
from biggae.ops.words import COSINES, Words

HIDDEN = 64
BY_EMBEDDING, BY_PATHS = 64, 24  # candidates per asker; the second for each kind of path
ALL_RANKED_TO = 1024  # so few candidates need no shortlist
PAIRS_AT_ONCE = 1 << 16


class Ranker(nn.Module):
    """From a pair's features to its logit against a uniform non-edge."""

    scale: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        for name in ("scale", "centre", "spread"):
            self.register_buffer(name, torch.ones(width))
        self.linear = nn.Linear(width, 1)
        hidden = nn.Linear(width, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(HIDDEN, 1))

    def standardised(self, features: Tensor) -> Tensor:
        """Counts span many orders of magnitude, so a size past `scale` counts by its logarithm."""
        squeezed = features.abs().div_(self.scale).log1p_().copysign_(features)
        return squeezed.sub_(self.centre).div_(self.spread)

    def forward(self, standardised: Tensor) -> Tensor:
        return (self.linear(standardised) + self.layers(standardised)).squeeze(-1)


class Evidence(NamedTuple):
    """What is known of one end of a pair: a row per node, or per visitor."""

    parts: Tensor  # the encoder's, side by side and unweighted
    ends: Ends
    words: Words | None  # if the features are sparse


class PairDecoder(Searchable):
    def __init__(
        self,
        z: Tensor,
        parts: Tensor,
        widths: list[int],
        paths: Paths,
        words: Words | None,
        sides: list[Side],
        weights: dict[str, Tensor] | None,
    ) -> None:
        """Without `weights`, the ranker is yet to be trained."""
        self.retriever, self.parts, self.widths = InnerProduct(z), parts, widths
        self.paths, self.words, self._sides = paths, words, sides
        with torch.random.fork_rng([], enabled=weights is not None):
            self.ranker = Ranker(WIDTH + len(widths) + (COSINES if words else 0))
        if weights:
            self.ranker.load_state_dict(weights)
        self._visitors: Evidence | None = None
        self._popularity, self._all_ranked_to = 1.0, ALL_RANKED_TO

    def on(self, device: torch.device) -> "PairDecoder":
        """Paths are always counted on the host."""
        moved = copy(self)
        moved.retriever, moved.ranker = self.retriever.on(device), deepcopy(self.ranker).to(device)
        return moved

    def exhaustive(self) -> "PairDecoder":
        whole = copy(self)
        whole._all_ranked_to = len(self.parts)
        return whole

    @cached_property
    def _degree_term(self) -> np.ndarray:
        """The ranker has none, so this is the part of its logit that follows the log degree."""
        logs, rng = np.log1p(self.paths.graph.degrees, dtype=np.float32), np.random.default_rng(0)
        src, dst = (rng.integers(s.start, s.stop, 4000) for s in (self._sides[0], self._sides[-1]))
        both = logs[src] + logs[dst]
        slope = np.cov(both, self.pairs(src, dst))[0, 1] / max(both.var(), 1e-6)
        return np.float32(np.clip(slope, 0, 1)) * (logs - both.mean() / 2)

    def asked(self, popularity: np.ndarray | float, visitors: Visitors | None) -> "PairDecoder":
        asked = copy(self)
        asked.retriever = self.retriever.asked(popularity, visitors)
        if popularity != 1:
            asked._popularity, asked._degree_term = float(popularity), self._degree_term
        if visitors:
            given = visitors.edges, visitors.ids
            words = self.words.visitors(*given) if self.words else None
            asked._visitors = Evidence(visitors.parts, self.paths.visitors(*given), words)
        return asked

    def features(self, src: np.ndarray, dst: np.ndarray) -> Tensor:
        """The same for (a, b) and (b, a): the src side comes first, or else the lower degree."""
        (parts, ends, words), rows = self._askers(src)
        found = np.zeros((len(src), len(self.ranker.scale)), np.float32)
        self.paths.describe(ends, rows, dst, found)
        if words and self.words:
            words.compare(self.words, rows, dst, found[:, -COSINES:])
        if len(self._sides) == 2:
            swap = dst < self._sides[0].stop
        else:
            own, other = found[:, 0], found[:, PER_END]
            swap = (other < own) | ((other == own) & (dst < ends.ids[rows]))
        vectors = read_only(parts.numpy()), read_only(self.parts.numpy())
        bounds = np.cumsum([0, *self.widths])

        def finish(at: slice) -> None:
            _finish(*vectors, bounds, rows[at], dst[at], swap[at], found[at])

        in_threads(finish, len(src), 8192)
        return torch.from_numpy(found)

    @torch.no_grad()
    def pairs(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        scores = np.empty(len(src), np.float32)
        for part in chunks(len(src), PAIRS_AT_ONCE):
            features = self.features(src[part], dst[part]).to(self.ranker.scale.device)
            tiles = features.split(4096 if compiles(features) else PAIRS_AT_ONCE)  # for the cache
            scores[part] = torch.cat(
                [self.ranker(self.ranker.standardised(f)) for f in tiles]
            ).cpu()
        if self._popularity != 1:
            term = self._degree_term[dst] + (0 if self._visitors else self._degree_term[src])
            scores += (self._popularity - 1) * term
        return scores

    def matrix(self, askers: np.ndarray, candidates: np.ndarray) -> Tensor:
        scores = self.pairs(askers.repeat(len(candidates)), np.tile(candidates, len(askers)))
        return torch.from_numpy(scores).view(len(askers), len(candidates))

    def top(self, askers: np.ndarray, candidates: np.ndarray, known: Known, k: int) -> Top:
        k, parts = min(k, len(candidates)), []
        for asking in np.array_split(askers, 1 + len(askers) // 4096):
            found = self.retriever.top(
                asking, candidates, known, self.shortlist(k, len(candidates))
            )
            parts.append(self.rerank(asking, found, candidates, known, k))
        return Top(*map(np.vstack, zip(*parts, strict=True)))

    def shortlist(self, k: int, candidates: int) -> int:
        return (
            candidates
            if candidates <= self._all_ranked_to
            else min(max(BY_EMBEDDING, 2 * k), candidates)
        )

    def rerank(
        self, askers: np.ndarray, found: Top, candidates: np.ndarray, known: Known, k: int
    ) -> Top:
        nodes = self.with_proposals(askers, found, candidates, known)
        rows, columns = (nodes != END).nonzero()
        scores = np.full(nodes.shape, -np.inf, np.float32)
        scores[rows, columns] = self.pairs(askers[rows], nodes[rows, columns])
        best, places = (part.numpy() for part in torch.from_numpy(scores).topk(k))
        return Top(
            np.where(best > -np.inf, np.take_along_axis(nodes, places, 1), askers[:, None]), best
        )

    def with_proposals(
        self, askers: np.ndarray, found: Top, candidates: np.ndarray, known: Known
    ) -> np.ndarray:
        """A row per asker: the retrieved nodes and those that the paths propose, once, or END."""
        allowed = np.zeros(len(self.parts), bool)
        allowed[candidates] = True
        own, rows = self._askers(askers)
        barred = Adjacency.of(len(askers), *known(askers))
        proposed = self.paths.proposals(own.ends, rows, allowed, barred, BY_PATHS)
        nodes = np.sort(np.hstack([np.where(found.scores > -np.inf, found.nodes, END), proposed]))
        nodes[:, 1:][nodes[:, 1:] == nodes[:, :-1]] = END
        return nodes

    def _askers(self, askers: np.ndarray) -> tuple[Evidence, np.ndarray]:
        if self._visitors:
            return self._visitors, askers - len(self.parts)
        return Evidence(self.parts, self.paths.nodes, self.words), askers


@compiled
def _finish(
    first: np.ndarray,
    second: np.ndarray,
    bounds: np.ndarray,
    us: np.ndarray,
    vs: np.ndarray,
    swap: np.ndarray,
    into: np.ndarray,
) -> None:
    """Put the two ends in order, and add the inner product of each part."""
    for pair in range(len(us)):
        for a in range(PER_END * swap[pair]):
            into[pair, a], into[pair, PER_END + a] = into[pair, PER_END + a], into[pair, a]
        for part in range(len(bounds) - 1):
            u, v = first[us[pair], bounds[part] :], second[vs[pair], bounds[part] :]
            total = np.float32(0)
            for column in range(bounds[part + 1] - bounds[part]):
                total += u[column] * v[column]
            into[pair, WIDTH + part] = total
