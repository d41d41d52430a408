"""Each node's degree under each etype, and so which nodes an edge type can join."""

from functools import cached_property
from typing import Self

import numpy as np

from biggae.graph.adjacency import Adjacency, ranges
from biggae.graph.candidates import Candidates
from biggae.graph.derived import Arrays
from biggae.graph.pairs import locate
from biggae.graph.schema import Etypes, Schema
from biggae.io.spill import chunks

DRAWS = 16  # tries for a non-edge, before a nearly complete relation is left with fewer


class EtypeDegrees:
    """A sparse nodes × etypes matrix. An etype's members are the nodes that have an edge of it."""

    def __init__(self, schema: Schema, adjacency: Adjacency, arrays: Arrays) -> None:
        self.schema, self.adjacency, self.arrays = schema, adjacency, arrays
        self.keys, self.counts = arrays["keys"], arrays["counts"]  # by node × etypes + etype
        self.offsets, self._members = arrays["offsets"], arrays["members"]  # by etype

    @classmethod
    def of(cls, schema: Schema, adjacency: Adjacency) -> Self:
        parts, stored = [], adjacency.etypes
        for part in chunks(adjacency.num_nodes, 1 << 16):
            rows, eids = adjacency.eids(np.arange(part.start, part.stop))
            nodes = rows + part.start
            etypes = nodes >= schema.src.stop if stored is None else stored[eids]
            keys = nodes * schema.num_etypes + etypes
            firsts = np.flatnonzero(np.diff(keys, prepend=-1))
            parts.append((keys[firsts], np.diff(firsts, append=len(keys)).astype(np.float32)))
        keys, counts = map(np.concatenate, zip(*parts, strict=True))
        nodes, etypes = np.divmod(keys, schema.num_etypes)
        offsets = np.append(0, np.bincount(etypes, minlength=schema.num_etypes).cumsum())
        order = np.argsort(etypes.astype(np.uint16), kind="stable")
        by_etype = {"members": nodes[order], "member_counts": counts[order], "offsets": offsets}
        return cls(schema, adjacency, {"keys": keys, "counts": counts} | by_etype)

    def __call__(self, nodes: np.ndarray, etypes: Etypes) -> np.ndarray:
        if np.ndim(etypes) == 0 and nodes.size and np.ptp(nodes) < 4 * nodes.size:  # no search each
            first, (start, stop) = nodes.min(), self.offsets[etypes : etypes + 2]
            near = slice(*start + self._members[start:stop].searchsorted([first, nodes.max() + 1]))
            counts = np.zeros(np.ptp(nodes) + 1, np.float32)
            counts[self._members[near] - first] = self.arrays["member_counts"][near]
            return counts[nodes - first]
        keys, places = nodes * self.schema.num_etypes + etypes, self.firsts[nodes]
        for step in 1 << np.arange(self.depth)[::-1]:
            places = places + step * (self.keys.take(places + step, mode="clip") <= keys)
        places = places.clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.counts[places], 0)

    @cached_property
    def firsts(self) -> np.ndarray:
        """Where each node's keys begin. A search among those alone stays within the cache."""
        return self.keys.searchsorted(np.arange(self.schema.num_nodes + 1) * self.schema.num_etypes)

    @cached_property
    def depth(self) -> int:
        """Of that search."""
        return int(np.diff(self.firsts).max() - 1).bit_length()

    def cells(self, etypes: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where sorted etypes × nodes, flattened, is not 0, and the degrees there."""
        width = self.schema.num_etypes
        starts, stops = self.firsts[nodes], self.firsts[nodes + 1]
        columns, places = ranges(starts, stops - starts)
        rows = locate(etypes, self.keys[places] % width)
        return (rows * len(nodes) + columns)[rows >= 0], self.counts[places[rows >= 0]]

    def draw_members(self, etypes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A uniform member of each etype. It must have one."""
        return self._members[rng.integers(self.offsets[etypes], self.offsets[etypes + 1])]

    def are_warm(self, edges: np.ndarray) -> np.ndarray:
        """Whether both ends have an edge: with relations, one that puts them at that end of it."""
        if not self.schema.relations:
            return self.adjacency.degrees_of(edges[:2]).min(axis=0) > 0
        return (self(edges[0], edges[2]) > 0) & (self(edges[1], self.schema.reverse(edges[2])) > 0)

    def non_edges(
        self,
        edges: np.ndarray,
        known: Adjacency,
        rng: np.random.Generator,
        groups: np.ndarray | None = None,
    ) -> np.ndarray:
        """For each warm edge, one of its type between uniform nodes that are as warm.

        With `groups`, they are of that edge's group.
        """
        drawn, schema = edges[:, self.are_warm(edges)], self.schema
        if groups is not None:
            return self._non_edges_within(drawn, known, rng, groups)
        warm = [self.adjacency.warm_nodes(ntype) for ntype in (schema.src, schema.dst)]
        wrong = np.arange(drawn.shape[1])
        for _ in range(DRAWS):
            for end, etypes in enumerate([drawn[2, wrong], schema.reverse(drawn[2, wrong])]):
                if schema.relations:
                    drawn[end, wrong] = self.draw_members(etypes, rng)
                else:
                    drawn[end, wrong] = rng.choice(warm[end], len(wrong))
            wrong = wrong[known.contains(*drawn[:, wrong]) | (drawn[0, wrong] == drawn[1, wrong])]
        return np.delete(drawn, wrong, axis=1)

    def _non_edges_within(
        self, edges: np.ndarray, known: Adjacency, rng: np.random.Generator, groups: np.ndarray
    ) -> np.ndarray:
        warm = Candidates(self.schema, np.flatnonzero(self.adjacency.degrees), groups)
        drawn, wrong = edges.copy(), np.arange(edges.shape[1])
        for _ in range(4 * DRAWS):  # more, since a warm node may be no member
            src, dst, etypes = edges[:, wrong]
            drawn[0, wrong] = warm.draw(dst, self.schema.reverse(etypes), rng)
            drawn[1, wrong] = warm.draw(src, etypes, rng)
            tried = drawn[:, wrong]
            fits = self.are_warm(tried) & warm.allows(*tried) & (tried[0] != tried[1])
            wrong = wrong[~fits | known.contains(*tried)]
        return np.delete(drawn, wrong, axis=1)
