"""`--decoder pair`: the embeddings and the paths propose links, and a small network ranks them."""

from copy import copy, deepcopy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, Arrays, EtypeDegrees, Etypes, Nodes, Schema
from biggae.io.spill import chunks
from biggae.kernels import as_tensor, in_threads
from biggae.kernels.compiled import Array, compiled, compiles
from biggae.rerank.network import Ranker
from biggae.rerank.past import PER_WAY, PROPOSED, Past, Pasts
from biggae.rerank.paths import PER_END, WIDTH, Ends, Paths
from biggae.rerank.walks import END, read_only
from biggae.rerank.words import COSINES, Words
from biggae.scoring import (
    EmbeddingScorer,
    Excluded,
    Histories,
    ModelScorer,
    Top,
    prefixed,
    unprefixed,
)

BY_EMBEDDING, BY_PATHS = 64, 24  # candidates per query; the second for each kind of path
ALL_RANKED_TO = 1024  # so few candidates need no shortlist
PAIRS_AT_ONCE = 1 << 16
OF_ETYPES = 7


class Evidence(NamedTuple):
    """What is known of one end of a pair: a row per node, or per history."""

    parts: Tensor  # the encoder's, side by side and unweighted
    ends: Ends
    words: Words | None  # if the features are sparse
    degrees: EtypeDegrees | None  # if edges have etypes
    scorer: EmbeddingScorer  # the first stage, as trained
    pasts: Pasts | None  # if it was trained in the order of time


