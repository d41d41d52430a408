"""Edge ids in a random order that is computed, never stored."""

import math
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from biggae.kernels.compiled import Array, arrays, compiled, compiles
from biggae.kernels.formulas import formula, only
from biggae.kernels.hashing import below, hashed


class EdgeOrder:
    """Epochs over the adjacency's edge ids, dealt out to the ranks.

    They come in runs of `run_length`. A run mostly shares one end, which is then encoded once.
    """

    def __init__(
        self, num_edges: int, batch_size: int, run_length: int, key: int, rank: int, world: int
    ) -> None:
        per_batch, runs = -(-batch_size // run_length), -(-num_edges // run_length)
        self._batch_size = batch_size
        self._per_step, self._first = world * per_batch, rank * per_batch
        self._order = key, runs, math.isqrt(runs), run_length, num_edges

    def eids(self, step: Tensor) -> Tensor:
        if not compiles(step):
            return _eids(range(self._batch_size), step, self._per_step, self._first, *self._order)
        eids = torch.empty(self._batch_size, dtype=torch.int64)
        _fill(*arrays(eids), int(step) * self._per_step + self._first, *self._order)
        return eids


@register_jitable
def shuffled(place: Any, size: int, side: int, key: Any) -> Any:
    """Where a random permutation of range(size) sends a place. `side` is isqrt(size).

    Each round rotates the range, and then puts its first side² places through a Feistel round.
    """
    rotation = key % size
    for turn in range(4):
        place = place + rotation
        place = place - (place >= size) * size
        left = place // side
        right = place - left * side
        mixed = left + below(hashed(key + turn, right), side)
        mixed = right * side + mixed - (mixed >= side) * side
        place = place + (left < side) * (mixed - place)
    return place


@register_jitable
def _start_of(run: Any, key: int, runs: int, side: int, run_length: int) -> Any:
    """Each epoch cuts the runs at other places."""
    epoch = run // runs
    of_epoch = hashed(key, epoch)
    return shuffled(run - epoch * runs, runs, side, of_epoch) * run_length + (of_epoch >> 11)


@formula(torch.int64)
def _eids(
    at: Tensor,
    step: Tensor,
    per_step: int,
    first: int,
    key: int,
    runs: int,
    side: int,
    run_length: int,
    num_edges: int,
) -> Tensor:
    run = only(step) * per_step + first + at // run_length
    return (_start_of(run, key, runs, side, run_length) + at % run_length) % num_edges


@compiled
def _fill(
    into: Array, first: int, key: int, runs: int, side: int, run_length: int, num_edges: int
) -> None:
    for run, at in enumerate(range(0, len(into), run_length), first):
        eid = _start_of(run, key, runs, side, run_length) % num_edges
        for place in range(at, min(at + run_length, len(into))):
            into[place], eid = eid, (eid + 1) * (eid + 1 < num_edges)
