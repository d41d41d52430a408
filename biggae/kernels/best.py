"""Each row's k highest scores, from blocks of columns."""

import torch
from torch import Tensor

from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.lanes import LANES, load, positive

MOST_INSERTED = 256  # an insertion costs k, so a longer list is left to torch


def keep_best(
    best: tuple[Tensor, Tensor] | None, block: Tensor, first: int, k: int
) -> tuple[Tensor, Tensor]:
    """Scores and their columns, best first, after a block that starts at column `first`."""
    if compiles(block) and k <= MOST_INSERTED:
        scores, columns = best or block[:, :k].contiguous().sort(descending=True, stable=True)
        _insert(*arrays(block, scores, columns), 0 if best else k, first)
        return scores, columns
    scores, columns = block.topk(min(k, block.shape[1]))
    if best is None:
        return scores, columns
    scores, kept = torch.cat([best[0], scores], dim=1).topk(k)
    return scores, torch.cat([best[1], columns + first], dim=1).gather(1, kept)


@compiled
def _insert(block: Array, scores: Array, columns: Array, skipped: int, first: int) -> None:
    """Nearly all columns lose to the k-th, which one comparison shows for many at once."""
    for row in range(len(block)):
        found, best, where = block[row], scores[row], columns[row]
        for at in range(skipped, len(found), LANES):
            if positive(load(found, at) - best[-1]):
                for column in range(at, min(at + LANES, len(found))):
                    if found[column] > best[-1]:
                        place = len(best) - 1
                        while place and found[column] > best[place - 1]:
                            best[place], where[place] = best[place - 1], where[place - 1]
                            place -= 1
                        best[place], where[place] = found[column], first + column
