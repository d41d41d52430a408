"""A graph's node types and edge types. A plain graph has one of each.

Messages and queries run both ways along an edge. So, as in a DGL graph with reverse edges, an edge
type that is not symmetric has two ids: an even `etype` from src to dst, and an odd one back.

In memory, edges are 3 × n arrays of src, dst and etype. On disk the third row is the edge type's
place in the schema, and is left out unless `has_etypes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from biggae.graph.ids import mix
from biggae.graph.pairs import pack_unordered, unpack

MAX_RELATIONS = 10_000
MAX_KEYS = 2**62  # nodes × nodes × etypes

Nodes = np.ndarray  # of node numbers
Etypes = Any  # one, or an array or a tensor of them
StoredEdges = np.ndarray | Sequence[np.ndarray]


@dataclass(frozen=True)
class NodeType:
    """Its nodes are numbered `start` to `stop - 1`."""

    name: str  # "node", or in a two-sided graph "src" and "dst"
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def nodes(self) -> np.ndarray:
        return np.arange(self.start, self.stop)

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        return (self.start <= nodes) & (nodes < self.stop)


class EdgeType(NamedTuple):
    relation: Any  # its value in the --relation column, or None
    src: NodeType
    dst: NodeType
    symmetric: bool


class Schema:
    def __init__(self, node_types: list[NodeType], edge_types: list[EdgeType]) -> None:
        self.node_types, self.edge_types = node_types, edge_types
        self.num_nodes, self.sizes = node_types[-1].stop, list(map(len, node_types))
        self.relations = [edge.relation for edge in edge_types if edge.relation is not None]
        # `prepare` gives all edge types the same ends.
        _, self.src, self.dst, self.symmetric = edge_types[0]
        self.num_etypes = len(edge_types) * (1 if self.symmetric else 2)
        self.bipartite = self.src != self.dst
        self.directed = not (self.symmetric or self.bipartite)
        self.has_etypes = self.directed or bool(self.relations)  # which its ends do not tell
        self.keeps_loops = self.directed and bool(self.relations)  # as knowledge graphs have them
        self.columns = ["src", "dst", "relation"] if self.has_etypes else ["src", "dst"]

    @classmethod
    def of(
        cls, sizes: dict[str, int], relations: Sequence[Any] = (), directed: bool = False
    ) -> Self:
        """With two node types, every edge runs from the first to the second."""
        stops = zip(sizes, accumulate(sizes.values()), strict=True)
        types = [NodeType(name, stop - sizes[name], stop) for name, stop in stops]
        ends, symmetric = (types[0], types[-1]), len(types) == 1 and not directed
        return cls(types, [EdgeType(name, *ends, symmetric) for name in relations or [None]])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """From the manifest of a GRAPH, a RUN or a MODEL."""
        return cls.of(stored["sides"], stored.get("relations", []), stored.get("directed", False))

    def as_json(self) -> dict[str, Any]:
        sizes = {ntype.name: len(ntype) for ntype in self.node_types}
        return {"sides": sizes, "directed": self.directed, "relations": self.relations}

    def etype(self, edge_types: Any, end: int = 0) -> Etypes:
        """Of edge types by their places, as they leave their src (end 0) or their dst (end 1)."""
        return edge_types if self.symmetric else 2 * edge_types + end

    def edge_type(self, etypes: Etypes) -> Any:
        return etypes if self.symmetric else etypes // 2

    def reverse(self, etypes: Etypes) -> Etypes:
        return etypes ^ int(not self.symmetric)

    def is_reverse(self, etypes: Etypes) -> Any:
        return self.reverse(etypes) < etypes

    def ends(self, etype: int) -> tuple[NodeType, NodeType]:
        """The type of its queries, and of their candidates."""
        _, src, dst, _ = self.edge_types[self.edge_type(etype)]
        return (dst, src) if self.is_reverse(etype) else (src, dst)

    def reversed(self, edges: np.ndarray) -> np.ndarray:
        """The same edges, as their other ends see them."""
        return np.stack([edges[1], edges[0], self.reverse(edges[2])])

    def loaded(self, stored: StoredEdges) -> np.ndarray:
        etypes = self.etype(stored[2]) if self.has_etypes else np.zeros_like(stored[0])
        return np.stack([stored[0], stored[1], etypes]).astype(np.int64, copy=False)

    def stored(self, edges: np.ndarray) -> np.ndarray:
        return np.stack([edges[0], edges[1], self.edge_type(edges[2])][: len(self.columns)])

    def are_edges(self, edges: StoredEdges) -> np.ndarray:
        return (edges[0] != edges[1]) | self.keeps_loops

    def pack(self, stored: StoredEdges) -> np.ndarray:
        """A key per edge, which sorts by src, dst and edge type."""
        if not self.has_etypes:
            return pack_unordered(stored[0], stored[1])
        src, dst, edge_types = stored
        if self.symmetric:
            src, dst = np.minimum(src, dst), np.maximum(src, dst)
        return (src.astype(np.int64) * self.num_nodes + dst) * len(self.edge_types) + edge_types

    def unpack(self, keys: np.ndarray) -> np.ndarray:
        if not self.has_etypes:
            return np.stack(unpack(keys))
        pairs, edge_types = np.divmod(keys, len(self.edge_types))
        return np.stack([*np.divmod(pairs, self.num_nodes), edge_types])

    def hashes(
        self, stored: np.ndarray, of_nodes: np.ndarray, of_relations: np.ndarray
    ) -> np.ndarray:
        """A hash per edge, from those of its parts. Stored splits depend on it."""
        src, dst = of_nodes[stored[0]], of_nodes[stored[1]]
        both = src + (mix(dst) if self.directed else dst)
        return both + mix(of_relations[stored[2]]) if self.relations else both
