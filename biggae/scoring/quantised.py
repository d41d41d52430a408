"""The embeddings in 8 bits. One node's search waits on memory, and this is a quarter of it."""

import numpy as np

from biggae.io.spill import chunks
from biggae.kernels.compiled import Array, compiled


class Quantised:
    def __init__(self, z: np.ndarray) -> None:
        low, high = z.min(axis=0), z.max(axis=0)
        self._steps = np.maximum((high - low) / 254, np.float32(1e-30))
        self._largest = np.maximum(-low, high)
        self._levels = np.empty(z.shape, np.int8)
        for part in chunks(len(z), 1 << 14):
            self._levels[part] = np.rint((z[part] - (low + high) / 2) / self._steps).clip(-127, 127)

    def scores(self, query: np.ndarray, nodes: slice) -> tuple[np.ndarray, float]:
        """Inner products but for a shift, and the most by which one can be wrong."""
        scores = np.empty(nodes.stop - nodes.start, np.float32)
        _products(self._levels[nodes], query * self._steps, scores)
        return scores, float(np.abs(query) @ (0.51 * self._steps + 1e-6 * self._largest))


@compiled
def _products(levels: Array, weights: Array, scores: Array) -> None:
    for row in range(len(scores)):
        total = np.float32(0)
        for column in range(len(weights)):
            total += np.float32(levels[row, column]) * weights[column]
        scores[row] = total
