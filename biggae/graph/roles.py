"""How many edges of each kind a node has, and so which nodes a relation can take."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from biggae.graph.adjacency import Adjacency
from biggae.graph.pairs import locate
from biggae.graph.types import EdgeTypes
from biggae.io.spill import chunks

DRAWS = 16  # tries for a non-edge, before a nearly complete relation is left with fewer


@dataclass(frozen=True)
class Roles:
    """A role is a node's having edges of a kind."""

    keys: np.ndarray  # node × kinds + kind, sorted
    counts: np.ndarray
    members: np.ndarray  # each role's node, in the order of kinds
    member_counts: np.ndarray
    offsets: np.ndarray  # of each kind's members
    types: EdgeTypes

    def count(self, nodes: np.ndarray, kinds: np.ndarray | int) -> np.ndarray:
        if np.ndim(kinds) == 0 and nodes.size and np.ptp(nodes) < 4 * nodes.size:  # no search each
            first, own = nodes.min(), slice(self.offsets[kinds], self.offsets[kinds + 1])
            near = slice(*own.start + self.members[own].searchsorted([first, nodes.max() + 1]))
            counts = np.zeros(np.ptp(nodes) + 1, np.float32)
            counts[self.members[near] - first] = self.member_counts[near]
            return counts[nodes - first]
        places = locate(self.keys, nodes * self.types.kinds + kinds)
        return np.where(places < 0, 0, self.counts[places])

    def draw(self, kinds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A uniform member of each kind. It must have one."""
        return self.members[rng.integers(self.offsets[kinds], self.offsets[kinds + 1])]

    def are_warm(self, edges: np.ndarray) -> np.ndarray:
        """Whether both ends have an edge: with relations, one that puts them at that end of it."""
        if self.types.relations:
            return np.all(
                [self.count(edges[end], self.types.kind(edges[2], end)) for end in (0, 1)], axis=0
            )
        return np.all(self.count(edges[:2], 0) + self.count(edges[:2], 1), axis=0)

    def non_edges(
        self, edges: np.ndarray, known: Adjacency, rng: np.random.Generator
    ) -> np.ndarray:
        """For each warm edge, one of its relation between uniform nodes that are as warm."""
        drawn, types = edges[:, self.are_warm(edges)], self.types
        warm = np.unique(self.members) if not types.relations else None
        wrong = np.arange(drawn.shape[1])
        for _ in range(DRAWS):
            for end in (0, 1):
                kinds = types.kind(drawn[2, wrong], end)
                drawn[end, wrong] = (
                    self.draw(kinds, rng) if warm is None else rng.choice(warm, len(wrong))
                )
            wrong = wrong[known.contains(*drawn[:, wrong]) | (drawn[0, wrong] == drawn[1, wrong])]
        return np.delete(drawn, wrong, axis=1)


def write_roles(folder: Path, adjacency: Adjacency) -> None:
    for name, array in role_arrays(adjacency).items():
        np.save(folder / f"{name}.npy", array)


def role_arrays(adjacency: Adjacency) -> dict[str, np.ndarray]:
    assert adjacency.kinds is not None
    count, parts = adjacency.types.kinds, []
    for part in chunks(adjacency.num_nodes, 1 << 16):
        rows, slots = adjacency.slots(np.arange(part.start, part.stop))
        keys = (rows + part.start) * count + adjacency.kinds[slots]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        parts.append((keys[firsts], np.diff(firsts, append=len(keys)).astype(np.float32)))
    keys, counts = map(np.concatenate, zip(*parts, strict=True))
    nodes, kinds = np.divmod(keys, count)
    offsets = np.append(0, np.bincount(kinds, minlength=count).cumsum())
    order = np.argsort(kinds.astype(np.uint16), kind="stable")
    by_kind = {"members": nodes[order], "member_counts": counts[order], "offsets": offsets}
    return {"keys": keys, "counts": counts} | by_kind