class PairScorer(ModelScorer):
    costly = True

    def __init__(
        self,
        schema: Schema,
        nodes: Evidence,
        widths: list[int],
        paths: Paths,
        weights: dict[str, Tensor] | None,
        past: Past | None = None,
    ) -> None:
        """Without `weights`, the ranker is yet to be trained."""
        self.parts, _, self.words, _, self.first_stage, _ = self._nodes = self._queries = nodes
        self.schema, self.paths, self._bounds = schema, paths, np.cumsum([0, *widths])
        self._first_query, self._popularity, self._all_ranked_to = 0, 1.0, ALL_RANKED_TO
        # Its columns are the paths', each part's inner product, the words', the etypes' and the
        # past's.
        self._typed = WIDTH + len(widths) + (COSINES if self.words else 0)
        self.past, self._timed = past, self._typed + OF_ETYPES * schema.has_etypes
        self.most_listed = BY_EMBEDDING + 2 * BY_PATHS + PROPOSED * bool(past)
        with torch.random.fork_rng([], enabled=weights is not None):
            self.ranker = Ranker(self._timed + 2 * PER_WAY * bool(past))
        if weights:
            self.ranker.load_state_dict(weights)

    @classmethod
    def from_arrays(
        cls,
        arrays: Arrays,
        first: EmbeddingScorer,
        schema: Schema,
        known: Adjacency,
        widths: list[int],
    ) -> Self:
        weights = {name: as_tensor(array) for name, array in unprefixed("ranker", arrays).items()}
        paths = Paths(known.untyped(), unprefixed("paths", arrays))
        words = Words(**found) if (found := unprefixed("words", arrays)) else None
        past = Past(known, found) if (found := unprefixed("past", arrays)) else None
        evidence = paths.nodes, words, first.etype_degrees, first, past.nodes if past else None
        nodes = Evidence(as_tensor(arrays["parts"]), *evidence)
        return cls(schema, nodes, widths, paths, weights, past)

    def arrays(self) -> dict[str, Any]:
        found = self.first_stage.arrays() | prefixed("paths", self.paths.arrays)
        found["parts"] = self.parts
        found |= prefixed("words", self.words._asdict() if self.words else {})
        found |= prefixed("past", self.past.arrays if self.past else {})
        return found | prefixed("ranker", self.ranker.state_dict())

    def on(self, device: torch.device) -> Self:
        """Paths are always counted on the host."""
        moved = copy(self)
        moved.first_stage = self.first_stage.on(device)
        moved.ranker = deepcopy(self.ranker).to(device)
        return moved

    def exhaustive(self) -> Self:
        whole = copy(self)
        whole._all_ranked_to = len(self.parts)
        return whole

    def adjusted(self, etype: int, popularity: Any, histories: Histories | None) -> Self:
        changed = copy(self)
        changed.first_stage = self.first_stage.adjusted(etype, popularity, histories)
        if popularity != 1:
            changed._popularity, changed._degree_term = float(popularity), self._degree_term
        if histories:
            rows = histories.edges.untyped(histories.ids), histories.ids
            words = self.words.of_histories(*rows) if self.words else None
            scorer = self.first_stage.adjusted(etype, 1, histories)
            degrees = self._nodes.degrees and EtypeDegrees.of(self.schema, histories.edges)
            ends, changed._first_query = self.paths.of_histories(*rows), len(self.parts)
            events = histories.events
            pasts = (
                self.past.of_histories(histories.edges, events) if self.past and events else None
            )
            changed._queries = Evidence(histories.parts, ends, words, degrees, scorer, pasts)
        return changed

    @cached_property
    def _degree_term(self) -> np.ndarray:
        """The ranker has none, so this is the part of its logit that follows the log degree."""
        logs, rng = np.log1p(self.paths.graph.degrees, dtype=np.float32), np.random.default_rng(0)
        etype = self.schema.etype(self.schema.targets[0])
        src, dst = (rng.integers(end.start, end.stop, 4000) for end in self.schema.ends(etype))
        both = logs[src] + logs[dst]
        slope = np.cov(both, self.pairs(src, dst, etype))[0, 1] / max(both.var(), 1e-6)
        return np.float32(np.clip(slope, 0, 1)) * (logs - both.mean() / 2)

    def features(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> Tensor:
        """The same from either end of an edge: its src comes first, or else the lower degree."""
        (parts, ends, words, degrees, scorer, pasts), rows = self._queries, src - self._first_query
        schema, etypes = self.schema, np.broadcast_to(etypes, len(src))
        found = np.zeros((len(src), len(self.ranker.scale)), np.float32)
        self.paths.describe(ends, rows, dst, found)
        if words and self.words:
            words.compare(self.words, rows, dst, found[:, self._typed - COSINES :])
        first, second = found[:, 0], found[:, PER_END]
        by_degree = (second < first) | ((second == first) & (dst < ends.ids[rows]))
        by_end = schema.src.holds(dst) if schema.bipartite else schema.is_reverse(etypes)
        swap = np.where(schema.is_symmetric(etypes), by_degree, by_end)
        if degrees and (of_nodes := self._nodes.degrees):
            back = schema.reverse(etypes)
            counts = [degrees(rows, etypes), degrees(rows, back)]
            counts += [of_nodes(dst, back), of_nodes(dst, etypes)]
            found[:, self._typed : self._timed] = np.column_stack([
                *np.where(swap, counts[2:] + counts[:2], counts),
                degrees.adjacency.contains(rows, dst, back) & schema.is_directed(etypes),
                Adjacency(*ends.edges[:2], ends.edges.strength).contains(rows, dst),  # by any etype
                (scorer.pairs(src, dst, etypes) - self._nodes.scorer.offset) / 10,
            ])  # fmt: skip
        if pasts and self.past:
            asked, ways = np.stack([rows, ends.ids[rows], dst]), [etypes, schema.reverse(etypes)]
            found[:, self._timed :] = self.past.describe(pasts, asked, np.stack(ways), swap)
        vectors = read_only(parts.numpy()), read_only(self.parts.numpy())

        def finish(at: slice) -> None:
            _finish(*vectors, self._bounds, rows[at], dst[at], swap[at], found[at])

        in_threads(finish, len(src), 8192)
        return torch.from_numpy(found)

    @torch.no_grad()
    def pairs(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        scores, etypes = np.empty(len(src), np.float32), np.broadcast_to(etypes, len(src))
        for part in chunks(len(src), PAIRS_AT_ONCE):
            features = self.features(src[part], dst[part], etypes[part])
            features = features.to(self.ranker.scale.device)
            tiles = features.split(4096 if compiles(features) else PAIRS_AT_ONCE)  # for the cache
            scores[part] = torch.cat(
                [self.ranker(self.ranker.standardised(f)) for f in tiles]
            ).cpu()
        if self._popularity != 1:
            term = self._degree_term[dst] + (0 if self._first_query else self._degree_term[src])
            scores += (self._popularity - 1) * term
        return scores

    def top(
        self, queries: Nodes, candidates: Nodes, excluded: Excluded, k: int, etypes: Etypes = 0
    ) -> Top:
        k, etypes, lists = min(k, len(candidates)), np.broadcast_to(etypes, len(queries)), []
        for part in np.array_split(np.arange(len(queries)), 1 + len(queries) // 4096):
            search = queries[part], candidates, excluded
            found = self.first_stage.top(*search, self.shortlist(k, len(candidates)), etypes[part])
            lists.append(self.rerank(found, *search, k, etypes[part]))
        return Top(*map(np.vstack, zip(*lists, strict=True)))

    def shortlist(self, k: int, candidates: int) -> int:
        wanted = candidates if candidates <= self._all_ranked_to else max(BY_EMBEDDING, 2 * k)
        return min(wanted, candidates)

    def rerank(
        self,
        found: Top,
        queries: Nodes,
        candidates: Nodes,
        excluded: Excluded,
        k: int,
        etypes: Etypes = 0,
    ) -> Top:
        nodes = self.with_proposals(found, queries, candidates, excluded(queries, etypes))
        (rows, columns), etypes = (nodes != END).nonzero(), np.broadcast_to(etypes, len(queries))
        scores = np.full(nodes.shape, -np.inf, np.float32)
        scores[rows, columns] = self.pairs(queries[rows], nodes[rows, columns], etypes[rows])
        best, places = (part.numpy() for part in torch.from_numpy(scores).topk(k))
        nodes = np.take_along_axis(nodes, places, 1)
        return Top(np.where(best > -np.inf, nodes, queries[:, None]), best)

    def with_proposals(
        self, found: Top, queries: Nodes, candidates: Nodes, excluded: tuple[np.ndarray, np.ndarray]
    ) -> np.ndarray:
        """A row per query: the retrieved nodes and those that the paths propose, once, or END."""
        allowed = np.zeros(len(self.parts), bool)
        allowed[candidates] = True
        rows, skipped = queries - self._first_query, Adjacency.of(len(queries), *excluded)
        proposed = self.paths.proposals(self._queries.ends, rows, allowed, skipped, BY_PATHS)
        if self.past and (pasts := self._queries.pasts):
            more = self.past.proposals(pasts, rows)
            owners, nodes = (real := more != END).nonzero()[0], more[more != END]
            offered = allowed[nodes] & ~skipped.contains(owners, nodes)
            more[real] = np.where(
                offered & (nodes != self._queries.ends.ids[rows[owners]]), nodes, END
            )
            proposed = np.hstack([proposed, more])
        nodes = np.sort(np.hstack([np.where(found.scores > -np.inf, found.nodes, END), proposed]))
        nodes[:, 1:][nodes[:, 1:] == nodes[:, :-1]] = END
        return nodes


@compiled
def _finish(
    first: Array, second: Array, bounds: Array, us: Array, vs: Array, swap: Array, into: Array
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
