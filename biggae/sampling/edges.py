"""Which edges a step trains on. They are a function of the seed, the step and the rank alone."""

import numpy as np

from biggae.graph import mix


def shuffled(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a random permutation of range(size) sends `positions`, without storing it.

    A Feistel network permutes the next power of four, and is applied again to what falls outside.
    Each position has a key, and equal keys give the same permutation.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, outside = positions.astype(np.uint64), np.arange(len(positions))
    while len(outside):
        left, right, key = values[outside] >> half, values[outside] & mask, keys[outside]
        for turn in range(4):
            mixed = mix(key + (right << np.uint64(2)) + np.uint64(turn)) & mask
            left, right = right, left ^ mixed
        values[outside] = left << half | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


class EdgeOrder:
    """Epochs over the adjacency's edge ids in random order, dealt out to the ranks.

    They come in runs of `run_length`. A run mostly shares one end, which is then encoded once.
    """

    AHEAD = 1 << 16  # runs shuffled at a time, since a small call costs as much as a large one

    def __init__(
        self, num_edges: int, batch_size: int, run_length: int, seed: int, rank: int, world: int
    ) -> None:
        self._num_edges, self._batch_size, self._run_length = num_edges, batch_size, run_length
        self._seed, self._rank, self._world = seed, rank, world
        self._runs_per_batch = -(-batch_size // run_length)
        self._steps_ahead = max(1, min(32, self.AHEAD // self._runs_per_batch))
        self._ready: dict[int, np.ndarray] = {}

    def eids(self, step: int) -> np.ndarray:
        if step not in self._ready:
            steps = np.arange(step, step + self._steps_ahead)
            self._ready = dict(zip(steps.tolist(), self._draw(steps), strict=True))
        return self._ready[step]

    def _draw(self, steps: np.ndarray) -> np.ndarray:
        runs = -(-self._num_edges // self._run_length)
        firsts = (steps * self._world + self._rank) * self._runs_per_batch
        epochs, positions = np.divmod(
            (firsts[:, None] + np.arange(self._runs_per_batch)).ravel(), runs
        )
        keys = mix(mix(epochs.astype(np.uint64)) ^ np.uint64(self._seed))
        # Each epoch cuts the runs at other places.
        starts = shuffled(positions, runs, keys) * self._run_length
        starts += (keys % np.uint64(self._num_edges)).astype(np.int64)
        eids = (starts[:, None] + np.arange(self._run_length)) % self._num_edges
        return eids.reshape(len(steps), -1)[:, : self._batch_size]
