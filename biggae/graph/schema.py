"""A graph's node types and edge types. A plain graph has one of each.

Messages and queries run both ways along an edge. So, as in a DGL graph with reverse edges, an edge
type that is not symmetric has two ids: an even `etype` from src to dst, and an odd one back. If
only some are symmetric, they come last, and leave their odd id unused.

In memory, edges are 3 × n arrays of src, dst and etype. On disk the third row is the edge type's
place in the schema, and is left out unless `has_etypes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from biggae.graph.ids import hash_ids, mix
from biggae.graph.pairs import pack_unordered, unpack

MAX_RELATIONS, MAX_NODE_TYPES = 10_000, 1000
MAX_KEYS = 2**62  # nodes × nodes × etypes
STEMS = r"(node|src|dst|type\d+)"

Nodes = np.ndarray  # of node numbers
Etypes = Any  # one, or an array or a tensor of them
StoredEdges = np.ndarray | Sequence[np.ndarray]


@dataclass(frozen=True)
class NodeType:
    """Its nodes are numbered `start` to `stop - 1`."""

    name: str  # the user's, or else "node", or in a two-sided graph "src" and "dst"
    start: int
    stop: int
    stem: str = ""  # in the names of its files, where a user's text has no place

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def nodes(self) -> np.ndarray:
        return np.arange(self.start, self.stop)

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        return (self.start <= nodes) & (nodes < self.stop)


class EdgeType(NamedTuple):
    relation: Any  # its name, or None
    src: NodeType
    dst: NodeType
    symmetric: bool
    target: bool = True  # or else context, which is never held out

    @property
    def directed(self) -> bool:
        """Whether an edge has an opposite that it could be taken for."""
        return self.src == self.dst and not self.symmetric


class Triplet(NamedTuple):
    """An edge type by its names, in DGL's order. None is one that is not known."""

    src: Any = None
    relation: Any = None
    dst: Any = None

    def reversed(self) -> "Triplet":
        return Triplet(self.dst, self.relation, self.src)


