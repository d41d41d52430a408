"""For edges with types: a pool from the nodes that relations can take, and each node's counts."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from biggae.graph.roles import Roles
from biggae.ops.a_hat import AHat, HiddenEdges
from biggae.ops.memory import as_tensor
from biggae.ops.sparse import expand, move, take

POOL_WORTH = 16_384  # how many uniform nodes a pool stands for, if the graph has so many


@dataclass(frozen=True)
class Typing:
    """A batch's kinds, and how many edges of a kind its nodes have beside the hidden ones."""

    kinds: Tensor  # of each edge's slot at its src
    end_counts: (
        Tensor  # 2 × 2·edges: at each dst and then each src, of its own kind and the other end's
    )
    pool_counts: Tensor  # kinds × pool


class RoleSampler:
    def __init__(self, roles: Roles, a_hat: AHat) -> None:
        self._roles, self._a_hat, self._kinds = roles, a_hat, roles.types.kinds
        self._keys, self._counts = (as_tensor(a, a_hat.device) for a in (roles.keys, roles.counts))
        sizes = np.diff(roles.offsets)
        self._shares = sizes**0.5 / np.sum(sizes**0.5)  # so that a rare relation has rivals too
        self._rates = torch.from_numpy(self._shares / sizes.clip(min=1)).float().to(a_hat.device)

    def pool(
        self, uniform: int, hubs: int, members: int, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Uniform nodes, ends of random edges, and members of random kinds. Each is weighted by one
        over how often it is drawn.
        """
        a_hat, count = self._a_hat, self._a_hat.num_nodes
        if count <= uniform + hubs + members:
            return torch.arange(count, device=a_hat.device), torch.ones(count, device=a_hat.device)
        drawn = [
            rng.choice(count, uniform, replace=False),
            a_hat.adjacency.indices[rng.integers(len(a_hat.indices), size=hubs)],
            self._roles.draw(rng.choice(self._kinds, members, p=self._shares), rng),
        ]
        pool = move(torch.from_numpy(np.concatenate(drawn)), a_hat.device)
        rates = uniform / count + a_hat.degrees(pool) * (hubs / len(a_hat.indices))
        rows, places = self._roles_of(pool)
        rates.index_add_(
            0, rows, take(self._rates, take(self._keys, places) % self._kinds), alpha=members
        )
        return pool, min(1, POOL_WORTH / count) / rates

    def typing(
        self, src: Tensor, dst: Tensor, kinds: Tensor, pool: Tensor, hidden: HiddenEdges
    ) -> Typing:
        count, mirror = self._kinds, self._roles.types.mirror
        gone = (
            (hidden.keys // (count * self._a_hat.num_nodes) * count + hidden.keys % count)
            .sort()
            .values
        )

        def left(keys: Tensor, counts: Tensor) -> Tensor:
            return (
                counts - torch.searchsorted(gone, keys, right=True) + torch.searchsorted(gone, keys)
            )

        own = torch.cat([dst * count + mirror(kinds), src * count + kinds])
        ends = torch.cat([own, mirror(own)])
        places = torch.searchsorted(self._keys, ends).clamp_(max=len(self._keys) - 1)
        end_counts = left(ends, take(self._counts, places) * (take(self._keys, places) == ends))
        rows, places = self._roles_of(pool)
        keys, pool_counts = take(self._keys, places), self._counts.new_zeros(count * len(pool))
        pool_counts.scatter_(
            0, keys % count * len(pool) + rows, left(keys, take(self._counts, places))
        )
        return Typing(kinds, end_counts.view(2, -1), pool_counts.view(count, -1))

    def _roles_of(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        starts, stops = (torch.searchsorted(self._keys, (nodes + n) * self._kinds) for n in (0, 1))
        return expand(starts, stops - starts)[1:]
