"""Which pairs are held out, and the non-edges that they are judged against."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from biggae.graph.candidates import are_together
from biggae.graph.ids import mix
from biggae.graph.pairs import locate, pack, pack_unordered, sorted_set
from biggae.graph.schema import Schema
from biggae.io.spill import chunks

DEFAULT_SHARES = {"val": 0.05, "test": 0.10}
DEFAULT_CAP = 20_000
CANDIDATES = 1000


class Hashing(NamedTuple):
    """A split follows the ids, whatever other rows the file has."""

    nodes: np.ndarray
    relations: np.ndarray
    schema: Schema

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        return mix(self.schema.hashes(self.schema.unpack(keys), self.nodes, self.relations))


def are_eligible(schema: Schema, keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Whether an edge could be an answer: it is of a target, and within a group."""
    found = np.empty(len(keys), bool)
    for part in chunks(len(keys)):
        src, dst, etypes = schema.loaded(schema.unpack(keys[part]))
        found[part] = schema.is_target(etypes) & (
            groups is None or are_together(groups[src], groups[dst])
        )
    return found


def split_size(split: str, share: float | None, edges: int) -> int:
    if share is None:
        return min(round(DEFAULT_SHARES[split] * edges), DEFAULT_CAP)
    return round(share * edges)


def first_to_hold_out(
    pairs: dict[str, np.ndarray], hashing: Hashing, count: int, taken: np.ndarray
) -> np.ndarray:
    """Positions of the `count` newest pairs, or those of smallest hash, outside `taken`.

    If the pairs have a column `eligible`, only those count.
    """
    positions, hashes = np.empty(0, np.int64), np.empty(0, np.uint64)
    if not count:
        return positions
    times, wanted = pairs.get("time"), count + len(taken)
    for part in chunks(len(pairs["key"])):
        chosen = pairs["eligible"][part] if "eligible" in pairs else slice(None)
        positions = np.concatenate([positions, np.arange(part.start, part.stop)[chosen]])
        hashes = np.concatenate([hashes, hashing(pairs["key"][part][chosen])])
        if len(positions) > 2 * wanted:
            priority = hashes if times is None else -times[positions]
            kept = priority <= np.partition(priority, wanted)[wanted]
            positions, hashes = positions[kept], hashes[kept]
    order = np.argsort(hashes) if times is None else np.lexsort([hashes, -times[positions]])
    positions = positions[order]
    return positions[~np.isin(positions, taken)][:count]


def first_of_each_source(
    pairs: dict[str, np.ndarray], hashing: Hashing, count: int, taken: np.ndarray
) -> np.ndarray:
    """As `first_to_hold_out`, but every source gives the same share, and keeps an edge."""
    if not count:
        return np.empty(0, np.int64)
    positions = np.delete(np.arange(len(pairs["key"])), taken)
    positions = positions[pairs["eligible"][positions]] if "eligible" in pairs else positions
    sources = pairs["source"][positions]
    newest = [-pairs["time"][positions]] if "time" in pairs else []
    order = np.lexsort([hashing(pairs["key"][positions]), *newest, sources])
    positions, sources = positions[order], sources[order]
    ranks = np.arange(len(sources)) - sources.searchsorted(sources)
    sizes = np.bincount(sources)[sources]
    # The offset rounds a source's share up or down at random, so that small ones take part too.
    shares = (ranks + mix(hashing.nodes[sources]) / 2**64) / sizes
    spare = np.flatnonzero(ranks < sizes - 1)
    return positions[spare[np.argsort(shares[spare], kind="stable")[:count]]]


def draw_non_edges(
    count: int, sizes: Sequence[int], excluded: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Keys of distinct uniform pairs outside the sorted keys in `excluded`.

    There are fewer than `count` only when a nearly complete graph has no more.
    """

    def allowed(keys: np.ndarray) -> np.ndarray:
        for known in excluded:
            keys = keys[locate(known, keys) < 0]
        return keys

    two_sided = len(sizes) == 2
    offset = sizes[0] if two_sided else 0
    possible = sizes[0] * sizes[1] if two_sided else sizes[0] * (sizes[0] - 1) // 2
    if possible <= 2 * (count + sum(map(len, excluded))):  # so listing them all costs O(edges)
        src, dst = np.indices(sizes).reshape(2, -1) if two_sided else np.triu_indices(sizes[0], 1)
        return rng.permutation(allowed(pack(src, dst + offset)))[:count]
    found = np.empty(0, np.int64)
    while len(found) < count:
        src = rng.integers(sizes[0], size=2 * count)
        dst = rng.integers(sizes[-1], size=2 * count) + offset
        found = allowed(sorted_set(np.concatenate([found, pack_unordered(src, dst)[src != dst]])))
    return rng.permutation(found)[:count]


def draw_candidates(sizes: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """The fixed nodes that MRR ranks against: from the dst side, if there are two."""
    chosen = rng.choice(sizes[-1], min(CANDIDATES, sizes[-1]), replace=False)
    return np.sort(chosen) + sum(sizes[:-1])
