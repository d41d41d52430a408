"""The edges of a split while it is being written, and where they lie among the graph's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from biggae.errors import UserError
from biggae.graph.pairs import locate
from biggae.graph.schema import Schema

Columns = dict[str, np.ndarray]


class Held(NamedTuple):
    ends: np.ndarray  # as stored
    places: np.ndarray  # among the edge list's distinct edges, or -1
    times: np.ndarray  # 0 in a graph without any

    @classmethod
    def drawn(cls, pairs: Columns, schema: Schema, places: np.ndarray) -> "Held":
        times = pairs["time"][places] if "time" in pairs else np.zeros(len(places))
        return cls(schema.unpack(pairs["key"][places]), places, times)

    @classmethod
    def given(
        cls,
        split: str,
        pairs: Columns,
        schema: Schema,
        ends: np.ndarray,
        times: np.ndarray,
        repeats: bool,
    ) -> "Held":
        keys = schema.pack(ends)
        if "time" not in pairs:
            return cls(ends, locate(pairs["key"], keys), np.zeros(len(keys)))
        if repeats and np.isnan(times).any():
            raise UserError(
                f"with --repeats an edge is known by its time, and --{split}-edges has none; add "
                "the edge list's column of times to it"
            )
        places = _locate_events(pairs, keys, times) if repeats else locate(pairs["key"], keys)
        last = after_all(pairs["time"], split)
        times = np.where(places >= 0, pairs["time"][places], np.nan_to_num(times, nan=last))
        return cls(ends, places, times)


def after_all(times: np.ndarray, split: str) -> float:
    """For a held-out edge that has no time. A test edge comes last."""
    later = np.nextafter(times.max(), np.inf)
    return np.nextafter(later, np.inf) if split == "test" else later


def _locate_events(pairs: Columns, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    low, high = pairs["key"].searchsorted(keys), pairs["key"].searchsorted(keys, "right")
    while (high - low > 1).any():
        middle = (low + high) >> 1
        later = pairs["time"].take(middle, mode="clip") > times
        low, high = np.where(later, low, middle), np.where(later, middle, high)
    return np.where((low < high) & (pairs["time"].take(low, mode="clip") == times), low, -1)


def count_edges(splits: Iterable[Held], schema: Schema, repeats: bool) -> int:
    """The distinct ones that are no loops."""
    names = [
        np.rec.fromarrays([schema.pack(ends), times * repeats])[schema.are_edges(ends)]
        for ends, _, times in splits
    ]
    return len(np.unique(np.concatenate(names))) if names else 0


def cuts_of(
    splits: Iterable[Held], sources: np.ndarray | None, count: int, schema: Schema
) -> np.ndarray:
    """For each of `count` edges, when the held-out period begins: the graph's, or its source's."""
    if sources is None:
        return np.broadcast_to(min(held.times.min(initial=np.inf) for held in splits), count)
    cuts = np.full(schema.num_nodes, np.inf)
    for ends, places, times in splits:
        np.minimum.at(cuts, np.where(places >= 0, sources[places], ends[0]), times)
    return cuts[sources]
