"""Held-out edges as a retrieval task."""

from functools import cached_property

import numpy as np

from biggae.graph import Adjacency, Etypes, Nodes, Schema, locate, pack, sorted_set, unpack


class Targets:
    """A query is a node and an etype. Across two node types the src asks, and else both ends."""

    def __init__(
        self,
        schema: Schema,
        edges: np.ndarray,
        findable: np.ndarray | None = None,
        src_asks: bool = False,
    ) -> None:
        """`findable` says of each node whether it may be a target. If `src_asks`, it does alone."""
        both_ask = edges[:, ~(schema.is_across(edges[2]) | src_asks)]
        edges = np.hstack([edges, schema.reversed(both_ask)])
        src, dst, etypes = edges if findable is None else edges[:, findable[edges[1]]]
        self._queries, numbers = np.unique(pack(etypes, src), return_inverse=True)
        self._keys = sorted_set(pack(numbers, dst))
        self.etypes, self.nodes = unpack(self._queries)
        self.counts = np.bincount(self._keys >> 32)

    def __len__(self) -> int:
        return len(self.nodes)

    def by_etype(self, queries: Nodes) -> np.ndarray:
        """Numbers of queries, in the order that scorers are quickest in."""
        return queries[np.argsort(self.etypes[queries], kind="stable")]

    def of(self, queries: Nodes) -> tuple[np.ndarray, Nodes]:
        """Every target of these queries, after the position of its query."""
        return self._by_query.neighbours(queries)

    @cached_property
    def _by_query(self) -> Adjacency:
        return Adjacency.of(len(self), *unpack(self._keys))

    def hits(self, queries: Nodes, listed: np.ndarray) -> np.ndarray:
        """Which nodes of each query's list are its targets."""
        keys = pack(queries.repeat(listed.shape[1]), listed.ravel())
        return (locate(self._keys, keys) >= 0).reshape(listed.shape)

    def contains(self, src: Nodes, dst: Nodes, etypes: Etypes = 0) -> np.ndarray:
        queries = locate(self._queries, pack(np.broadcast_to(etypes, len(src)), src))
        return self.hits(queries, dst[:, None])[:, 0]
