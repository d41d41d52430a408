"""Direction and relations. A slot's kind is its edge's relation, and which end its node is."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from biggae.graph.ids import mix
from biggae.graph.pairs import pack_unordered, unpack

MAX_RELATIONS = 10_000
MAX_KEYS = 2**62  # nodes × nodes × kinds


@dataclass(frozen=True)
class EdgeTypes:
    """The default is a graph with neither. Other graphs' edges are 3 × n: src, dst and relation."""

    nodes: int = 0
    relations: int = 0  # 0 without a column of them
    directed: bool = False
    bipartite: bool = False

    def __bool__(self) -> bool:
        return self.directed or self.relations > 0

    @property
    def oriented(self) -> bool:
        """Whether an edge's two ends are of different kinds."""
        return self.directed or (self.bipartite and self.relations > 0)

    @property
    def kinds(self) -> int:
        return max(1, self.relations) * (1 + self.oriented)

    @property
    def keeps_loops(self) -> bool:
        """A knowledge graph's triple may have one entity at both ends."""
        return self.directed and self.relations > 0

    @property
    def columns(self) -> list[str]:
        return ["src", "dst", "relation"] if self else ["src", "dst"]

    def kind(self, relations: Any, end: int) -> Any:
        return 2 * relations + end if self.oriented else relations

    def mirror(self, kinds: Any) -> Any:
        """The kinds of the same edges' slots at their other ends."""
        return kinds ^ int(self.oriented)

    def pack(self, edges: np.ndarray | list[np.ndarray]) -> np.ndarray:
        """A key per edge, which sorts by src, dst and relation."""
        if not self:
            return pack_unordered(edges[0], edges[1])
        src, dst, relations = edges
        if not self.directed:
            src, dst = np.minimum(src, dst), np.maximum(src, dst)
        return (src.astype(np.int64) * self.nodes + dst) * max(1, self.relations) + relations

    def are_edges(self, edges: np.ndarray | list[np.ndarray]) -> np.ndarray:
        return (edges[0] != edges[1]) | self.keeps_loops

    def hashes(
        self, edges: np.ndarray, of_nodes: np.ndarray, of_relations: np.ndarray
    ) -> np.ndarray:
        """A hash per edge, from those of its parts. Stored splits depend on it."""
        src, dst = of_nodes[edges[0]], of_nodes[edges[1]]
        both = src + (mix(dst) if self.directed else dst)
        return both + mix(of_relations[edges[2]]) if self.relations else both

    def unpack(self, keys: np.ndarray) -> np.ndarray:
        if not self:
            return np.stack(unpack(keys))
        pairs, relations = np.divmod(keys, max(1, self.relations))
        return np.stack([*np.divmod(pairs, self.nodes), relations])