class Schema:
    def __init__(
        self, node_types: list[NodeType], edge_types: list[EdgeType], has_ntypes: bool = False
    ) -> None:
        """`has_ntypes` if the user named the node types. Else all edge types have the same ends."""
        self.node_types, self.edge_types, self.has_ntypes = node_types, edge_types, has_ntypes
        self.num_nodes, self.sizes = node_types[-1].stop, list(map(len, node_types))
        self.relations = [edge.relation for edge in edge_types if edge.relation is not None]
        self.targets = [place for place, edge in enumerate(edge_types) if edge.target]
        _, self.src, self.dst, *_ = edge_types[self.targets[0]]
        self._is_directed = np.array([edge.directed for edge in edge_types])
        self.paired = 2 * sum(not edge.symmetric for edge in edge_types)  # etypes with a reverse
        self.symmetric, self.directed = not self.paired, bool(self._is_directed.any())
        self.num_etypes = len(edge_types) * (1 if self.symmetric else 2)
        self.bipartite = self.src != self.dst and not has_ntypes
        self.has_etypes = self.directed or bool(self.relations)  # which its ends do not tell
        # As knowledge graphs have them.
        self.keeps_loops = self.directed and bool(self.relations) and not has_ntypes
        self.columns = ["src", "dst", "relation"] if self.has_etypes else ["src", "dst"]
        self.starts = np.array([*(ntype.start for ntype in node_types), self.num_nodes])
        far = [self.ends(etype)[1].start for etype in range(self.num_etypes)]
        self.far_types = self.ntypes_of(np.array(far))  # that each etype leads to

    @classmethod
    def of(
        cls, sizes: dict[str, int], relations: Sequence[Any] = (), directed: bool = False
    ) -> Self:
        """With two node types, every edge runs from the first to the second."""
        types = _node_types(sizes, list(sizes))
        ends, symmetric = (types[0], types[-1]), len(types) == 1 and not directed
        return cls(types, [EdgeType(name, *ends, symmetric) for name in relations or [None]])

    @classmethod
    def with_ntypes(cls, sizes: dict[str, int], edge_types: list[dict[str, Any]]) -> Self:
        """`edge_types` have the fields of `EdgeType`, with the ends by name."""
        types = _node_types(sizes, [f"type{number}" for number in range(len(sizes))])
        named = dict(zip(sizes, types, strict=True))
        edges = [
            EdgeType(**e)._replace(src=named[e["src"]], dst=named[e["dst"]]) for e in edge_types
        ]
        return cls(types, sorted(edges, key=lambda e: (e.symmetric, e.relation)), has_ntypes=True)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """From the manifest of a GRAPH, a RUN or a MODEL."""
        if "edge_types" in stored:
            return cls.with_ntypes(stored["sides"], stored["edge_types"])
        return cls.of(stored["sides"], stored.get("relations", []), stored.get("directed", False))

    def as_json(self) -> dict[str, Any]:
        sizes = {ntype.name: len(ntype) for ntype in self.node_types}
        found = {"sides": sizes, "directed": self.directed, "relations": self.relations}
        edges = [e._asdict() | {"src": e.src.name, "dst": e.dst.name} for e in self.edge_types]
        return found | ({"edge_types": edges} if self.has_ntypes else {})

    @property
    def triplets(self) -> list[Triplet]:
        return [Triplet(edge.src.name, edge.relation, edge.dst.name) for edge in self.edge_types]

    @property
    def type_hashes(self) -> np.ndarray:
        """A number for each node type, that is the same in a later graph."""
        names = pa.chunked_array([[ntype.name for ntype in self.node_types]])
        return hash_ids(names) if self.has_ntypes else np.arange(len(names), dtype=np.uint64)

    @property
    def sole_target(self) -> int | None:
        """The edge type that is meant where none is named."""
        return None if self.targets[1:] else self.targets[0]

    @property
    def asks(self) -> np.ndarray:
        """Of each node type, whether it is the src of a target."""
        asking = {self.edge_types[place].src for place in self.targets}
        return np.array([ntype in asking for ntype in self.node_types])

    def etype(self, edge_types: Any, end: Any = 0) -> Etypes:
        """Of edge types by their places, as they leave their src (end 0) or their dst (end 1)."""
        if self.symmetric:
            return edge_types
        return 2 * edge_types + end * (2 * edge_types < self.paired)

    def edge_type(self, etypes: Etypes) -> Any:
        return etypes if self.symmetric else etypes // 2

    def reverse(self, etypes: Etypes) -> Etypes:
        return etypes ^ (etypes < self.paired)

    def is_reverse(self, etypes: Etypes) -> Any:
        return self.reverse(etypes) < etypes

    def is_symmetric(self, etypes: Etypes) -> Any:
        return etypes >= self.paired

    def is_directed(self, etypes: Etypes) -> Any:
        return self._is_directed[self.edge_type(etypes)]

    def is_across(self, etypes: Etypes) -> Any:
        """Whether it joins two node types."""
        return self.far_types[etypes] != self.far_types[self.reverse(etypes)]

    def is_target(self, etypes: Etypes) -> Any:
        return np.isin(self.edge_type(etypes), self.targets)

    def ends(self, etype: int) -> tuple[NodeType, NodeType]:
        """The type of its queries, and of their candidates."""
        _, src, dst, *_ = self.edge_types[self.edge_type(etype)]
        return (dst, src) if self.is_reverse(etype) else (src, dst)

    def ntypes_of(self, nodes: Nodes) -> np.ndarray:
        """As places in `node_types`."""
        return self.starts.searchsorted(nodes, side="right") - 1

    def reversed(self, edges: np.ndarray) -> np.ndarray:
        """The same edges, as their other ends see them."""
        return np.stack([edges[1], edges[0], self.reverse(edges[2])])

    def forward(self, edges: np.ndarray) -> np.ndarray:
        """The same edges, each from its src."""
        return np.where(self.is_reverse(edges[2]), self.reversed(edges), edges)

    def loaded(self, stored: StoredEdges) -> np.ndarray:
        etypes = self.etype(stored[2]) if self.has_etypes else np.zeros_like(stored[0])
        return np.stack([stored[0], stored[1], etypes]).astype(np.int64, copy=False)

    def stored(self, edges: np.ndarray) -> np.ndarray:
        return np.stack([edges[0], edges[1], self.edge_type(edges[2])][: len(self.columns)])

    def are_edges(self, edges: StoredEdges) -> np.ndarray:
        return (edges[0] != edges[1]) | self.keeps_loops

    def are_turned(self, stored: StoredEdges) -> np.ndarray:
        """Whether `pack` swaps their ends."""
        turned = stored[0] > stored[1]
        return turned & self.is_symmetric(self.etype(stored[2])) if self.has_etypes else turned

    def pack(self, stored: StoredEdges) -> np.ndarray:
        """A key per edge, which sorts by src, dst and edge type."""
        if not self.has_etypes:
            return pack_unordered(stored[0], stored[1])
        src, dst = np.where(self.are_turned(stored), stored[1::-1], stored[:2])
        return (src.astype(np.int64) * self.num_nodes + dst) * len(self.edge_types) + stored[2]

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
        both = src + (
            np.where(self._is_directed[stored[2]], mix(dst), dst) if self.directed else dst
        )
        return both + mix(of_relations[stored[2]]) if self.relations else both


def _node_types(sizes: dict[str, int], stems: list[str]) -> list[NodeType]:
    parts = zip(sizes, accumulate(sizes.values()), stems, strict=True)
    return [NodeType(name, stop - sizes[name], stop, stem) for name, stop, stem in parts]
