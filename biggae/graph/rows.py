"""The rows of an edge list, on disk: by their ids, and then by node numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.graph.ids import IdColumn, IdMap
from biggae.graph.schema import Schema, Triplet
from biggae.io.source import Source
from biggae.io.spill import RUN_LENGTH

ABSENT = {"weight": 1.0, "time": -np.inf}  # of the rows of a file that has no such column


@dataclass
class EdgeRows:
    """A file's rows. With node types, those of one edge type."""

    source: Source
    ends: tuple[str, str]
    parts: list[pa.Table] = field(default_factory=list)  # src, dst; perhaps relation, weight, time
    relation: str | None = None  # its column, if the parts have it
    ntypes: tuple[str, str] = ("node", "node")
    name: str | None = None  # with node types, of their relation
    reading: dict[str, Any] = field(default_factory=dict)  # the fields of `Reading` that it knows

    def __len__(self) -> int:
        return sum(part.num_rows for part in self.parts)

    @property
    def attributes(self) -> list[str]:
        return [name for name in ABSENT if self.parts and name in self.parts[0].column_names]

    @property
    def triplet(self) -> Triplet:
        return Triplet(self.ntypes[0], self.name, self.ntypes[1])

    def become(self, triplet: Triplet) -> None:
        """Rows of this edge type, which may run the other way."""
        if self.ntypes[0] not in (None, triplet.src) or self.ntypes[1] not in (None, triplet.dst):
            self.parts = [part.select([1, 0, *range(2, part.num_columns)]) for part in self.parts]
            lone = self.source.lone_ids
            self.source = replace(self.source, lone_ids=lone and (lone[1], lone[0]))
            self.ends = self.reading["ends"] = self.ends[1], self.ends[0]
            self.reading["types"] = self.reading["types"][::-1]
        self.ntypes, self.name = (triplet.src, triplet.dst), triplet.relation

    def ids(self, end: int) -> IdColumn:
        """Every id at one end, those of nodes without edges included."""
        chunks = _chunks(self.parts, end)
        if self.source.lone_ids and not any(self.reading["types"]):
            chunks.append(self.source.lone_ids[end])
        return IdColumn(chunks, self.source.untyped)

    def relations(self) -> IdColumn:
        return IdColumn(_chunks(self.parts, 2), self.source.untyped)

    def time_span(self) -> tuple[float, float]:
        found = pc.min_max(pa.concat_tables(self.parts)["time"])
        return found["min"].as_py(), found["max"].as_py()

    def groups(self) -> Iterator[list[pa.Table]]:
        """Its parts, in large chunks."""
        group: list[pa.Table] = []
        for count, part in enumerate(self.parts, 1):
            group.append(part)
            if count == len(self.parts) or sum(map(len, group)) >= 2 * RUN_LENGTH:
                yield group
                group = []


class Numbering(NamedTuple):
    maps: dict[str, IdMap]  # by node type
    relations: IdMap | None
    schema: Schema

    def rows(
        self, listings: Sequence[EdgeRows], all_known: bool = True
    ) -> Iterator[dict[str, np.ndarray]]:
        """In large chunks, with numbers for ids and relations. An unknown one is negative."""
        number = IdMap.index if all_known else IdMap.find
        starts = {ntype.name: np.int32(ntype.start) for ntype in self.schema.node_types}
        places = {name: place for place, name in enumerate(self.schema.relations)}
        attributes = {name for rows in listings for name in rows.attributes}
        for rows, group in ((one, group) for one in listings for group in one.groups()):
            src, dst = (
                number(self.maps[ntype], _chunks(group, end)) + starts[ntype]
                for end, ntype in enumerate(rows.ntypes)
            )
            columns = {"src": src, "dst": dst}
            if self.relations:
                columns["relation"] = number(self.relations, _chunks(group, 2))
            elif self.schema.has_etypes:
                columns["relation"] = np.full_like(src, places.get(rows.name, 0))
            for name in (name for name in ABSENT if name in attributes):
                if name in rows.attributes:
                    columns[name] = np.concatenate([table[name].to_numpy() for table in group])
                else:
                    columns[name] = np.full(len(src), ABSENT[name])
            yield columns

    def edges(self, listings: Sequence[EdgeRows], all_known: bool = True) -> np.ndarray:
        """All at once, as they are stored."""
        names = self.schema.columns
        rows = self.rows(listings, all_known)
        parts = [np.stack([part[name] for name in names]) for part in rows]
        return np.concatenate([np.empty((len(names), 0), np.int64), *parts], axis=1)

    def times(self, listings: Sequence[EdgeRows]) -> np.ndarray:
        """Of `edges`, with NaN where a file has none."""
        parts = (part.get("time", part["src"] * np.nan) for part in self.rows(listings))
        times = np.concatenate([np.empty(0), *parts])
        return np.where(np.isfinite(times), times, np.nan)


def _chunks(parts: list[pa.Table], column: int) -> list[pa.Array]:
    return [chunk for part in parts for chunk in part.column(column).chunks]
