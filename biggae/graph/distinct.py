"""From the rows of edge lists to distinct edges, out of core."""

from collections import Counter
from pathlib import Path

import numpy as np

from biggae.graph.pairs import locate
from biggae.graph.rows import EdgeRows, Numbering
from biggae.io.spill import Appender, Sorter, scratch_array


def distinct_pairs(
    listings: list[EdgeRows],
    numbering: Numbering,
    scratch: Path,
    with_sources: bool = False,
    repeats: bool = False,
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Sorted pair keys, with their summed weights and first times, and counts of what went.

    With `repeats` a key comes once for each of its times, in their order.
    """
    counts = Counter(dict.fromkeys(["light_rows", "self_loops", "duplicates", "reciprocal"], 0))
    sorter, schema = Sorter(scratch), numbering.schema
    ends_seen = np.zeros((2, schema.num_nodes), bool)
    for columns in numbering.rows(listings):
        src, dst, *_ = edges = list(map(columns.pop, schema.columns))
        ends_seen[0, src] = ends_seen[1, dst] = True
        heavy = columns["weight"] > 0 if "weight" in columns else np.ones(len(src), bool)
        kept = heavy & schema.are_edges(edges)
        counts.update(light_rows=int((~heavy).sum()), self_loops=int(heavy.sum() - kept.sum()))
        # The lowest bit keeps the direction, so that repeats and reverses are counted apart.
        columns["key"] = schema.pack(edges) << 1 | schema.are_turned(edges)
        sorter.add({name: values[kept] for name, values in columns.items()})

    distinct = Appender(scratch)
    distinct.add({"key": np.empty(0, np.int64)})
    for columns in sorter.ranges():
        if repeats:
            order = np.lexsort([columns["time"], columns["key"] >> 1])
            columns = {name: values[order] for name, values in columns.items()}
        directed = columns["key"]
        keys = directed >> 1
        same = keys[1:] == keys[:-1]
        same &= not repeats or columns["time"][1:] == columns["time"][:-1]
        starts = np.flatnonzero(np.concatenate([[True], ~same]))
        duplicates = int((same & (directed[1:] == directed[:-1])).sum())
        counts.update(duplicates=duplicates, reciprocal=len(keys) - len(starts) - duplicates)
        merged = {"key": keys[starts]}
        for name, combine in (("weight", np.add), ("time", np.minimum)):
            if name in columns:
                merged[name] = combine.reduceat(columns[name], starts)
        if with_sources:  # of a pair that is listed both ways, the lower node
            merged["source"] = np.where(directed[starts] & 1, *schema.unpack(merged["key"])[1::-1])
        distinct.add(merged)
    counts["ids_in_both_columns"] = int(ends_seen.all(axis=0).sum())
    return distinct.columns(), dict(counts)


def weights_before(
    listings: list[EdgeRows],
    numbering: Numbering,
    pairs: dict[str, np.ndarray],
    scratch: Path,
    cuts: np.ndarray,
) -> np.ndarray:
    """Each pair's weight without its rows from its cut on. Its first moment always counts."""
    weights = scratch_array(scratch, pairs["key"].shape, np.float64)
    for columns in numbering.rows(listings):
        edges = [columns[name] for name in numbering.schema.columns]
        places = locate(pairs["key"], numbering.schema.pack(edges))
        times = columns["time"]
        past = (places >= 0) & ((times < cuts[places]) | (times == pairs["time"][places]))
        np.add.at(weights, places[past], columns["weight"][past])
    return weights
