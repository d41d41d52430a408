"""Edge types that give one another away: a reverse, a copy, or most of one under another name."""

from collections import Counter

import numpy as np

from biggae.graph.adjacency import ranges
from biggae.graph.ids import mix
from biggae.graph.pairs import locate
from biggae.graph.schema import Schema
from biggae.io.spill import chunks

SAMPLED_EDGES = 2000  # of each type
TELLING_SHARE = 0.45  # so that a half is not left to the sample's luck

# An edge type's place, and the etype from its src of one that gives it away.
Mirrors = list[tuple[int, int]]
Timed = tuple[np.ndarray, np.ndarray]  # keys and times


def count_edges(schema: Schema, keys: np.ndarray) -> np.ndarray:
    """Of each type."""
    width = len(schema.edge_types)
    return np.sum([np.bincount(keys[at] % width, minlength=width) for at in chunks(len(keys))], 0)


def find_mirrors(schema: Schema, keys: np.ndarray) -> Mirrors:
    """B gives A away if about half of B's pairs, or more, are A's too. `keys` are sorted."""
    width = len(schema.edge_types)
    chances = SAMPLED_EDGES / count_edges(schema, keys).clip(min=1)
    parts = (keys[at] for at in chunks(len(keys)))
    sample = np.hstack([k[mix(k.view(np.uint64)) / 2**64 < chances[k % width]] for k in parts])
    src, dst, own = schema.unpack(sample)
    shared = Counter[tuple[int, int]]()
    for end, (first, second) in enumerate([(src, dst), (dst, src)]):
        lowest = (first * schema.num_nodes + second) * width
        starts, stops = keys.searchsorted([lowest, lowest + width])
        rows, places = ranges(starts, stops - starts)
        found, etypes = keys[places] % width, schema.etype(own[rows], end)
        etypes = np.where(schema.is_symmetric(schema.etype(found)), schema.etype(own[rows]), etypes)
        others = np.unique(np.stack([found, etypes, rows])[:, found != own[rows]], axis=1)
        shared.update(zip(*others[:2].tolist(), strict=True))
    sizes = np.bincount(own, minlength=width)
    mirrors = [
        (place, etype)
        for (place, etype), count in shared.items()
        if count >= TELLING_SHARE * sizes[schema.edge_type(etype)]
    ]
    # Either end of a symmetric edge may be taken for its src.
    either = [(a, schema.reverse(b)) for a, b in mirrors if schema.edge_types[a].symmetric]
    return sorted({*mirrors, *either})


def mirror_table(schema: Schema, mirrors: Mirrors) -> np.ndarray:
    """A column per edge type: the etypes that give it away, and then its own to fill up."""
    most = max(Counter(place for place, _ in mirrors).values(), default=0)
    table = np.tile(schema.etype(np.arange(len(schema.edge_types))), (most, 1))
    filled = Counter[int]()
    for place, etype in mirrors:
        table[filled[place], place] = etype
        filled[place] += 1
    return table


def twin_keys(schema: Schema, mirrors: Mirrors, keys: np.ndarray) -> np.ndarray:
    """Of these edges, and of those that would give them away, whether or not they exist."""
    src, dst, etypes = schema.loaded(schema.unpack(keys))
    places = schema.edge_type(etypes)
    twins = (np.stack([src, dst, row[places]]) for row in mirror_table(schema, mirrors))
    return np.hstack([keys, *(schema.pack(schema.stored(schema.forward(t))) for t in twins)])


def with_dated_twins(
    schema: Schema, mirrors: Mirrors, keys: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """An edge with no time gets that of an edge which it gives away, so as not to precede it."""
    if not mirrors or np.isfinite(times).all():
        return times
    first = np.full(len(times), np.inf)
    for part in chunks(len(keys)):
        dated = np.isfinite(times[part])
        twins = locate(keys, twin_keys(schema, mirrors, keys[part][dated]))
        np.minimum.at(
            first, twins[twins >= 0], np.resize(times[part][dated], len(twins))[twins >= 0]
        )
    return np.where(np.isfinite(times) | np.isinf(first), times, first)


def later_twins(schema: Schema, mirrors: Mirrors, events: Timed, held: Timed) -> np.ndarray:
    """The places of the sorted events that would give a `held` one away: those from its time on."""
    (keys, times), count = events, len(held[0])
    twins = twin_keys(schema, mirrors, held[0])[count:]
    real = twins != np.resize(held[0], len(twins))
    distinct, owners = np.unique(twins[real], return_inverse=True)
    np.minimum.at(
        cuts := np.full(len(distinct), np.inf), owners, np.resize(held[1], len(twins))[real]
    )
    starts = keys.searchsorted(distinct)
    rows, places = ranges(starts, keys.searchsorted(distinct, "right") - starts)
    return places[times[places] >= cuts[rows]]
