"""From what a row says of its relation and its ends' types, to one of the graph's edge types."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed, nearest
from biggae.errors import UserError
from biggae.graph.schema import Triplet
from biggae.io.source import Batch
from biggae.io.spelling import as_whole_numbers, unescaped


def rows_by_triplet(
    batch: Batch, columns: Sequence[str | None], usual: Triplet
) -> Iterator[tuple[Triplet, np.ndarray]]:
    """`columns` hold the src type, the relation and the dst type. `usual` stands in for None."""
    keys, names = np.zeros(len(batch), np.int64), []
    for column in filter(None, columns):
        blank = pc.equal(batch.column(column).cast(pa.string()).fill_null(""), "").to_numpy(False)
        batch.refuse(blank, column, "names no type or relation; fill it in or drop the row")
        names.append(batch.ids(column).cast(pa.string()).dictionary_encode())
        keys = keys * len(names[-1].dictionary) + names[-1].indices.to_numpy()
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        first = (as_whole_numbers(unescaped(one.take(rows[:1]).cast(pa.string()))) for one in names)
        both = zip(columns, usual, strict=True)
        yield Triplet(*(next(first)[0].as_py() if column else part for column, part in both)), rows


def name_edge_types(
    counts: Mapping[Triplet, int], directed: set[Triplet]
) -> dict[Triplet, Triplet]:
    """Each as the graph has it, under a name of its own.

    Rows may run both ways. Unless three in four run one way, the types' names decide, so that a
    later graph is turned alike.
    """

    def turned(own: Triplet) -> Triplet:
        other = own.reversed()
        if other not in counts or directed & {own, other}:
            return own
        return min(own, other, key=lambda one: (counts[one] < 3 * counts[one.reversed()], one.src))

    distinct = set(map(turned, counts))
    plain = {one: one.relation or f"{one.src}_{one.dst}" for one in distinct}
    uses = Counter(plain.values())

    def named(one: Triplet) -> Triplet:
        return one._replace(relation=plain[one] if uses[plain[one]] == 1 else _qualified(one))

    return {one: named(turned(one)) for one in counts}


def _qualified(one: Triplet) -> str:
    return f"{one.src}:{one.relation or ''}:{one.dst}"


def find_edge_type(asked: Triplet, known: Sequence[Triplet], usual: int | None) -> tuple[int, bool]:
    """Its place, and whether the row runs from dst to src. Any part of `asked` may be None."""

    def fits(one: Triplet, edge: Triplet) -> bool:
        named = one.relation in (None, str(edge.relation)) or _qualified(one) == edge.relation
        return named and one.src in (None, edge.src) and one.dst in (None, edge.dst)

    ways = product([(asked, False), (asked.reversed(), True)], enumerate(known))
    found = [(place, turned) for (one, turned), (place, edge) in ways if fits(one, edge)]
    chosen = [one for one in found if one[0] == usual] or found
    if chosen and (asked.relation is not None or len({place for place, _ in chosen}) == 1):
        return chosen[0]
    names = [str(edge.relation) for edge in known]
    if chosen:
        options = listed(dict.fromkeys(names[place] for place, _ in chosen), 5)
        raise UserError(f"could be of the relations {options}; add a column 'relation'")
    if asked.relation is not None and asked.relation not in names:
        close = nearest(asked.relation, names, cutoff=0.4)
        options = f"the nearest are {listed(close)}" if close else f"some are {listed(names[:5])}"
        raise UserError(f"is of no relation of the graph; {options}")
    joined = listed((f"{edge.src} {edge.relation} {edge.dst}" for edge in known), 5)
    raise UserError(f"joins the types {listed([asked.src, asked.dst])}, and the graph has {joined}")
