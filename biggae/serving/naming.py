"""Between node numbers and the ids and names that users know."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.config import TableSettings
from biggae.console import listed, say, warn
from biggae.errors import UserError
from biggae.graph.edges import edge_weights
from biggae.graph.folder import Graph, Reading, Side, chosen_sides, sides_of
from biggae.graph.ids import as_integers, find_ids, find_sorted, respelt
from biggae.io.columns import end_columns, known_ends
from biggae.io.id_lists import read_ids
from biggae.io.inputs import is_path, open_edges
from biggae.io.source import Batch, Source, is_text
from biggae.io.vectors import to_arrow
from biggae.serving.links import Links

MAX_RELATIVE_WEIGHT = 1e12  # so that a vector's squared length stays within float32


class EdgeList(NamedTuple):
    nodes: np.ndarray  # 2 × n, with -1 for an unknown id
    unknown: list[list[str]]  # each end's, in order
    weights: np.ndarray  # on the graph's scale; 0 for a row that --min-weight drops
    relations: np.ndarray  # -1 where the list has no column of them


class Labels(NamedTuple):
    ids: pa.Array
    names: pa.Array | None


def link_table(src: Labels, dst: Labels, scores: np.ndarray, **more: Any) -> pa.Table:
    """src, dst, score, the further columns, and names if the graph has them."""
    names = {"src_name": src.names, "dst_name": dst.names}
    columns = {"src": src.ids, "dst": dst.ids, "score": scores} | more
    return pa.table(columns | {key: own for key, own in names.items() if own is not None})


class Directory:
    """`tables` has, by side, `id` and perhaps `name` in node order. `path` is for messages."""

    def __init__(
        self,
        tables: dict[str, pa.Table],
        path: Path,
        reading: Reading,
        relations: Sequence[Any] = (),
        directed: bool = False,
    ) -> None:
        self.reading, self.relations, self.directed = reading, relations, directed
        self.tables, self.path = {side: t.combine_chunks() for side, t in tables.items()}, path
        self.sides = sides_of({side: len(table) for side, table in tables.items()})
        self.ends = self.sides[0], self.sides[-1]
        self.bipartite = len(self.sides) == 2
        self._ids, self._names = (
            {
                side: table[column].chunk(0)
                for side, table in self.tables.items()
                if column in table.column_names
            }
            for column in ("id", "name")
        )

    @classmethod
    def of(cls, graph: Graph) -> Self:
        return cls(
            {side.name: graph.nodes(side) for side in graph.sides},
            graph.path,
            graph.reading,
            graph.relations,
            graph.types.directed,
        )

    def doubled(self) -> "Directory":
        """Each node as a source, and again as a target."""
        tables = dict.fromkeys(["src", "dst"], self.tables["node"])
        return Directory(tables, self.path, self.reading, self.relations, self.directed)

    def relation(self, name: Any) -> int:
        """The number of --relation, which a graph needs if it has several."""
        names = list(map(str, self.relations))
        if name is None and len(names) > 1:
            raise UserError(
                f"{self.path} has {len(names):,} relations; give --relation one of "
                f"{listed(names, 5)}"
            )
        if name is not None and str(name) not in names:
            raise UserError(f"--relation {name!r:.200} {self._unknown_relation(str(name))}")
        return 0 if name is None else names.index(str(name))

    def is_whole(self, relation: Any, side: str | None) -> bool:
        """Whether these flags ask for the vectors that several relations all start from."""
        whole = relation is None and len(self.relations) > 1
        if whole and side and self.directed:
            raise UserError(
                "--side needs --relation here: each relation has its own src and dst vectors"
            )
        return whole

    def _unknown_relation(self, name: str) -> str:
        if not (names := list(map(str, self.relations))):
            return f"needs a graph prepared with --relation, and {self.path} is not"
        holding = [known for known in names if name.casefold() in known.casefold()]
        near = list(dict.fromkeys(holding + get_close_matches(name[:200], names, 5, 0.4)))[:5]
        shown = ", ".join(map(repr, near or names[:5]))
        return f"is no relation of {self.path}; {'the nearest' if near else 'some'} are {shown}"

    def find(self, wanted: pa.Array, side: Side) -> np.ndarray:
        """Node numbers, by id or else by name, or -1."""
        found, names = find_sorted(wanted, self._ids[side.name]), self._names.get(side.name)
        if names is not None and (unknown := found < 0).any():
            asked = wanted.filter(unknown).cast(pa.string())
            counts = names.filter(pc.is_in(names, asked)).value_counts()
            if shared := [entry["values"] for entry in counts.to_pylist() if entry["counts"] > 1]:
                raise UserError(f"several nodes have the name {listed(shared)}; give the id")
            found[unknown] = find_ids(asked, names)
        return np.where(found < 0, -1, found + side.start)

    def require(
        self, wanted: pa.Array, side: str | None, place: str = "", guess: bool = True
    ) -> tuple[Side, np.ndarray]:
        """The side that has these ids, and their nodes. The dst side is tried if src has none.

        Unless it may `guess`, an integer is never taken for a dst id: an unknown user is no item.
        """
        own, *others = chosen_sides(self.sides, side)
        nodes = self.find(wanted, own)
        if others and len(nodes) and (nodes < 0).all():
            found = self.find(wanted, others[0])
            integers = not any(is_text(ids.type) for ids in self._ids.values())
            numbered = integers and (find_sorted(wanted, self._ids["dst"]) >= 0).any()
            if (found >= 0).any() and (guess or not numbered):
                own, nodes = others[0], found
                if numbered:
                    warn(f"no src node has such an id as {wanted[0]}; answering for the dst side")
        if (nodes < 0).any():
            mend = "; for the other side, give --side dst" * (bool(others) and own.name == "src")
            unknown = listed(wanted.filter(nodes < 0).to_pylist())
            raise UserError(f"{place}{unknown} {self._unknown(own)}{mend}")
        return own, nodes

    def read_ids(self, given: Any, encoding: str, side: str | None) -> pa.Array:
        """A list of ids, whose header may be the name that they had in the user's files."""
        ids = self.reading.ids
        names = [ids.get(side or "src", "id"), *ids.values(), *self.reading.ends]
        return read_ids(given, encoding, [name for name in names if not name.isdecimal()])

    def pairs(self, given: Any, settings: TableSettings, all_known: bool = True) -> np.ndarray:
        """The 2 × n nodes of any form of edge list. Unless `all_known`, -1 marks an unknown id."""
        return self.edge_list(given, settings, (all_known, all_known)).nodes

    def edge_list(
        self,
        given: Any,
        settings: TableSettings,
        required: tuple[bool, bool],
        weighed: bool = False,
    ) -> EdgeList:
        """A `required` end may have no unknown id."""
        parts, weights = [np.empty((2, 0), np.int64)], [np.empty(0)]
        relations = [np.empty(0, np.int64)]
        unknown, reading = [list[str](), list[str]()], self.reading
        with TemporaryDirectory() if is_path(given) else nullcontext("") as scratch:
            source = open_edges(
                given, settings, self.bipartite, self.directed, Path(scratch), reading.ends
            )
            columns, weight, relation = self._columns(source, settings, weighed)
            if is_path(given):
                say(f"{source.name}: {source.layout}; ids in columns {listed(columns)}")
            for batch in source.edges(columns, list(filter(None, [weight, relation]))):
                relations.append(self._relations_in(batch, relation))
                parts.append(np.empty((2, len(batch)), np.int64))
                weights.append(np.ones(len(batch)))
                if weight:
                    weights[-1] = self._weights_in(batch, weight)
                for end, (name, side) in enumerate(zip(columns, self.ends, strict=True)):
                    ids = batch.ids(name)
                    parts[-1][end] = self.find(ids, side)
                    if (missing := parts[-1][end] < 0).any():
                        if required[end]:
                            batch.refuse(missing, name, self._unknown(side))
                        new = respelt(
                            ids.filter(missing).cast(pa.string()), self._ids[side.name].type
                        )
                        unknown[end] += new.to_pylist()
        return EdgeList(
            np.concatenate(parts, axis=1),
            unknown,
            np.concatenate(weights),
            np.concatenate(relations),
        )

    def _weights_in(self, batch: Batch, column: str) -> np.ndarray:
        weights = edge_weights(batch, column, self.reading.min_weight)
        mean = self.reading.mean_weight
        problem = f"is over {MAX_RELATIVE_WEIGHT:g} times the graph's mean weight; rescale it"
        batch.refuse(weights / MAX_RELATIVE_WEIGHT > mean, column, problem)
        return weights / mean

    def _relations_in(self, batch: Batch, column: str | None) -> np.ndarray:
        if column is None:
            return np.full(len(batch), -1)
        given = batch.ids(column)
        found = find_ids(given, as_integers(pa.array(map(str, self.relations), pa.string())))
        if (found < 0).any():
            batch.refuse(found < 0, column, self._unknown_relation(str(given[int(found.argmin())])))
        return found

    def _columns(
        self, source: Source, settings: TableSettings, weighed: bool
    ) -> tuple[tuple[str, str], str | None, str | None]:
        """Those of the ids, weight and relation, as in the graph's own list if it is alike."""
        reading, columns = self.reading, source.columns
        alike = source.named or (len(columns) > 2 and columns == list(reading.columns))
        weight = reading.weight if weighed and alike and reading.weight in columns else None
        settled = (
            settings.src or settings.dst or set(known_ends(columns) or ()) == set(reading.ends)
        )
        if alike and not settled and reading.ends and set(reading.ends) <= set(columns):
            settings = replace(settings, src=reading.ends[0], dst=reading.ends[1])
        relation = None
        if reading.relation:
            usual = [reading.relation, "relation"] if alike else []
            relation = source.relation or next(filter(None, map(source.find, usual)), None)
        return (
            end_columns(source, settings, list(filter(None, [weight, relation]))),
            weight,
            relation,
        )

    def labels(self, nodes: np.ndarray, side: Side) -> Labels:
        rows = pa.array(nodes - side.start, mask=nodes < 0)
        names = self._names[side.name].take(rows) if side.name in self._names else None
        return Labels(self._ids[side.name].take(rows), names)

    def _unknown(self, side: Side) -> str:
        kind = f"a {side.name} node" if self.bipartite else "a node"
        example = listed(self._ids[side.name][:2].to_pylist())
        return f"is not {kind} of {self.path}, whose ids look like {example}"

    def link_table(self, links: Links, ends: Sequence[Side], **more: Any) -> pa.Table:
        return link_table(
            self.labels(links.src, ends[0]), self.labels(links.dst, ends[1]), links.scores, **more
        )

    def vector_table(
        self, side: Side, among: Sequence[Side], nodes: np.ndarray, **vectors: np.ndarray
    ) -> pa.Table:
        """Vectors of one side's nodes, in columns that serve all the sides that it is `among`."""
        rows, ids = pa.array(nodes - side.start), self._ids[side.name]
        mixed = any(self._ids[other.name].type != ids.type for other in among)
        columns = {"id": ids.take(rows).cast(pa.string() if mixed else ids.type)}
        columns |= {name: to_arrow(matrix) for name, matrix in vectors.items()}
        if self.bipartite:
            columns["side"] = pa.repeat(side.name, len(nodes))
        if side.name in self._names:
            columns["name"] = self._names[side.name].take(rows)
        elif any(other.name in self._names for other in among):
            columns["name"] = pa.nulls(len(nodes), pa.string())
        return pa.table(columns)
