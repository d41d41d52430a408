"""One node table for several types, as a table for each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed, log
from biggae.errors import UserError
from biggae.io.columns import plain_name
from biggae.io.source import Batch, Source, is_text

HEAD_ROWS = 1000


def split_by_type(source: Source, ntypes: Sequence[str]) -> dict[str, Source]:
    """A type has the columns that some row of it fills."""
    kinds = [name for name in source.columns if plain_name(name) in ("type", "nodetype", "kind")]
    if not kinds and not ntypes[1:]:
        return {ntypes[0]: source}
    if not kinds:
        raise UserError(
            f"{source.name} needs a column 'type', holding {listed(ntypes, 5)}; for a table per "
            "type, write GRAPH.toml"
        )

    def rows_of(ntype: str, columns: list[str]) -> Iterator[Batch]:
        for batch in source.read(list(dict.fromkeys([*columns, kinds[0]]))):
            own = pc.equal(batch.column(kinds[0]).cast(pa.string()), ntype).fill_null(False)
            if own.true_count:
                yield batch.without(~own.to_numpy(zero_copy_only=False))

    found, used = {}, 0
    for ntype in ntypes:
        head, filled = None, np.zeros(len(source.columns), bool)
        for batch in rows_of(ntype, source.columns):
            head, used = head or batch, used + len(batch)
            filled |= [_is_filled(batch.column(name)) for name in source.columns]
        if head:
            columns = [
                name for name in np.array(source.columns)[filled].tolist() if name != kinds[0]
            ]
            head = replace(head, table=head.table.select(columns).slice(0, HEAD_ROWS))
            name = f"{source.name} (type {ntype!r})"
            found[ntype] = replace(source, name=name, head=head, read=partial(rows_of, ntype))
    if not found:
        raise UserError(f"column {kinds[0]!r} of {source.name} has none of {listed(ntypes, 5)}")
    if others := sum(map(len, source.read(kinds[:1]))) - used:
        log.warning(
            f"{others:,} rows of {source.name} are of types that no edge has; it skips them"
        )
    return found


def _is_filled(values: pa.Array) -> bool:
    empty = values.is_null(nan_is_null=True)
    return (
        pc.or_kleene(empty, pc.equal(values, "")) if is_text(values.type) else empty
    ).false_count > 0
