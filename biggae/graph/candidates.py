"""Which nodes may answer a query: those of the type that its etype leads to, and of its group."""

from collections.abc import Iterator

import numpy as np

from biggae.graph.pairs import pack, sorted_set, unpack
from biggae.graph.schema import Etypes, Nodes, Schema

SHARED = -1  # the group of a node type that has no column for --within. It is part of all groups


def are_together(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of the groups of two nodes."""
    return (first == second) | (first == SHARED) | (second == SHARED)


class Candidates:
    def __init__(self, schema: Schema, nodes: Nodes, groups: np.ndarray | None = None) -> None:
        """Among these sorted nodes. `groups` has that of every node, and of any later query."""
        self.schema, self.nodes, self.groups = schema, nodes, groups
        self._ordered, self._bounds = nodes, nodes.searchsorted(schema.starts)
        if groups is not None:
            keys = pack(schema.ntypes_of(nodes), groups[nodes] + 1)
            order = np.argsort(keys, kind="stable")
            self._ordered, self._keys = nodes[order], keys[order]

    def among(self, nodes: Nodes) -> "Candidates":
        return Candidates(self.schema, nodes, self.groups)

    def by_group(self) -> tuple[Nodes, np.ndarray]:
        """Its nodes, and their sorted keys: the type's place, packed with the group plus 1."""
        return self._ordered, self._keys

    def allows(self, queries: Nodes, nodes: Nodes, etypes: Etypes) -> np.ndarray:
        """By type and group alone, whether or not they are among its nodes."""
        allowed = self.schema.ntypes_of(nodes) == self.schema.far_types[etypes]
        if self.groups is None:
            return allowed
        return allowed & are_together(self.groups[queries], self.groups[nodes])

    def counts(self, queries: Nodes, etypes: Etypes) -> np.ndarray:
        starts, stops = self._spans(queries, etypes)
        return stops - starts

    def draw(self, queries: Nodes, etypes: Etypes, rng: np.random.Generator) -> Nodes:
        """A uniform one for each query, or the query itself if it has none."""
        starts, stops = self._spans(queries, etypes)
        drawn, some = queries.copy(), starts < stops
        drawn[some] = self._ordered[rng.integers(starts[some], stops[some])]
        return drawn

    def blocks(self, queries: Nodes, etypes: Etypes) -> Iterator[tuple[np.ndarray, Nodes]]:
        """The places of queries that have the same candidates, if any, and those in order."""
        order = np.argsort(spans := pack(*self._spans(queries, etypes)), kind="stable")
        distinct, firsts = np.unique(spans[order], return_index=True)
        for start, stop, places in zip(*unpack(distinct), np.split(order, firsts)[1:], strict=True):
            if len(nodes := self._ordered[start:stop]):
                yield places, nodes if self.groups is None else np.sort(nodes)

    def of(self, queries: Nodes, etypes: Etypes) -> Nodes:
        """All that some query has."""
        found = [nodes for _, nodes in self.blocks(queries, etypes)]
        return found[0] if len(found) == 1 else sorted_set(np.hstack([queries[:0], *found]))

    def _spans(self, queries: Nodes, etypes: Etypes) -> tuple[np.ndarray, np.ndarray]:
        ntypes = np.broadcast_to(self.schema.far_types[etypes], len(queries))
        starts, stops = self._bounds[ntypes], self._bounds[ntypes + 1]
        if self.groups is None:
            return starts, stops
        own, divided = self.groups[queries], starts < stops
        divided[divided] = self.groups[self._ordered[starts[divided]]] != SHARED
        divided &= own != SHARED
        keys = pack(ntypes[divided], own[divided] + 1)
        starts[divided], stops[divided] = self._keys.searchsorted([keys, keys + 1])
        return starts, stops


def by_group(
    groups: np.ndarray, queries: Nodes, nodes: Nodes
) -> Iterator[tuple[np.ndarray, Nodes]]:
    """`Candidates.blocks`, for sorted nodes that are all of one type."""
    return Candidates(Schema.of({"node": len(groups)}), nodes, groups).blocks(queries, 0)
